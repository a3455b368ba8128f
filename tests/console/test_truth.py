"""The console never says that all is well, or shows figures as current, when that is not so."""

import os
import re
import signal
from datetime import UTC, datetime

from playwright.sync_api import expect

from restante import Publisher
from tests.browser import TOKEN
from tests.cluster.test_first_copy import GATED, ROWS, SHOP_ROWS, WAITING, command
from tests.cluster.test_nodes import SCHEMA, chain
from tests.cluster.test_operating import picky
from tests.servers import free_port, wait_until
from tests.support import Customer, Invoice, app_file, restante, shop_schema, table_shop

WELL = "shop is running, and all is well."


def test_a_receiver_that_is_paused_or_unreachable_is_named_with_what_it_holds(serve, open_tab, new_db):
    file, app = app_file(table_shop, (db := new_db("sqlite", shop_schema())).url)
    tab, out = open_tab(serve("run", file)), Publisher(app, "erp")
    expect(tab.verdict).to_have_text(WELL)
    tab.follow("warehouse")
    expect(tab.rows("Classes")).to_have_count(3)  # though no message has come
    tab.click("Pause", tab.rows("Classes", "Customer"))
    tab.agree("Pause Customer at warehouse?", "Pause")
    expect(tab.main).to_contain_text("1 of 3 classes paused")
    out.publish_many([Customer(1), Invoice(1, 1), Invoice(2, None)])
    expect(tab.verdict).to_have_text(
        sentence := "shop is running, but Customer is paused at warehouse and holds 2 messages."
    )
    assert restante("why", file).splitlines()[:3] == [
        sentence,
        "1 root cause:",
        "  warehouse: Customer is paused. It holds 2 messages.",
    ]
    tab.click("Resume")
    expect(tab.verdict).to_have_text(WELL)

    db.close()
    os.rename(db.path, "aside.db")
    out.publish(Customer(2))
    tab.follow("Overview")
    expect(tab.verdict).to_have_text("shop is running, but warehouse cannot reach its target and holds 1 message.")
    expect(tab.page.locator("#causes")).to_contain_text("cannot reach its target")
    expect(tab.rows("Receivers")).to_contain_text("target away")


def test_figures_that_are_not_renewed_say_so(serve, open_tab):
    file, app = app_file(picky)
    tab = open_tab(run := serve("run", file, port=free_port()))
    expect(tab.verdict).to_have_text(WELL)
    Publisher(app, "erp").publish_many(map(Customer, range(500)))
    expect(tab.page.locator("figcaption").first).to_contain_text(re.compile("peak [1-9]"))

    run.process.send_signal(signal.SIGSTOP)  # so a request is taken, and never answered
    expect(tab.verdict).to_have_text("The exchange does not answer.", timeout=8000)
    expect(tab.page.locator("#verdict")).to_contain_text(re.compile(r"All below is \d+ s old"))
    run.process.send_signal(signal.SIGCONT)
    expect(tab.verdict).to_have_text(WELL)

    tab.page.route("**/api/overview*", lambda route: route.fulfill(status=500, body="Internal Server Error"))
    expect(tab.verdict).to_have_text("The server, or a proxy, answered with status 500.")
    tab.page.unroute_all()
    expect(tab.verdict).to_have_text(WELL)

    run.kill()
    expect(tab.verdict).to_have_text("The exchange does not answer.")
    assert not tab.main.locator(".well").count() and "/s" not in tab.rows("Receivers").inner_text()
    run.start()
    expect(tab.verdict).to_have_text(WELL)


def test_all_goes_with_a_token_that_is_renewed(start, open_tab):
    file, app = app_file(picky)
    Publisher(app, "erp").publish(Customer(1, "hidden@example.com"))
    tab = open_tab(start("run", file, "--http", 0))  # which has another token than the tab's
    for is_renewed in (False, True):
        expect(tab.main).to_contain_text("That token is not valid.")
        assert "hidden@" not in tab.page.content() and TOKEN not in tab.page.evaluate("JSON.stringify(sessionStorage)")
        tab.page.get_by_label("Token").fill(restante("token", file))
        tab.click("Open")
        expect(tab.main).to_contain_text("hidden@example.com")
        if not is_renewed:
            restante("token", file, "--renew")


def with_a_calendar():
    app = picky()
    app.sources["erp"].cron("0 0 1 1 *", tz="UTC", name="<img src=x>")(lambda due: None)
    return app


def test_scheduled_messages_and_calendars_are_shown(serve, open_tab):
    file, app = app_file(with_a_calendar)
    with Publisher(app, "erp") as out:
        out.publish_many(map(Customer, range(1200)), at=datetime(2999, 6, 15, tzinfo=UTC))
    tab = open_tab(serve("run", file))
    expect(tab.find("Customer", "15")).to_contain_text("Customer 15 is scheduled for 2999-06-1")
    tab.follow("Sources")
    expect(tab.rows("Scheduled")).to_have_text(re.compile("erpCustomer2999-06-1.*1,200"))
    expect(tab.rows("Calendars")).to_contain_text("<img src=x>erp0 0 1 1 *UTC")


