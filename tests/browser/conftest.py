import functools
import http.server
import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

# SwiftShader stands in for a GPU, and nothing reaches for the network.
FLAGS = [
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@pytest.fixture(scope="session")
def browser():
    names = [
        os.environ.get("ATTNGEN_TEST_BROWSER"),
        "chromium",
        "chromium-browser",
        "google-chrome",
    ]
    path = next(filter(None, map(shutil.which, filter(None, names))), None)
    if path is None:
        pytest.fail("Put chromium on PATH, or name a browser in ATTNGEN_TEST_BROWSER.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """A tab in which any script error fails the test."""
    errors, tab = [], browser.new_page(viewport={"width": 1200, "height": 900})
    tab.on("pageerror", errors.append)
    tab.set_default_timeout(600_000)
    yield tab
    tab.close()
    assert errors == []


@pytest.fixture
def server(tmp_path):
    """The address at which `tmp_path` is served."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()
