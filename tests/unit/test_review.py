"""An operator's action is on exactly the messages that were shown."""

import shlex
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from restante import Publisher, Reject, Topology
from restante.runtime.operations.failures import Selection, selection_of
from restante.runtime.operations.review import Review
from restante.runtime.operations.root_causes import root_causes
from tests.support import Customer, app_file, into_list, restante, shop


def reject(message):
    raise Reject("no")


def branches():
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="id", scope="source")(Customer)
    app.source("erp")
    into_list(app, classes=[Customer], before=reject)
    app.route(app.source("web"), app.receivers["warehouse"])
    return app


@pytest.mark.slow
def test_one_of_two_objects_with_one_key_is_picked_by_its_source_or_id():
    file, app = app_file(branches)
    for source in app.sources:
        Publisher(app, source).publish_many([Customer(1), Customer(2)])
    restante("run", file, "--drain", code=3)

    def failed():
        return {(each["key"], each["source"]): each["id"] for each in restante("errors", file, "--json")["errors"]}

    ids = failed()
    assert "retry --at warehouse --source web Customer 1" in restante("why", file, "Customer", 1)
    refusal = restante("errors", file, "discard", "Customer", 1, code=2)
    assert all(f"Customer 1 of {source} at warehouse is {ids['1', source]}" in refusal for source in app.sources)
    assert restante("errors", file, "discard", "Customer", 1, "--source", "web", "--json") == {"discard": 1}
    assert ids["1", "web"] in restante(
        "errors", file, "discard", "--id", ids["1", "web"], "--id", ids["1", "erp"], code=2
    )
    restante("errors", file, "edit", "--id", ids["2", "erp"], "--set", "email=new")
    assert failed() == {key: ids[key] for key in [("1", "erp"), ("2", "web")]}


def test_a_late_discard_leaves_the_objects_next_message(harness):
    into_list(app := shop(), before=reject)
    exchange = harness(app)
    exchange.publish(Customer(1, "first"), Customer(1, "second"))
    exchange.drain()
    review, (shown,) = Review(exchange._context), exchange.failures()
    for count in (1, 0):
        assert review.discard(Selection(["warehouse"], ids={shown.id})) == count
        exchange.drain()
    review.decide("discard", [shown])
    exchange.drain()
    assert [each.payload["email"] for each in exchange.failures()] == ["second"]


def test_a_late_discard_at_a_source_leaves_the_keys_next_failure(harness):
    into_list(app := shop())
    app.sources["erp"].former(Customer)(reject)
    exchange, shown = harness(app), []
    for _ in range(2):
        exchange.publisher().register(Customer, 1)
        exchange.drain()
        shown += exchange.failures()
    review = Review(exchange._context)
    assert not review.discard(Selection(["erp"], ids={shown[0].id})) and not review.decide("discard", shown[:1])
    assert review.discard(Selection(["erp"], ids={shown[1].id})) == 1


def test_a_source_narrows_a_selection_of_a_class_with_no_scope(harness):
    into_list(app := shop(), before=reject)
    exchange = harness(app)
    exchange.publish(Customer(1))
    exchange.drain()
    review = Review(exchange._context)
    assert [len(review.chosen(Selection(["warehouse"], source=source))) for source in ("erp", "web")] == [1, 0]


@pytest.mark.parametrize("key", [(b"a'c\xff",), (b"abc", 2), ("x,y", b"\x00"), (1.5,), (2**70,), ("[a",)])
def test_the_command_that_why_suggests_names_the_failed_message(harness, key):
    fields = {f"part{at}": type(part) for at, part in enumerate(key)}
    app = Topology("shop")
    cls = app.message(key=tuple(fields))(make_dataclass("Thing", fields.items()))
    app.source("erp")
    into_list(app, classes=[cls], before=reject)
    exchange = harness(app)
    exchange.publish(cls(*key))
    exchange.drain()
    (cause,) = root_causes(context := exchange._context, ["warehouse"]).largest
    *_, name, text = shlex.split(cause.remedy)
    assert Review(context).retry(selection_of(context, None, name, text, None)) == 1
