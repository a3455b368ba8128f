"""Finding, reading and deciding on failed messages, in a browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from playwright.sync_api import expect
from pydantic import BaseModel, SecretStr

from restante import Delivery, Publisher, Reject, Topology
from tests.brokers import Stream, listening
from tests.cluster.test_operating import MARKUP, one_failed_customer, picky
from tests.drop_folders import drop
from tests.servers import wait_until
from tests.support import (
    Customer,
    Invoice,
    app_file,
    into_tables,
    restante,
    shop,
    shop_schema,
    status_of,
    table_shop,
    wait_for_count,
)


def test_one_click_releases_all_that_a_failed_customer_holds(serve, open_tab):
    file, app = one_failed_customer()
    tab = open_tab(serve("run", file))
    wait_for_count(app, 1101, "waiting")
    sentence = "shop is running, but 1 message has failed and holds 1,100 more; 1 message waits for a missing parent."
    expect(tab.verdict).to_have_text(sentence)
    assert restante("status", file).splitlines()[0] == restante("why", file).splitlines()[0] == sentence
    assert "token" not in tab.page.url

    expect(found := tab.find("Line", "15")).to_contain_text("Invoice 1 waits for Customer 1.")
    tab.follow("Customer 1", found)
    tab.page.get_by_text("Traceback", exact=True).click()
    expect(tab.page.locator("details[open] pre").last).to_contain_text(MARKUP.partition("\x1b")[0])
    tab.click("Discard")
    tab.agree("1,100 other messages wait for it", "Cancel")

    Path("mended").touch()
    tab.click("Retry")
    expect(found).to_contain_text("Customer 1 is applied.")
    expect(tab.verdict).to_have_text("shop is running, but 1 message waits for a missing parent.")


def test_every_failure_is_reached_by_group_filter_page_and_selection(serve, open_tab, new_db, kind):
    db = new_db(kind, shop_schema().replace("total int", "total int CHECK (total >= 0)"))
    file, app = app_file(table_shop, db.url)
    with Publisher(app, "erp") as out:
        out.publish_many(Invoice(n, None, -1) for n in range(130))
        out.publish_many(Invoice(n, n) for n in range(1000, 1300))
    tab = open_tab(serve("run", file))
    expect(tab.verdict).to_contain_text("130 messages have failed; 300 messages wait for missing parents")
    expect(causes := tab.page.locator("#causes")).to_contain_text("Root causes 301")
    expect(causes).to_contain_text("Not listed: 101 smaller causes.")
    tab.follow("130 Invoice messages", causes)
    expect(tab.rows("Errors")).to_have_count(1)
    tab.follow("Last")
    expect(tab.main).to_contain_text("101\N{EN DASH}130 of 130 messages")
    tab.page.reload()
    tab.page.get_by_label("Select Invoice 129").check()
    tab.follow("First")
    tab.page.get_by_label("Select this page").check()
    expect(tab.rows("Failed messages")).to_have_count(50)
    tab.click("Discard 51 selected")
    tab.agree("Discard 51 messages for good?", "Discard")
    expect(tab.notice).to_contain_text("Discarded 51 messages.")
    left = {int(each["key"]) for each in restante("errors", file, "--json")["errors"]}
    assert left == set(range(50, 129))

    tab.follow("Invoice 50")
    tab.click("Edit")
    tab.page.get_by_label("total").fill("many")
    tab.click("Save and retry")
    expect(tab.notice).to_contain_text("Invoice.total")
    tab.page.get_by_label("total").fill("4711")
    tab.click("Save and retry")
    wait_until(lambda: db("SELECT * FROM invoices") == [(50, None, 4711)])

    tab.go("failures")
    tab.page.get_by_label("Error contains").fill("nothing like it")
    expect(tab.main).to_contain_text("No failed message matches.")
    tab.page.get_by_label("Error contains").fill("CHECK")
    tab.click("Retry all 78")
    tab.agree("Retry 78 messages?", "Retry")
    expect(tab.notice).to_contain_text("Retrying 78 messages.")
    tab.follow("Actions")
    expect(tab.rows("Actions")).to_contain_text(["retry", "Invoice 50 (total)", "Invoice 2 and 48 more"])
    assert [each.get("before") for each in restante("errors", file, "log", "--json")["actions"]] == [None] * 3


def test_a_question_that_is_answered_late_acts_on_what_was_shown(serve, open_tab):
    file, app = app_file(picky)
    out = Publisher(app, "erp")
    out.publish_many([Customer(1, "first"), Customer(1, "second"), Customer(2, "other")])
    tab = open_tab(serve("run", file))
    tab.go("failures")
    tab.click("Discard", tab.rows("Failed messages", "first"))
    expect(tab.dialog).to_be_visible()
    restante("errors", file, "discard", "Customer", 1)
    expect(tab.rows("Failed messages", "second")).to_have_count(1)
    tab.agree("Discard Customer 1 at warehouse for good?", "Discard")
    expect(tab.notice).to_contain_text("Discarded 0 messages. No longer failed, and left alone: 1.")

    tab.go("failures?error=other")
    tab.click("Discard all 1")
    expect(tab.dialog).to_be_visible()
    tab.page.go_back()
    expect(tab.dialog).to_be_hidden()
    tab.click("Discard all 2")
    expect(tab.dialog).to_be_visible()
    out.publish(Customer(3, "late"))
    expect(tab.rows("Failed messages")).to_have_count(3)
    tab.agree("Discard 2 messages for good?", "Discard")
    expect(tab.rows("Failed messages")).to_have_text([re.compile("Customer 3")])


class Address(BaseModel):
    town: str
    floor: int = 0


class Account(BaseModel):
    id: int
    note: str
    balance: Decimal
    big: int
    pin: SecretStr
    logins: list[SecretStr]
    extras: dict[str, Any] = {}
    address: Address | None = None


def accounts():
    def save(account, ctx):
        if account.balance < 0:
            raise Reject("overdrawn")
        secrets = [each.get_secret_value() for each in (account.pin, *account.logins)]
        Path("saved").write_text(repr((len(account.note), account.balance, account.big, secrets)))

    def delete(key, ctx):
        raise Reject("overdrawn")

    app = Topology("bank", data_dir=Path("data").absolute())
    app.message(key="id")(Account)
    app.route(app.source("erp"), books := app.receiver("books", delivery=Delivery.AT_LEAST_ONCE))
    books.handler(Account)(save)
    books.handler(Account, on="delete")(delete)
    return app


def test_a_delete_and_cut_fields_are_marked_and_an_edit_keeps_what_it_does_not_show(serve, open_tab):
    file, app = app_file(accounts)
    with Publisher(app, "erp") as out:
        more = {"pin": "hush", "logins": ["psst"], "extras": {"since": date(2020, 1, 2)}, "address": {"town": "Ulm"}}
        out.publish(Account(id=1, note="x" * 30_000, balance=-1, big=2**63 - 1, **more))
        out.delete(Account, 2)
    tab = open_tab(serve("run", file))
    tab.go("failures")
    expect(tab.rows("Errors")).to_have_count(2)
    expect(tab.rows("Failed messages", "delete")).to_have_text([re.compile("delete Account 2")])
    tab.click("Discard", tab.rows("Failed messages", "Account 2"))
    tab.agree("Discard the delete of Account 2 at books for good?", "Cancel")
    tab.follow("Account 1")
    expect(tab.main).to_contain_text(re.compile(r"Cut short, by 10,\d+ characters"))
    tab.click("Edit")
    expect(tab.page.get_by_label("big")).to_have_value(str(2**63 - 1))
    for hidden in ("note", "pin", "logins", "extras"):
        expect(tab.page.get_by_label(hidden, exact=True)).to_have_value("")
    assert not re.search("hush|psst", tab.page.content())
    expect(tab.page.get_by_label("address")).to_have_value(re.compile("Ulm"))
    tab.page.get_by_label("balance").fill("0.10")
    tab.page.get_by_label("pin").fill("1234")
    tab.click("Save and retry")
    wait_for_count(app, 1)
    assert Path("saved").read_text() == repr((30_000, Decimal("0.10"), 2**63 - 1, ["1234", "psst"]))


def test_what_a_broker_gave_is_shown_and_edited(serve, open_tab, new_db, nats):
    with ThreadPoolExecutor(1) as thread:  # this one has Playwright's event loop
        broker = thread.submit(Stream, nats).result()
        thread.submit(broker.send, [b'{"id": 1, "amount": <img src=x>}', {"id": 2, "amount": "lots"}]).result()
    db = new_db("sqlite", "CREATE TABLE charges (id int, amount text)")
    file, _ = app_file(listening, broker.url, broker.queue, db.url, {})
    tab = open_tab(serve("run", file))
    tab.go("failures")
    expect(tab.rows("Failed messages")).to_have_count(2)
    tab.click("Retry", tab.rows("Failed messages", "lots"))
    expect(tab.notice).to_contain_text("Retrying 0 messages. Still failed: 1.")
    tab.rows("Failed messages").first.get_by_role("link").click()
    expect(tab.page.locator("pre").first).to_have_text('{"id": 1, "amount": <img src=x>}')
    tab.click("Edit")
    tab.page.get_by_label("The whole message").fill('{"id": 1, "amount": "4.50"}')
    tab.click("Save and retry")
    wait_until(lambda: db("SELECT * FROM charges") == [(1, "4.50")])
    tab.go("sources")
    expect(tab.rows("Sources")).to_contain_text(broker.queue)


def from_files(url):
    app = into_tables(shop(), url)
    app.sources["erp"].files(Path("drop").absolute() / "*.csv", Customer, settle=0.1)
    return app


def test_the_rows_of_a_file_are_one_cause_and_a_cell_is_edited(serve, open_tab, new_db):
    Path("drop").mkdir()
    drop("customers.csv", text="id,email\n" + "".join(f"x{n},a{n}\n" for n in range(20)) + "99,good\n")
    file, app = app_file(from_files, (db := new_db("sqlite", shop_schema())).url)
    tab = open_tab(serve("run", file))
    expect(causes := tab.page.locator("#causes li")).to_have_text([re.compile("20 Customer messages have failed")])
    expect(tab.find("Customer", "7")).to_contain_text("it may be in what could not be decoded")
    tab.follow("Overview")
    causes.get_by_role("link").click()
    tab.rows("Failed messages", "'x7'").get_by_role("link").click()
    tab.click("Edit")
    tab.page.get_by_label("id", exact=True).fill("7")
    tab.click("Save and retry")
    wait_until(lambda: db("SELECT * FROM customers ORDER BY id") == [(7, "a7"), (99, "good")])
    tab.go("failures")
    tab.click("Discard", tab.rows("Errors"))
    tab.agree("Discard 19 messages for good?", "Discard")
    expect(tab.verdict).to_have_text("shop is running, and all is well.")
    assert status_of(app).total("discarded") == 19


@dataclass
class Seat:
    hall: str
    name: str
    invoice_id: int | None = None


def with_seats(url):
    app = shop()
    app.message(key=("hall", "name"), parents={"invoice_id": Invoice})(Seat)
    into_tables(app, url).receivers["warehouse"].table(Seat, "seats")
    return app


def test_a_search_tells_applied_from_absent_and_discarded_and_reads_its_own_keys(serve, open_tab, new_db, kind):
    seats = "CREATE TABLE seats (hall text, name text, invoice_id bigint, PRIMARY KEY (hall, name))"
    db = new_db(kind, shop_schema().replace("total int", "total int CHECK (total >= 0)") + seats)
    file, app = app_file(with_seats, db.url)
    with Publisher(app, "erp") as out:
        out.publish_many(
            [Seat("a,b", "c d"), Seat("a", "b"), Seat("a", " c"), Invoice(1, None, -1), Seat("x, y", "z", 1)]
        )
    tab = open_tab(serve("run", file))
    wait_for_count(app, 3)
    for key, title in [
        ('["a,b", "c d"]', "('a,b', 'c d')"),
        ("('a,b', 'c d')", "('a,b', 'c d')"),
        ("a, b", "('a', 'b')"),
        ("a, c", "('a', ' c')"),
    ]:
        expect(tab.find("Seat", key)).to_have_text(
            f"warehouse Seat {title} is in the table, and has no unsettled message."
        )
    assert "('a', '  z')" in tab.find("Seat", "a,  z").filter(has_text="z").inner_text()
    expect(tab.find("Seat", "a,z")).to_contain_text("is not in the table")
    tab.find("Seat", "a,b,c d")
    expect(tab.main).to_contain_text('or ["hall", "name"] if a part has a comma')

    tab.follow("Invoice 1", found := tab.find("Seat", "('x, y', 'z')"))
    tab.click("Discard")
    tab.agree("1 other message waits for it", "Discard")
    expect(found).to_contain_text("Invoice 1 is missing: a message of it was discarded by the console at")
    assert "never arrived" not in restante("why", file)
