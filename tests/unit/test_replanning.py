"""A receiver's ledger meets another topology than the one that it was written under."""

from pathlib import Path

import pytest

from restante import Deletion, Delivery, Publisher, Reject, Topology, TopologyError
from restante.actors import wiring
from restante.actors.driven import DrivenExchange
from restante.runtime.operations import control, prune
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.scheduling.pool import ROUTING, SENDING, Worker
from tests.support import Customer, Invoice, into_list, shop, shop_schema, table_shop
from tests.unit.test_mixed_deletes import BEFORE, fails_once, mixed
from tests.unit.test_numbering import run


def test_rows_that_a_table_wrote_hold_a_delete_once_handlers_take_over(new_db):
    db = new_db("sqlite", shop_schema("CASCADE"))
    run(mixed(db, ["table"] * 3), *BEFORE)
    app = mixed(db, ["handler", "handler", "table"], before=fails_once(Invoice(10, 2)))
    assert run(app, Customer(2), Invoice(10, 2), Deletion(Customer, 1)).counts("warehouse")["waiting"] == 1
    assert not run(app, ahead=60).unsettled
    assert (db.column("SELECT id FROM customers"), db.count("lines")) == ([2], 2)


def refuses_invoices(message):
    if isinstance(message, Invoice):
        raise Reject("no")


def test_a_delete_goes_on_when_what_it_waited_for_is_no_longer_routed():
    into_list(app := shop(), before=refuses_invoices)
    app.receivers["warehouse"].exists(Customer)(lambda key, ctx: True)
    assert run(app, Invoice(1, 1), Deletion(Customer, 2)).counts("warehouse")["waiting"] == 1
    seen = into_list(app := shop(), classes=[Customer])
    run(app)
    assert seen == [(Customer, 2)]


def test_a_child_goes_on_when_its_parents_class_is_no_longer_routed():
    into_list(app := shop())
    run(app, Invoice(1, 1))
    seen = into_list(app := shop(), classes=[Invoice])
    run(app)
    assert seen == [Invoice(1, 1)]


def test_a_row_waits_for_a_parent_whose_class_was_routed_after_it_came(new_db):
    db = new_db("sqlite", shop_schema())

    def tables(*classes):
        app = shop()
        receiver = app.receiver("warehouse", database=db.url)
        for cls in classes:
            receiver.table(cls, f"{cls.__name__.lower()}s")
        app.route(app.sources["erp"], receiver)
        return app

    assert run(tables(Invoice), Invoice(1, 1)).counts("warehouse")["retrying"] == 1
    assert run(tables(Customer, Invoice), ahead=60).counts("warehouse")["waiting"] == 1
    assert not run(tables(Customer, Invoice), Customer(1), ahead=120).unsettled and db.count("invoices") == 1


def customers(scope, sources):
    app, seen = Topology("shop", data_dir=Path("data").absolute()), []
    app.message(key="id", scope=scope)(Customer)
    receiver = app.receiver("warehouse", delivery=Delivery.AT_LEAST_ONCE)
    receiver.handler(Customer)(lambda customer, ctx: seen.append(customer.email.upper()))
    for source in sources:
        app.route(app.source(source), receiver)
    return app, seen


def test_nothing_waits_for_a_source_that_was_removed():
    exchange = DrivenExchange(customers("shared", ["crm", "erp"])[0], Path("data").absolute())
    exchange.publishers["erp"].publish(Customer(1, "first"))
    exchange.step(Worker(SENDING, "", 0))
    exchange.publishers["crm"].publish(Customer(1, "stranded"))
    exchange.publishers["erp"].publish(Customer(1, "last"))
    for _ in range(2):
        exchange.step(Worker(SENDING, "", 0))
    while exchange.stages[routing := Worker(ROUTING, "", 0)].lanes().get(("erp", "Customer")):
        exchange.stages[routing].work(("erp", "Customer"))
    exchange.close()
    app, seen = customers("shared", ["erp"])
    run(app)
    assert seen == ["FIRST", "LAST"]


def test_a_change_of_scope_is_refused_while_it_would_split_an_object():
    run(customers(None, ["erp"])[0], Customer(1, "applied"))
    run(customers("source", ["erp"])[0], Customer(1, None))
    with pytest.raises(TopologyError, match="Customer has gained or lost scope='source'"):
        run(customers(None, ["erp"])[0])


def test_an_operators_command_does_not_lift_that_refusal():
    run(customers(None, ["erp"])[0], Customer(1, None))
    context = wiring.prepared_context(customers("source", ["erp"])[0])
    with pytest.raises(TopologyError, match="gained or lost scope"):
        control.resume(context, Review(context), ["warehouse"], None)
    with pytest.raises(TopologyError, match="gained or lost scope"):
        run(customers("source", ["erp"])[0])


def test_keys_whose_former_was_removed_are_named_and_can_be_pruned():
    into_list(app := shop())
    app.sources["erp"].former(Customer)(Customer)
    with Publisher(app, "erp") as out:
        out.register(Customer, 1)
    into_list(app := shop())
    assert "1 keys of Customer at 'erp' are kept, with no former" in run(app).problems[0]
    assert prune.prune(wiring.prepared_context(app)) == 1
    assert (status := run(app)).problems == [] and not status.unsettled


def test_a_receiver_that_was_pruned_can_come_back(new_db):
    db = new_db("sqlite", shop_schema())
    run(table_shop(db.url), Customer(1), Invoice(1, 99))
    into_list(without := shop(), name="other")
    watching = StatusReader(without)
    assert watching.inspect().problems
    assert prune.prune(wiring.prepared_context(without)) == 1
    assert not watching.inspect().problems
    assert run(table_shop(db.url), Customer(2)).problems == [] and db.count("customers") == 2
