import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, breaks the policy, opens an alert or leaves the host."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request))
        yield page
    assert faults == []
