"""The page at /, in headless Chromium and Firefox. CHROMIUM and FIREFOX name programs that are not on the PATH."""

import os
import shutil

import pytest

from tests.page.user import User


@pytest.fixture(scope="session")
def playwright():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def browser(playwright, downloads, request):
    names = [request.param, f"{request.param}-esr"]
    program = os.environ.get(request.param.upper()) or next(filter(None, map(shutil.which, names)), None)
    assert program, f"Install {request.param}."
    # The channel is for a Firefox as Mozilla releases it, without Playwright's patches.
    options = (
        {"channel": "moz-firefox"} if request.param == "firefox" else {"args": ["--disable-gpu", "--disable-quic"]}
    )
    with playwright[request.param].launch(executable_path=program, downloads_path=downloads, **options) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, a breach of the content security policy, or a request to another host."""
    with browser.new_context(viewport={"width": 1150, "height": 760}, has_touch=True) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        opened.on("request", lambda sent: "//127.0.0.1:" in sent.url or sent.url[:5] == "data:" or faults.append(sent))
        yield opened
        assert not faults


@pytest.fixture
def user(page, url, tmp_path, downloads):
    return User(page, tmp_path, downloads).visit(url)


@pytest.fixture
def finger(browser):
    if browser.browser_type.name == "firefox":
        pytest.skip("Playwright can touch only in Chromium.")
