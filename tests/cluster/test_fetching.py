"""Parents are fetched by real processes: within a node, over NATS, and through kills."""

import random
from pathlib import Path

import pytest

from restante import DELETED, Publisher, Topology
from tests.servers import wait_until
from tests.support import TABLES, Customer, Invoice, Line, Run, app_file, restante, shop_schema, wait_for_count

LAST_INVOICE = 2999


def late_branch(bus, url):
    """The branch's handlers insert, so one that was called twice would fail."""
    app = Topology("chain", data_dir=Path("data").absolute(), bus=bus)
    for cls, parents in zip(TABLES, ({}, {"customer_id": Customer}, {"invoice_id": Invoice})):
        app.message(key="id", parents=parents)(cls)
    erp, branch = app.source("erp", node="hq"), app.receiver("branch", database=url, node="branch")
    erp.former(Customer)(Customer)
    erp.former(Invoice)(lambda key: Invoice(key, key // 3) if key <= LAST_INVOICE else DELETED)
    branch.handler(Customer)(lambda one, ctx: ctx.db.execute("INSERT INTO customers VALUES (?, NULL)", (one.id,)))
    branch.table(Invoice, "invoices")
    branch.table(Line, "lines")
    app.route(erp, branch)
    return app


@pytest.fixture(params=["embedded", "nats"])
def bus(request):
    return request.getfixturevalue("nats").url if request.param == "nats" else None


def test_an_empty_receiver_fills_itself_in_through_kills(bus, new_db, start):
    file, app = app_file(late_branch, bus, (db := new_db("sqlite", shop_schema())).url)
    runs = [start("run", file, *["--node", node] * bool(bus)) for node in ("hq", "branch")[: 2 if bus else 1]]
    luck, out = random.Random(1), Publisher(app, "erp")
    for first in range(0, 6000, 1500):
        out.publish_many(Line(n, n // 2) for n in range(first, first + 1500))
        luck.choice(runs).kill_one(luck)
    out.publish(Line(6000, LAST_INVOICE + 1))
    wait_until(lambda: [db.count(table) for table in TABLES.values()] == [1000, 3000, 6000], 120)
    wait_for_count(app.at("branch" if bus else None), 1, "failed")
    assert "does not exist at its source" in restante("why", file, "Line", 6000, *["--node", "branch"] * bool(bus))


def test_a_drain_waits_for_the_answers_of_another_node(nats, new_db, start):
    file, app = app_file(late_branch, nats.url, (db := new_db("sqlite", shop_schema())).url)
    start("run", file, "--node", "hq")
    Publisher(app, "erp").publish_many(Line(n, n) for n in range(30))
    assert "Applied 70 messages" in restante("run", file, "--node", "branch", "--drain")
    assert [db.count(table) for table in TABLES.values()] == [10, 30, 30]


@pytest.mark.parametrize("follows", [False, True])
def test_a_sync_of_one_table_names_the_parents_that_its_target_lacks(new_db, kind, follows, start):
    rows = "INSERT INTO customers VALUES (1, 'a');"
    more = "INSERT INTO customers VALUES (7, 'b'); INSERT INTO invoices VALUES (1, 1, 0), (2, 7, 0), (3, 7, 0)"
    source, target = new_db(kind, shop_schema() + rows + more), new_db(kind, shop_schema() + rows)
    arguments = ("sync", source.url, target.url, "--data", "sync", "--table", "invoices")
    if follows:
        with Run(*arguments, "--follow") as run:
            run.wait_for("customers with id = 7")
    else:
        assert "2 rows: The target lacks its parent, the row of customers with id = 7" in restante(*arguments, code=3)
    assert target.column("SELECT id FROM invoices") == [1]
    if follows:
        start(*arguments, "--table", "customers", "--follow")
    else:
        restante(*arguments, "--table", "customers")
    wait_until(lambda: target.count("invoices") == 3)
