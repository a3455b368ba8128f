"""The console, in a real browser."""

import os
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from restante import Publisher
from tests.cluster.test_operating import MARKUP, one_failed_customer, picky
from tests.conftest import lacking
from tests.servers import wait_until
from tests.support import Customer, app_file, restante, shop_schema, status_of, table_shop, wait_for_count

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def link_of(run):
    return re.findall(r"Console: (\S+)", run.output)[-1]  # with port 0, the first copy has had another


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        lacking("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()


def test_one_click_releases_all_that_a_failed_customer_holds(start, page):
    file, app = one_failed_customer()
    link, asked, complaints = link_of(start("run", file, "--http", 0)), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    wait_for_count(app, 1101, "waiting")
    page.goto(link)
    expect(page.locator("#causes li").first).to_contain_text("It holds 1,100 messages")
    expect(page.locator("#picture")).to_contain_text("1,101 waiting")
    page.select_option("#search-class", "Line")
    page.fill("#search-key", "15")
    page.click("text=Find")
    expect(page.locator("#findings")).to_contain_text("Invoice 1 waits for Customer 1.")
    page.click("summary b")
    expect(page.locator("details pre").first).to_contain_text(MARKUP.partition("\x1b")[0])
    assert page.locator("main img").count() == 0 and "token" not in page.url

    Path("mended").touch()
    page.click("summary >> text=Retry")
    expect(page.locator("#picture")).to_contain_text("1,101 applied")
    expect(page.locator("#errors")).to_contain_text("No message has failed.")
    assert all(url.startswith(link.partition("#")[0]) for url in asked) and not complaints


def with_a_calendar():
    app = picky()
    app.sources["erp"].cron("0 0 1 1 *", tz="UTC", name="<img src=x>")(lambda due: None)
    return app


def test_scheduled_messages_and_calendars_are_shown(start, page):
    file, app = app_file(with_a_calendar)
    with Publisher(app, "erp") as out:
        out.publish_many(map(Customer, range(1200)), at=datetime(2999, 6, 15, tzinfo=UTC))
    page.goto(link_of(start("run", file, "--http", 0)))
    expect(page.locator("#picture")).to_contain_text("1,200 scheduled")
    expect(page.locator("#scheduled")).to_contain_text("erpCustomer1,2002999-06-1")
    expect(page.locator("#calendars")).to_contain_text("erp<img src=x>0 0 1 1 *UTC-")
    page.fill("#search-key", "15")
    page.click("text=Find")
    expect(page.locator("#findings")).to_contain_text("Customer 15 is scheduled for 2999-06-1")
    assert page.locator("main img").count() == 0


def test_a_syncs_console_shows_markup_in_a_key_as_text_and_discards(start, page, new_db):
    table = 'CREATE TABLE "<b>t</b>" (id text PRIMARY KEY{});'
    source = new_db("sqlite", table.format("") + """INSERT INTO "<b>t</b>" VALUES ('<img src=x>')""")
    target = new_db("sqlite", table.format(" CHECK (length(id) < 3)"))
    run = start("sync", source.url, target.url, "--follow", "--http", 0, "--data", "sync")
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(link_of(run))
    expect(page.locator("summary")).to_contain_text("<b>t</b> '<img src=x>' at target")
    assert page.locator("main img").count() == 0
    page.click("summary >> text=Discard")
    expect(page.locator("#notice")).to_have_text("Discarded 1 message.")
    assert restante("errors", "sync", "log", "--json")["actions"][0]["by"] == "the console"


def test_a_question_that_is_answered_late_acts_on_what_was_shown(start, page):
    file, app = app_file(picky)
    out = Publisher(app, "erp")
    out.publish_many([Customer(1, "first"), Customer(1, "second"), Customer(2, "other")])
    page.goto(link_of(start("run", file, "--http", 0)))
    expect(page.locator("summary")).to_have_count(2)

    def after_another_operator(dialog):
        restante("errors", file, "discard", "Customer", 1)
        wait_for_count(app, 2, "failed")
        dialog.accept()

    def after_another_failure(dialog):
        out.publish(Customer(3, "late"))
        wait_for_count(app, 3, "failed")
        dialog.accept()

    page.once("dialog", after_another_operator)
    page.locator("summary", has_text="Customer 1").get_by_text("Discard").click()
    expect(page.locator("#notice")).to_have_text("Discarded 0 messages.")
    page.once("dialog", after_another_failure)
    page.click("#retry-all")
    expect(page.locator("#notice")).to_have_text("Retrying 2 messages.")


def test_nothing_is_told_or_done_without_the_token(start):
    file, app = one_failed_customer()
    run = start("run", file, "--http", 0)
    address, _, token = link_of(run).partition("/#token=")
    wait_for_count(app, 1, "failed")
    assert address.startswith("http://127.0.0.1:") and restante("token", file).strip() == token
    sources = {"Authorization": f"Bearer {restante('token', file, 'erp').strip()}"}
    with httpx.Client(base_url=address, trust_env=False) as client:
        for headers in ({}, {"Authorization": "Bearer"}, {"Cookie": f"token={token}"}, sources):
            assert client.get("/api/errors", headers=headers, params={"token": token}).status_code == 401
            assert client.post("/api/discard", headers=headers, json={"ids": []}).status_code == 401
        preflight = client.options(
            "/api/discard", headers={"Origin": "http://example.com", "Access-Control-Request-Method": "POST"}
        )
        assert not any(name.startswith("access-control") for name in preflight.headers)
        assert "frame-ancestors 'none'" in client.get("/").headers["Content-Security-Policy"]
        assert (client.get("/health").status_code, client.get("/ready").status_code) == (200, 200)
        assert client.get("/api/errors", headers={"Authorization": f"Bearer {token}"}).status_code == 200
        restante("token", file, "--renew")
        assert client.get("/api/errors", headers={"Authorization": f"Bearer {token}"}).status_code == 401
    assert status_of(app).total("failed") == 1
    assert "cannot be used" in restante("run", file, "--http", address.rpartition(":")[2], code=2)


def test_it_is_not_ready_while_a_target_is_away(start, new_db):
    file, app = app_file(table_shop, (db := new_db("sqlite", shop_schema())).url)
    ready = link_of(start("run", file, "--http", 0)).partition("#")[0] + "ready"
    db.close()
    os.rename(db.path, "aside.db")
    with Publisher(app, "erp") as out:
        out.publish(Customer(1))
    wait_until(lambda: httpx.get(ready, trust_env=False).status_code == 503)
    os.rename("aside.db", db.path)
    wait_for_count(app, 1)
    assert httpx.get(ready, trust_env=False).status_code == 200
