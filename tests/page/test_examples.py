"""The examples, and editing their points."""

import re

import pytest

from tests.page.user import VIEWS, numbers

pytestmark = pytest.mark.page
RESULTS = {"anomaly": "score", "mixture": "log_density", "regression": "upper", "volatility": "std"}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_fits_and_its_copied_commands_give_its_answers(user, view):
    assert user.open(view)
    assert user.read("#trace-text").startswith("Converged")
    answers = user.answers()
    assert {*list(answers)[:2], "0"} <= set(user.labels())
    assert user.copied_result()[RESULTS[view]] == pytest.approx(numbers(answers[RESULTS[view]]), rel=1e-6)
    user.screenshot(view)


def test_each_view_fits_a_phone(user):
    user.page.set_viewport_size({"width": 360, "height": 720})
    for view in VIEWS:
        assert user.open(view)
        assert user.page.evaluate("document.documentElement.scrollWidth") <= 360
        assert 220 < user.page.locator(".u-over").bounding_box()["width"] < 360
    user.screenshot("phone")


def test_the_mouse_adds_drags_and_removes(user):
    mouse = user.page.mouse
    assert user.open("mixture") == "3 clusters and 1 outlier in 181 rows."
    mouse.move(*user.at(92, 8))
    mouse.down()
    mouse.move(*user.at(76, 42), steps=6)
    mouse.up()
    assert user.summary() == "3 clusters and 0 outliers in 181 rows."
    assert user.click(5, 5) == "3 clusters and 1 outlier in 182 rows."
    assert user.click(5, 5) == "3 clusters and 0 outliers in 181 rows."


def test_a_tap_adds_and_removes(finger, user):
    assert user.summary().startswith("3 of 243")
    for expected in ("4 of 244", "3 of 243"):
        user.page.touchscreen.tap(*user.at(95, 1))
        assert user.summary().startswith(expected)


def test_a_swipe_scrolls_and_edits_nothing(finger, user):
    user.page.set_viewport_size({"width": 360, "height": 720})
    before, session = user.download(), user.page.context.new_cdp_session(user.page)
    # From an empty place, and from a point.
    for start in ((95, 1), (84, 2.4)):
        user.page.evaluate("scrollTo(0, 0)")
        x, y = user.at(*start)
        session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
        for step in range(4, 120, 4):
            session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [{"x": x, "y": y - step}]})
        user.page.wait_for_timeout(200)  # A finger that stops before it lifts does not fling the page.
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert user.page.evaluate("scrollY") > 50
    assert user.download() == before


def test_by_keyboard_alone(user):
    def press(*keys):
        for key in keys:
            user.page.keyboard.press(key)
        return user.summary()

    assert press(*["Tab"] * 4, "ArrowRight").startswith("3 clusters")
    assert press("Tab", *["ArrowLeft"] * 17, *["ArrowDown"] * 17, "Enter").endswith("2 outliers in 182 rows.")
    assert press("Space", *["ArrowRight"] * 17, *["ArrowUp"] * 9, "Space").endswith("1 outlier in 182 rows.")
    assert user.read("#readout").startswith("Row 182: length 50")
    assert press("Delete").endswith("in 181 rows.")
    calm = float(press("Shift+Tab", "ArrowRight", "Tab", "Tab", "Home").split()[-4])
    assert float(press("End").split()[-4]) > 5 * calm


def test_the_slider_keeps_what_the_user_did(user):
    user.open("mixture")
    user.click(5, 5)
    user.click(92, 8)
    before = user.download()
    user.page.press("#slider", "ArrowRight")
    after = user.download()
    assert (len(after), after[-1][:2]) == (len(before), before[-1][:2])
    assert after[1][:2] != before[1][:2]


@pytest.mark.parametrize("view", VIEWS)
def test_clear_leaves_a_prompt(user, view):
    user.open(view)
    user.page.click("#clear")
    assert re.fullmatch(r"This model needs at least \d+ rows, and has 0\. Click or tap the plot.*", user.message())
    assert not user.page.locator("#notice.error").count()
    assert user.page.is_disabled("#download")
    user.page.click("#again")
    assert user.summary()
    assert user.page.is_hidden("#notice")


def test_a_few_close_points_land_where_they_are_put_and_get_a_modest_band(user):
    user.open("regression")
    box = user.page.locator(".u-over").bounding_box()
    user.page.click("#clear")
    # They lie under the prompt, which comes and goes meanwhile.
    points = [(40, 54), (42, 56), (44, 53), (46, 55), (48, 54), (50, 57)]
    for count, point in enumerate(points, 1):
        assert bool(user.click(*point)) == (count >= 5)
        assert user.page.locator(".u-over").bounding_box() == box
    answers = user.answers()
    assert list(zip(numbers(answers["distance"]).round(), numbers(answers["signal"]).round(), strict=True)) == points
    widths = re.search(r"It is (\S+) wide on the left and (\S+) on the right", user.summary()).groups()
    assert all(2 < float(width) < 30 for width in widths)
