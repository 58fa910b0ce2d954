"""The page when the service is slow, away or guarded by keys, and the reference at /docs."""

import pytest

from tests.page.user import User
from tests.support.server import serving

pytestmark = pytest.mark.page
KEY = "page-key"


@pytest.fixture(scope="module")
def guarded():
    with serving(api_keys=KEY) as server:
        yield server.url


def test_an_unanswered_request_gets_a_message_and_holds_nothing_up(user):
    page = user.page
    user.summary()
    page.route("**/v1/anomaly/fit", lambda route: None, times=1)
    page.mouse.click(*user.at(95, 1))
    page.get_by_text("No answer from the service yet").wait_for()
    assert user.click(45, 7).startswith("5 of 245")
    assert page.is_hidden("#notice")


def test_a_failed_request_moves_nothing_and_can_be_tried_again(user):
    page = user.page
    user.summary()
    box = page.locator(".u-over").bounding_box()
    page.route("**/v1/anomaly/fit", lambda route: route.abort(), times=1)
    assert not user.click(95, 1)
    assert "did not answer" in user.message()
    assert page.locator(".u-over").bounding_box() == box
    page.click("#retry")
    assert user.summary().startswith("4 of 244")


def test_with_keys_on(page, guarded, tmp_path, downloads):
    user = User(page, tmp_path, downloads).visit(guarded)
    assert "needs an API key" in user.message()
    user.choose("a,b\n" + "".join(f"{row % 5},{row % 7}\n" for row in range(30)))
    for key, says in (("wrong", "does not know"), ("kéy…", "stray character"), (KEY, "")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        assert says in user.message()
    assert "of 30 rows" in user.summary()
    assert "export GAUSSNODE_API_KEY=" in page.inner_text("main")
    assert len(user.copied_result(GAUSSNODE_API_KEY=KEY)["score"]) == 30
    assert "GAUSSNODE_API_KEY: export your API key" in user.run_copied(GAUSSNODE_API_KEY="").stderr
    assert KEY not in page.content() + page.url + page.evaluate("copied")


def test_the_reference_renders_with_no_other_host_and_links_back(page, url):
    page.goto(url + "/docs")
    page.get_by_text("Log-densities and anomaly scores of points").click()
    page.get_by_text("Try it out").wait_for()
    assert not page.locator(".errors-wrapper").count()
    assert page.is_hidden("#keys")
    page.get_by_text("Back to the gaussnode page").click()
    page.wait_for_selector("#plot")


def test_with_keys_on_the_reference_says_to_authorize(page, guarded):
    page.goto(guarded + "/docs")
    page.get_by_text("This service needs an API key. Press Authorize").wait_for()
    page.get_by_role("button", name="Authorize", exact=True).wait_for()