def test_each_of_two_nodes_says_what_it_knows(serve, open_tab, new_db, nats):
    branch = new_db("sqlite", SCHEMA.replace("total int", "total int CHECK (total >= 0)"))
    file, app = app_file(chain, nats.url, branch.url, new_db("sqlite", SCHEMA).url)
    Publisher(app, "erp").publish_many([Invoice(1, None, -1), Invoice(2, None)])
    hq = open_tab(serve("run", file, "--node", "hq"))
    expect(hq.verdict).to_contain_text("chain is running on hq, but there is a problem (")
    expect(hq.verdict).to_contain_text("Node 'branch' is not heard on the bus")
    expect(hq.rows("Other nodes")).to_contain_text("branchnever2")
    expect(hq.rows("Receivers", "on node branch")).to_have_count(1)
    expect(hq.find("Invoice", "2")).to_contain_text("is queued here, until the node 'branch' takes it")

    there = open_tab(serve("run", file, "--node", "branch"))
    expect(there.verdict).to_have_text("chain is running on branch, but 1 message has failed.")
    expect(there.main).to_contain_text("restante errors app.py --node branch retry --at branch Invoice 1")
    expect(hq.verdict).to_have_text("chain is running on hq, and all is well here.")
    expect(hq.find("Invoice", "1")).to_contain_text("Invoice also goes to the node branch")
    expect(there.find("Invoice", "2")).to_contain_text("Invoice 2 is applied")


def test_a_sync_shows_its_databases_its_first_copy_its_lag_and_its_consistency(serve, open_tab, new_db, postgres):
    source, target = new_db("postgres", GATED + SHOP_ROWS), new_db("postgres")
    with postgres.admin(target.url.rpartition("/")[2]) as admin:
        admin.execute("SELECT pg_advisory_lock(7)")
        tab = open_tab(serve(*command(source, target, "--follow"), port=free_port(), until=["Console"]))
        wait_until(lambda: target.count(WAITING))
        expect(tab.verdict).to_contain_text("its first copy is under way")
        tab.follow("Copy", tab.page.get_by_role("navigation"))
        for db in (source, target):
            expect(tab.main).to_contain_text(db.url.rpartition("/")[2])
        expect(tab.rows("Tables", "customers")).to_contain_text("done")
        expect(tab.rows("Tables", "invoices")).to_contain_text(re.compile(r"copying\s+[\d,]+ of about [\d,]+ rows"))
        assert "hunter2" not in tab.page.content()
    facts = tab.page.locator("dl")
    expect(facts).to_contain_text(re.compile(r"First copydoneLag\d\.\d sConsistentyes"))
    expect(tab.rows("Tables", "invoices")).to_contain_text(f"{ROWS:,}")
    target("ALTER TABLE notes ADD CHECK (note <> 'bad') NOT VALID")
    source("INSERT INTO notes VALUES (1, 'bad')")
    expect(facts).to_contain_text("Consistentno: rows are set aside (1 failed)")
    expect(tab.verdict).to_contain_text("1 message has failed; the copy is not consistent")


def test_keys_of_bytes_and_markup_are_found_retried_and_discarded(serve, open_tab, new_db):
    table = 'CREATE TABLE "<b>t</b>" (id PRIMARY KEY);'
    source = new_db("sqlite", table + """INSERT INTO "<b>t</b>" VALUES ('<img src=x>'), (x'00ff00')""")
    target = new_db("sqlite", table + "CREATE TABLE allowed (id PRIMARY KEY)")
    target.script(
        """CREATE TRIGGER t BEFORE INSERT ON "<b>t</b>" WHEN new.id NOT IN allowed
        BEGIN SELECT raise(ABORT, 'no'); END"""
    )
    options = ["--follow", "--data", "sync", "--target-triggers", "fire"]
    tab = open_tab(serve("sync", source.url, target.url, *options))
    tab.go("failures")
    tab.click("Discard", tab.rows("Failed messages", "<b>t</b> '<img src=x>'"))
    tab.agree("Discard <b>t</b> '<img src=x>' at target for good?", "Discard")
    tab.follow(r"<b>t</b> b'\x00\xff\x00'")
    expect(tab.main.get_by_role("button")).to_have_text(["Find", "Retry", "Discard"])
    assert "cannot be edited" in restante("errors", "sync", "edit", "<b>t</b>", "AP8A", "--set", "id=1", code=2)
    target("INSERT INTO allowed VALUES (x'00ff00')")
    tab.click("Retry")
    wait_until(lambda: target.column('SELECT * FROM "<b>t</b>"') == [b"\0\xff\0"])
    expect(tab.find("<b>t</b>", r"b'\x00\xff\x00'")).to_contain_text(r"b'\x00\xff\x00' is in the table")
    expect(tab.verdict).to_contain_text("all is well, but for 1 discarded row that may differ.")
    assert restante("errors", "sync", "log", "--json")["actions"][0]["by"] == "the console"
