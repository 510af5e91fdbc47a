import pytest
from browsing import program, watched_page
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def context(playwright):
    browser = playwright.chromium.launch(
        executable_path=program("chromium", "chromium-browser"),
        args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic"],
    )
    yield browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    browser.close()


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page
