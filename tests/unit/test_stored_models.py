"""Pydantic models in a backlog, in tables, and in an operator's hands."""

import datetime as dt
import json
from pathlib import Path
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import Field, PrivateAttr, SecretStr, create_model

from restante import Delivery
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.packing import named_row
from tests.generated import Cat, Colour, Dog, Fish, codec_of, holder, read_back
from tests.support import app_file, restante
from tests.unit.test_models import CALLS, Open, Order, exchange_of, with_value


def test_a_changed_model_reads_its_backlog():
    old = codec_of(with_value(SecretStr, extra="allow"))
    frame = old.frame([old.declared.cls(id=1, value="hunter2", promoted=2, more=3)])
    fields = {"id": int, "value": SecretStr, "promoted": int, "added": (int, 4)}
    (read,) = read_back(codec_of(create_model("Holder", __config__={"extra": "allow"}, **fields)), frame)
    assert read.model_dump(exclude_unset=True) == {"id": 1, "value": SecretStr("hunter2"), "promoted": 2, "more": 3}
    assert read.added == 4
    for cls in (with_value(SecretStr), holder(SecretStr)):
        assert "'promoted'" in str(*read_back(codec_of(cls), frame))
    plain = codec_of(holder(int))
    assert read_back(codec_of(cls := with_value(int)), plain.frame([plain.declared.cls(1, 2)])) == [cls(id=1, value=2)]


def test_a_private_attribute_that_is_new_takes_its_default_and_an_edit_keeps_the_others():
    class Later(with_value(int)):
        _seen: list[int] = PrivateAttr(default_factory=list)

    old = codec_of(with_value(int))
    assert read_back(codec_of(Later), old.frame([old.declared.cls(id=1, value=2)])) == [Later(id=1, value=2)]
    codec = codec_of(Order, "order_id")
    (row,) = read_back(None, codec.frame([Order(orderId=1, total=1)]), as_objects=False)
    stored = named_row(codec.field_names, row)
    edited = JsonReader(codec).message('{"order_id": 1, "total": 3}', is_new=False, stored=stored)
    assert (edited.total, edited._trail) == (3, ("made",))


def test_fields_that_an_operator_gives_for_an_undecodable_message_are_validated():
    assert JsonReader(codec_of(Order, "order_id")).assembled({"order_id": b"1", "total": b"2"}).total == 4


@pytest.mark.parametrize(
    ("annotation", "cell", "value"),
    [
        (Annotated[list[int], pydantic.BeforeValidator(lambda given: given or [])], "[1]", [1]),
        (Annotated[list[int], pydantic.BeforeValidator(str.split)], "1", [1]),
        (Annotated[dt.date, pydantic.BeforeValidator(lambda text: text[:10])], "2027-01-31!", dt.date(2027, 1, 31)),
        (pydantic.Json[list[int]], "[1]", [1]),
        (pydantic.JsonValue, '"1"', "1"),
        (pydantic.JsonValue | None, '{"a": [1.5]}', {"a": [1.5]}),
        (pydantic.Json[Any], '"1"', "1"),
        (pydantic.StrictBool, 1, True),
        (Colour | None, "red", Colour.RED),
        (pydantic.HttpUrl, "https://example.com/", pydantic.HttpUrl("https://example.com/")),
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "cat", "lives": 2}', Cat(Lives=2)),
    ],
)
def test_a_column_becomes_a_models_field(annotation, cell, value):
    codec = codec_of(with_value(annotation))
    assert codec.build([(1, *codec.fields["value"].from_key([cell]))])[0].value == value


ORDERS = "CREATE TABLE orders (order_id bigint PRIMARY KEY, total numeric, items json, token text)"


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_tables_have_the_fields_names_and_a_source_row_is_validated_once(harness, new_db, kind):
    source, target = new_db(kind), new_db(kind)
    for db in (source, target):
        db(ORDERS)
    source("""INSERT INTO orders VALUES (1, 2.5, '[{"unit_cents": 3}, {"unitCents": 4}]', 'hunter2')""")
    source("""INSERT INTO orders VALUES (2, 1, '[{"unit_cents": 0}]', NULL)""")
    app = exchange_of(Order, key="order_id", database=source.url)
    app.sources["erp"].table(Order, "orders")
    app.receiver("copy", database=target.url).table(Order, "orders")
    app.route(app.sources["erp"], app.receivers["copy"])
    (exchange := harness(app, raises=False)).drain()
    ((key, total, items, token),) = target("SELECT order_id, total, CAST(items AS text), token FROM orders")
    assert (key, total, token) == (1, 5, "hunter2")
    assert json.loads(items) == [{"unit_cents": 3, "note": ""}, {"unit_cents": 4, "note": ""}]
    assert "Order.items[0].unitCents is refused" in exchange.failures()[0].error
    CALLS.clear()
    source("""UPDATE orders SET items = '[{"unit_cents": 1}]' WHERE order_id = 2""")
    exchange.drain()
    assert CALLS == ["total", "item"] and not exchange.failures()


def test_a_table_fails_a_message_whose_extra_field_it_would_drop(harness, new_db):
    (target := new_db("sqlite"))("CREATE TABLE things (id bigint PRIMARY KEY)")
    app = exchange_of(Open)
    app.receiver("copy", database=target.url).table(Open, "things")
    app.route(app.sources["erp"], app.receivers["copy"])
    (exchange := harness(app, raises=False)).publish(Open(), Open(id=1, more=Fish(fins=1)))
    exchange.drain()
    assert target("SELECT * FROM things") == [(0,)] and "extra field 'more'" in exchange.failures()[0].error


def rejecting():
    from restante import Reject

    app = exchange_of(Order, key="order_id")
    receiver = app.receiver("crm", delivery=Delivery.AT_LEAST_ONCE, workers=1)
    app.route(app.sources["erp"], receiver)

    @receiver.handler(Order)
    def save(order, ctx):
        if order.total > 7:
            raise Reject("too much")
        print(order.total, order.token.get_secret_value(), order._trail, sorted(order.model_fields_set))

    return app


@pytest.mark.slow
def test_an_operator_edits_a_model_and_never_sees_its_secret():
    file, _ = app_file(rejecting)
    Path("in.json").write_text('{"orderId": 1, "total": 5, "token": "hunter2"}')
    restante("publish", file, "erp", "Order", "in.json")
    restante("run", file, "--drain", code=3)
    (shown,) = restante("errors", file, "show", "--json")["errors"]
    assert shown["payload"] == {"order_id": 1, "total": "10", "items": [], "token": "**********"}
    Path("edit.json").write_text(json.dumps(shown["payload"]))
    assert "how a secret is shown" in restante("errors", file, "edit", "Order", 1, "--file", "edit.json", code=2)
    restante("errors", file, "edit", "Order", 1, "--set", "total=7")
    assert "hunter2" not in str(restante("errors", file, "log", "--json"))
    assert "7 hunter2 ('made',) ['order_id', 'token', 'total']" in restante("run", file, "--drain")
