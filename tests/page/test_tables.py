"""The user's own table: getting it in, picking columns, and taking the answers away."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest

from tests.page.user import VIEWS, numbers

pytestmark = pytest.mark.page


@pytest.fixture
def plant(random):
    frame = pd.DataFrame({"when": pd.date_range("2024-03-01", periods=120).astype(str), "site": ["a", "b", "c"] * 40})
    frame["débit"] = random.normal(500, 20, 120).round(1)
    frame["heat"] = (frame["débit"] / 10 + 5 * (frame["site"] == "b") + random.normal(size=120)).round(2)
    frame.loc[30, "heat"], frame.loc[7, "débit"] = 140, np.nan
    return frame


def text_of(frame, **options):
    return frame.to_csv(index=False, **options)


def test_a_messy_file_is_chosen_plotted_and_answered(user, plant, api):
    messy = "Pump 4\r\n\r\n" + text_of(plant, sep=";", decimal=",", na_rep="NA", lineterminator="\r\n")
    assert user.choose(messy.encode("cp1252")) == "1 of 120 rows flagged. The column most often at fault is “heat”."
    assert user.read("#source-name") == "table.csv: 120 rows, 4 columns"
    assert {"when", "anomaly score", "2024", "10"} <= set(user.labels())
    answers, x = user.answers(), plant[["débit", "heat"]]
    assert list(answers) == [*plant, "score", "log_tail_probability", "outlier", "worst"]
    assert (answers["when"], answers["outlier"].index("true")) == (tuple(plant["when"]), 30)
    expected = api("anomaly/score", model=api("anomaly/fit", x=x)["model"], x=x)
    assert numbers(answers["score"]) == pytest.approx(expected["score"])
    user.screenshot("table")
    user.page.click("#forget")
    assert "243 rows" in user.summary()


def test_a_dropped_file(user, plant):
    drop = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], "dropped.csv"));
        return document.querySelector("#plot").dispatchEvent(
            new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    would_leave_the_page = user.page.evaluate(drop, text_of(plant))
    assert not would_leave_the_page
    assert user.read("#source-name") == "dropped.csv: 120 rows, 4 columns"


def test_pasted_cells(user, plant):
    page = user.page
    page.click("#paste")
    page.fill("#pasted", text_of(plant, sep="\t"))
    for key in ("Control+a", "Control+c"):
        page.keyboard.press(key)
    page.get_by_text("Use this table").click()
    assert user.read("#source-name") == "Pasted table: 120 rows, 4 columns"
    page.click("#forget")
    page.keyboard.press("Control+v")
    assert user.summary().startswith("1 of 120")
    assert user.copied_result()["score"] == pytest.approx(numbers(user.answers()["score"]))


def test_picking_columns(user, plant, api):
    page = user.page
    user.choose(text_of(plant))
    page.get_by_role("checkbox", name="heat").uncheck()
    assert user.summary() == "0 of 120 rows flagged."
    page.get_by_role("button", name="None").click()
    assert user.message() == "Tick at least one column."
    page.get_by_role("button", name="All").click()
    for key in ("Control+a", "2", "5", "Enter"):
        page.get_by_label("Learn from the first rows").press(key)
    user.pick("Plot up", "débit")
    assert {"débit", "500"} <= set(user.labels())
    x = plant[["débit", "heat"]]
    expected = api("anomaly/score", model=api("anomaly/fit", x=x[:25])["model"], x=x)["score"]
    assert numbers(user.answers()["score"]) == pytest.approx(expected)
    assert user.copied_result()["score"] == pytest.approx(expected)

    user.open("regression")
    for y, inputs in (("heat", ["site", "débit"]), ("débit", ["site", "heat"])):
        user.pick("Predict", y)
        model = api("regression/fit", x=plant[inputs], y=plant[y])["model"]
        expected = api("regression/predict", model=model, x=plant)["mean"]
        assert numbers(user.answers()["mean"]) == pytest.approx(expected)


def test_prices_with_the_newest_first_are_put_in_order_and_differenced(user, random, api):
    price = (100 + random.normal(size=200).cumsum()).round(2)
    price[50] = np.nan
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200).astype(str), "price": price})
    user.open("volatility")
    user.choose(text_of(frame[::-1]))
    expected = api("volatility/fit", y=frame["price"].diff())["std"]
    assert numbers(user.answers()["std"])[::-1] == pytest.approx(expected)
    assert user.copied_result()["std"] == pytest.approx(expected)


def test_names_and_cells_stay_text(user, random):
    names = ["z", "2024", "7", "__proto__", "<img src=x>", 'it\'s "$(touch ran)" \\(1)', "=1+1", "Score", "row"]
    notes = ["=SUM(A1)", "+1+1", "-a", "@b", "a;=1", 'say "hi": ok', "<b>c</b>", "constructor"] * 10
    x = random.normal(size=(80, len(names))).round(3)
    x[5, 6] = 50
    text = io.StringIO()
    csv.writer(text).writerows([[*names, "note"], *([*row, note] for row, note in zip(x, notes, strict=True))])
    assert user.choose(text.getvalue(), "it's $(touch ran).csv").endswith("“=1+1”.")
    assert user.page.locator("fieldset label").all_inner_texts() == names
    assert not user.page.locator("main img, main b").count()

    header, *rows = user.download()
    assert header[:11] == [*names[:6], "'=1+1", *names[7:], "note", "score_2"]
    assert np.array([row[:9] for row in rows], float).tolist() == x.tolist()
    assert [row[9] for row in rows[:8]] == ["'=SUM(A1)", "'+1+1", "'-a", "'@b", "a;'=1", *notes[5:8]]
    assert rows[5][-1] == "'=1+1"
    assert user.copied_result()["score"] == pytest.approx(numbers(row[10] for row in rows))
    user.open("regression")
    assert user.copied_result()["mean"] == pytest.approx(numbers(user.answers()["mean"]))
    assert not (user.folder / "ran").exists()


def test_a_file_that_cannot_be_read_says_where_and_changes_nothing(user, plant):
    before = user.choose(text_of(plant))
    broken = plant.astype({"heat": object})
    broken.loc[3, "heat"] = "oops"
    assert user.choose(text_of(broken), "broken.csv") == before
    assert re.match(r"broken.csv was not read\..*[Ll]ine 5.*heat", user.message())
    user.screenshot("unread")


@pytest.mark.parametrize(
    ("text", "says"),
    [("a,b\n1,2\n3,5\n", "needs at least"), ("name,town\nAnn,Oslo\nBo,Rome\n", "no column of numbers")],
)
def test_a_table_that_no_model_can_use_gets_a_prompt(user, text, says):
    user.choose(text)
    for view in VIEWS:
        user.open(view)
        assert says in user.message()


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (1.7e15, 1)])
def test_axes_suit_any_units_and_a_fill_value_does_not_flatten_them(user, random, origin, unit):
    frame = pd.DataFrame(origin + unit * random.normal(0, 1000, (60, 2)), columns=["a", "b"])
    frame.loc[3, "b"] = 1e37
    user.open("mixture")
    user.choose(text_of(frame))
    ticks = [float(label) for label in user.labels() if label not in ("a", "b")]
    assert len(set(ticks)) >= 4
    assert np.abs(np.array(ticks) - origin).max() < 5000 * unit


def test_100_000_rows_on_a_phone(user, random):
    user.page.set_viewport_size({"width": 360, "height": 720})
    frame = pd.DataFrame(random.normal(size=(100_000, 2)).round(3), columns=["a long name " * 8 + "a", "b"])
    assert "of 100,000 rows flagged" in user.choose(text_of(frame), "a long name " * 8 + ".csv")
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 360
    assert user.page.evaluate("document.querySelectorAll('*').length") < 1000
    user.page.press("#plot", "ArrowUp")
    assert re.match(r"Row \d+", user.read("#readout"))
    user.screenshot("large")
    assert len(user.download()) == 100_001
