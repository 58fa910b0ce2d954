"""The page at /, in headless Chromium. Set SCREENSHOTS to a folder to keep a picture of each view."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import serving

pytestmark = pytest.mark.page
KEY = "page-key"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1150, "height": 720}) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield opened
        assert not faults


def summary(page):
    page.wait_for_selector("#view[aria-busy=false]")
    return page.inner_text("#summary")


def at(page, x, y):
    box = page.locator("#plot").bounding_box()
    return box["x"] + box["width"] * x / 100, box["y"] + box["height"] * (1 - y / 64)


@pytest.mark.parametrize("width", [1150, 360])
@pytest.mark.parametrize("view", ["mixture", "regression", "volatility"])
def test_each_view_shows_a_fit_its_trace_and_a_curl_command_that_works(page, url, view, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 720})
    page.goto(url)
    page.click(f"#{view}")
    assert summary(page)
    assert page.locator("#plot .band").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    result = json.loads(subprocess.run(page.text_content("#curl"), shell=True, capture_output=True, check=True).stdout)
    assert f"to {result['cost']:.1f} nats" in page.inner_text("#trace-text")
    assert len(page.get_attribute("#trace .line", "points").split()) == result["iterations"]
    page.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path)) / f"{view}-{width}.png", full_page=True)


def test_adding_and_dragging_a_point(page, url):
    page.goto(url)
    assert summary(page) == "3 clusters and 1 outlier in 181 points."
    page.mouse.move(*at(page, 92, 8))
    page.mouse.down()
    page.mouse.move(*at(page, 76, 42), steps=6)
    page.mouse.up()
    assert summary(page) == "3 clusters and 0 outliers in 181 points."
    page.mouse.click(*at(page, 5, 5))
    assert summary(page) == "3 clusters and 1 outlier in 182 points."


def test_by_keyboard_alone(page, url):
    page.goto(url)
    for key in ["Tab"] * 3 + ["ArrowUp"] * 14 + ["Enter"]:
        page.keyboard.press(key)
    assert summary(page).endswith("2 outliers in 182 points.")
    for key in ["Space"] + ["ArrowDown"] * 21 + ["Space"]:
        page.keyboard.press(key)
    assert summary(page).endswith("1 outlier in 182 points.")
    page.keyboard.press("Delete")
    assert summary(page).endswith("in 181 points.")

    for key in ("Shift+Tab", "ArrowRight", "Tab", "Tab", "Home"):
        page.keyboard.press(key)
    calm = float(summary(page).split()[-4])
    page.keyboard.press("End")
    assert float(summary(page).split()[-4]) > 5 * calm


def test_an_error_is_readable_and_passes(page, url):
    page.goto(url)
    page.click("#clear")
    assert not summary(page)
    assert page.inner_text("#error").endswith("Send some. (degenerate_data at /x)")
    page.click("#again")
    assert summary(page)
    assert page.is_hidden("#error")


def test_with_keys_on(page):
    with serving(api_keys=KEY) as server:
        page.goto(server.url)
        assert not summary(page)
        assert "needs an API key" in page.inner_text("#error")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        assert summary(page).startswith("3 clusters")
        assert KEY not in page.content() + page.url
        assert "$GAUSSNODE_KEY" in page.inner_text("#curl")


def test_the_reference_renders_with_no_other_host(page, url):
    page.goto(url + "/docs")
    page.get_by_text("Log-densities and anomaly scores of points").click()
    page.get_by_text("Try it out").wait_for()
    assert not page.locator(".errors-wrapper").count()
