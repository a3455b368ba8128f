"""A topology that changes between runs, with a backlog on disk."""

from dataclasses import field, make_dataclass
from pathlib import Path

import pytest

from restante import Delivery, Publisher, Topology
from restante.actors import wiring
from restante.runtime.operations import prune
from restante.runtime.processes.heartbeat import Heartbeat
from tests.support import Customer, app_file, restante, status_of

FIELDS = {
    "old": [("euros", int)],
    "new": [("cents", int)],
    "added": [("euros", int), ("note", str, field(default="none"))],
    "linked": [("euros", int), ("customer_id", int | None, field(default=7))],
}


def release(shape, revision=1, upgrades=False, receivers=("books",), workers=1, has_sales=True):
    app = Topology("shop", data_dir=Path("data").absolute(), sending=workers, routing=workers, receiving=workers)
    app.message(key="id")(Customer)
    parents = {"customer_id": Customer} if shape == "linked" else None
    sale = app.message(key="id", revision=revision, parents=parents)(
        make_dataclass("Sale", [("id", int), *FIELDS[shape]])
    )
    if upgrades:
        app.upgrade(sale, 1)(lambda fields: {"id": fields["id"], "cents": fields["euros"] * 100})
    erp = app.source("erp")
    for name in receivers:
        receiver = app.receiver(name, delivery=Delivery.AT_LEAST_ONCE, workers=workers)
        for cls in (Customer, sale) if has_sales else (Customer,):
            receiver.handler(cls)(lambda message, ctx, name=name: print(f"{name} got {message}\n", end=""))
        app.route(erp, receiver)
    return app


def deploy(*arguments):
    return app_file(release, *arguments)[0]


def sell(app, *rows):
    with Publisher(app, "erp") as out:
        out.publish_many(app.classes["Sale"].cls(*row) for row in rows)


def hold_in_the_pool(file, *options):
    restante("pause", file, *options)
    restante("run", file, "--drain", code=3)


@pytest.mark.parametrize("in_the_pool", [False, True])
def test_new_code_reads_an_old_backlog_through_its_upgrade(in_the_pool):
    sell(release("old"), (1, 3))
    if in_the_pool:
        hold_in_the_pool(deploy("old"))
    assert "has the field 'euros', which the class lacks" in restante("check", deploy("new"), code=2)
    assert "1 message: The stored Sale has revision 1; add @app.upgrade" in restante("check", deploy("new", 2), code=2)
    file = deploy("new", 2, True)
    assert "reads the stored backlog of 1 message" in restante("check", file)
    restante("resume", file)
    assert "Sale(id=1, cents=300)" in restante("run", file, "--drain")


def test_an_unknown_field_fails_its_message_until_the_code_knows_it():
    sell(release("added"), (1, 3, "keep me"))
    assert "has the field 'note'" in restante("run", deploy("old"), "--drain", code=3)
    restante("errors", file := deploy("added"), "retry", "--all")
    assert "note='keep me'" in restante("run", file, "--drain")


def test_a_new_field_takes_its_default_and_a_new_parent_is_waited_for():
    sell(release("old"), (1, 3))
    file = deploy("linked")
    assert "got" not in restante("run", file, "--drain", code=3)
    assert "Customer 7 has never arrived" in restante("why", file)
    restante("publish", file, "erp", "Customer", "-", input='{"id": 7}')
    assert "Sale(id=1, euros=3, customer_id=7)" in restante("run", file, "--drain")


def test_a_newer_revision_waits_visibly():
    sell(release("new", 2), (1, 300))
    file = deploy("old")
    assert "1 waiting" in restante("run", file, "--drain", code=3)
    assert "for code that knows revision 2" in restante("why", file)
    assert "cents=300" in restante("run", deploy("new", 2), "--drain")


def test_new_pool_sizes_and_a_new_receiver_keep_the_order():
    sell(release("old"), *((n % 5, n) for n in range(300)))
    hold_in_the_pool(deploy("old", 1, False, ("books",), 3))
    sell(release("old"), *((n % 5, n) for n in range(300, 600)))
    restante("resume", file := deploy("old", 1, False, ("books", "audit"), 2))
    lines = restante("run", file, "--drain").splitlines()
    for name, first in (("books", 3), ("audit", 303)):
        own = [line for line in lines if line.startswith(f"{name} got Sale(id=3,")]
        assert own == [f"{name} got Sale(id=3, euros={n})" for n in range(first, 600, 5)]


@pytest.mark.parametrize("prunes", [False, True])
@pytest.mark.parametrize("without", [(("books",), 1, True), (("books", "audit"), 1, False)], ids=["receiver", "class"])
def test_a_removed_route_keeps_its_backlog_until_it_is_pruned(without, prunes):
    whole = ("old", 1, False, ("books", "audit"))
    sell(release(*whole), (1, 1))
    hold_in_the_pool(deploy(*whole), "--at", "audit")
    sell(release(*whole), (1, 2))
    restante("run", file := deploy("old", 1, False, *without), "--drain", code=3)
    assert "restante prune" in restante("status", file)
    assert "add --yes" in restante("prune", file, code=2)
    if prunes:
        restante("prune", file, "--yes")
        restante("run", file, "--drain")
    sell(release(*whole), (1, 3))
    restante("resume", file := deploy(*whole))
    got = [line[-2] for line in restante("run", file, "--drain").splitlines() if line.startswith("audit")]
    assert got == (["3"] if prunes else ["1", "2", "3"] if not without[2] else ["1", "3"])


def two_tills(routed):
    app = Topology("tills", data_dir=Path("data").absolute(), bus="nats://unused")
    app.message(key="id", scope="source")(Customer)
    office = app.receiver("office", delivery=Delivery.AT_LEAST_ONCE, node="hq")
    office.handler(Customer)(lambda customer, ctx: None)
    for name in routed:
        app.route(app.source(name, node="shop"), office)
    return app.at("shop")


def test_a_route_to_another_node_is_pruned_though_another_source_keeps_its_own():
    context = wiring.prepared_context(two_tills(["one", "two"]))
    for name in context.app.sources:
        Publisher.within(context.app, context.folder, name, context.clock).publish(Customer(1))
    for worker in [*context.layout.sending.workers, *context.layout.routing.workers] * 2:
        wiring.build_stage(context, worker, Heartbeat()).step()
    context = wiring.prepared_context(two_tills(["one"]))
    assert prune.stranded(context) == [("two", "Customer", 1)]
    assert prune.prune(context) == 1 and not prune.stranded(context)
    assert status_of(context.app).counts("office")["queued"] == 1
