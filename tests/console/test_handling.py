"""The console under traffic, by keyboard, on a narrow screen, and with many receivers and classes."""

import itertools
import re
import threading
from dataclasses import make_dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from restante import Delivery, Publisher, Reject, Topology
from restante.actors.driven import DrivenExchange
from restante.web.server import serving
from tests.browser import WITH_TOKEN
from tests.cluster.test_operating import picky
from tests.support import Customer, app_file, status_of

BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        if (walker.currentNode.parentElement.matches("pre")) continue;
        for (const word of walker.currentNode.data.matchAll(/\\b\\w{2,20}\\b/g)) {
            const range = document.createRange();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    const outside = [...document.querySelectorAll("button, a, input, select, html")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > innerWidth);
    return [...broken, ...outside.map((each) => each.outerHTML.slice(0, 80))];
}"""


@pytest.fixture
def busy(serve, open_tab):
    """A console with 40 failures, while more fail and others apply."""
    file, app = app_file(picky)
    out, stop = Publisher(app, "erp"), threading.Event()
    out.publish_many(Customer(n, "north") for n in range(40))
    tab = open_tab(serve("run", file))

    def traffic():
        for n in itertools.count(1000):
            out.publish(Customer(n, None if n % 4 else "south"))
            if stop.wait(0.05):
                return

    (thread := threading.Thread(target=traffic)).start()
    yield tab, app
    stop.set()
    thread.join()


def after_a_refresh(tab):
    expect(tab.verdict).not_to_have_text(tab.verdict.inner_text())


def test_a_refresh_keeps_what_is_open_selected_typed_and_focused(busy):
    tab, _ = busy
    tab.go("find?name=Customer&key=3")
    tab.page.get_by_text("Traceback", exact=True).click()
    tab.click("Edit")
    tab.page.get_by_label("email").fill("typed")
    with tab.page.expect_response("**/api/find*"):
        after_a_refresh(tab)
    after_a_refresh(tab)
    expect(tab.page.get_by_label("email")).to_be_focused()
    expect(tab.page.get_by_label("email")).to_have_value("typed")
    expect(tab.page.locator("details[open]", has_text="Traceback")).to_have_count(1)

    tab.go("failures")
    (tick := tab.page.get_by_label("Select Customer 7", exact=True)).check()
    tab.page.evaluate("getSelection().selectAllChildren(document.querySelector('#messages td.long'))")
    expect(heading := tab.page.locator("#messages h2")).not_to_have_text(heading.inner_text())
    expect(tick).to_be_checked()
    expect(tick).to_be_focused()
    assert tab.page.evaluate("`${getSelection()}`") == "Reject: no such region: north"


def test_no_click_is_lost_and_notices_are_on_the_screen_and_clear(busy):
    tab, app = busy
    tab.go("failures?error=north")
    for n in range(30):
        tab.page.get_by_label(f"Select Customer {n}", exact=True).click(delay=90)
    tab.click("Discard 30 selected")
    tab.agree("Discard 30 messages for good?", "Discard")
    expect(tab.notice).to_contain_text("Discarded 30 messages.")
    assert status_of(app).total("discarded") == 30
    tab.go("failures")
    tab.page.get_by_text("This page").wait_for()
    tab.click("Retry", tab.rows("Failed messages").last)
    expect(tab.page.get_by_text("Retrying 1 message.")).to_be_in_viewport()
    expect(tab.notice).to_be_empty()


def test_a_failure_is_found_and_discarded_by_keyboard_alone(busy):
    tab, _ = busy
    keyboard = tab.page.keyboard

    def press(name, key="Enter"):
        focused = "document.activeElement.ariaLabel ?? document.activeElement.innerText"
        for _ in range(60):
            keyboard.press("Tab")
            if re.fullmatch(name, tab.page.evaluate(focused).strip()):
                return keyboard.press(key)
        pytest.fail(f"{name} is not reached")

    expect(tab.verdict).to_contain_text("have failed")
    press(r"Failures \d+")
    expect(tab.rows("Failed messages").first).to_be_visible()
    press("Select Customer 0", "Space")
    press("Discard")
    expect(tab.dialog).to_contain_text("Discard Customer 0")
    keyboard.press("Escape")
    expect(tab.rows("Failed messages").first.get_by_text("Discard")).to_be_focused()
    keyboard.press("Enter")
    expect(tab.dialog).to_be_visible()
    press("Discard")
    expect(tab.notice).to_contain_text("Discarded 1 message.")
    expect(tab.main).to_be_focused()  # since its row has gone


def many_branches():
    def refuse(message, ctx):
        raise Reject(f"{'unbreakable' * 12} is no product of this branch")

    app = Topology("chain", data_dir=Path("data").absolute())
    classes = [app.message(key="id")(make_dataclass(f"Table{n}", [("id", int)])) for n in range(500)]
    erp = app.source("head_office")
    for n in range(41):
        branch = app.receiver(f"branch_{n}", delivery=Delivery.AT_LEAST_ONCE, workers=1)
        for cls in classes if n == 7 else classes[:2]:
            branch.handler(cls)(refuse if n == 30 else lambda message, ctx: None)
        app.route(erp, branch)
    return app, classes


def test_many_receivers_and_classes_are_sorted_filtered_and_fit_a_narrow_screen(open_tab, stack, monkeypatch):
    app, classes = many_branches()
    stack.callback((exchange := DrivenExchange(app, app.data_dir)).close)
    Publisher(app, "head_office").publish_many(map(classes[1], range(60)))
    exchange.run()
    monkeypatch.setenv(*next(iter(WITH_TOKEN.items())))
    tab = open_tab(stack.enter_context(serving(app, "0", "app.py")).url.rstrip("/"))
    expect(tab.rows("Receivers").first).to_contain_text("branch_30has failures")
    tab.follow("All 41 receivers")
    expect(tab.main).to_contain_text("41 in all, 1 with failures")
    expect(tab.rows("Receivers").nth(10)).to_contain_text("branch_10")
    tab.click("failed")
    expect(tab.rows("Receivers").first).to_contain_text("branch_30")
    tab.page.get_by_label("Filter").fill("branch_7")
    tab.page.reload()
    tab.follow("branch_7", tab.rows("Receivers").first)
    expect(tab.main).to_contain_text("1\N{EN DASH}50 of 500 classes")
    tab.page.get_by_label("Filter").fill("table499")
    expect(tab.rows("Classes")).to_have_count(1)

    tab.page.set_viewport_size({"width": 390, "height": 800})
    views = {"": "Root causes", "failures": "By error", "find?name=Table1&key=3": "History", "receivers": "41 in all"}
    views |= {"receiver?place=branch_7": "500 classes", "sources": "head_office", "actions": "No operator"}
    for view, text in views.items():
        tab.go(view)
        expect(tab.main).to_contain_text(text)
        assert tab.page.evaluate(BROKEN_WORDS) == [], view
