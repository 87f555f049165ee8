"""The page in Chromium."""

import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from celery_redlock.inspect import QueueState, RateState

from ..support.waiting import need, until
from .states import holder, key

pytestmark = [pytest.mark.wide, pytest.mark.xdist_group("browser")]
expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    program = need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def server(staged, read):
    """The app, mounted under a path."""
    staged.backlogs = (QueueState("celery", 7, 3),)
    staged.states = [
        key("account:7", holder(), in_line=7),
        key(MARKUP + "x" * 300, holder(task="y" * 200), rates=(RateState(10_000, 60, 9999, 0),)),
    ]
    mounted = DispatcherMiddleware(NotFound(), {"/locks": read(interval=0.1).web})
    with make_server("127.0.0.1", 0, mounted, threaded=True) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        server.url = f"http://127.0.0.1:{server.port}/locks/"
        yield server
        server.shutdown()


@pytest.fixture
def visit(browser, server, stack):
    def visit(**options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.errors, page.urls = [], []
        page.on("pageerror", lambda error: page.errors.append(error.message))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("request", lambda request: page.urls.append(request.url))
        page.goto(server.url)
        return page

    return visit


def test_from_the_overview_to_a_copied_command(visit, staged, server):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator("#keys")).to_contain_text(MARKUP)
    expect(page.locator("#backlog svg")).to_be_visible()
    page.get_by_role("searchbox").fill("account:*")
    staged.states = [*staged.states, key("account:8", holder())]
    expect(page.locator("#keys")).to_contain_text("account:8")  # it refreshes, and keeps the typing
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="account:7").click()
    expect(page.locator("#timeline rect")).to_have_count(1)
    page.get_by_label("Copy the release command").click()
    copied = "celery -A shop redlock release account:7"
    until(lambda: page.evaluate("navigator.clipboard.readText()") == copied)
    staged.states = [key("account:7", holder(task="next"))]
    expect(page.locator("#holders")).to_contain_text("next")
    expect(page.get_by_label("Copy the release command")).to_be_focused()
    assert page.errors == []
    assert all(url.startswith(server.url) for url in page.urls)


def test_it_says_when_it_is_not_refreshing(visit, server):
    page = visit()
    expect(page.locator("#keys h2")).to_be_visible()
    # In one step, or a refresh could replace the heading in between.
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#keys h2'))")
    expect(page.locator("#age")).to_contain_text("Held still")
    mounted, server.app = server.app, NotFound()
    expect(page.get_by_role("alert")).to_be_visible()
    server.app = mounted
    expect(page.get_by_role("alert")).to_be_hidden()


def test_it_fits_a_phone_in_the_dark(visit):
    page = visit(viewport={"width": 360, "height": 700}, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    expect(page.locator("#keys")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#commands")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
