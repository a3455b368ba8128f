"""mypy and `restante check` both refuse a handler whose annotation does not fit what it is given."""

import functools
import re
import sqlite3
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol, TypedDict, TypeVar

import pytest

from restante import Context, Delivery, Topology, TopologyError
from restante.topology.validation import validate
from tests.support import Customer, Invoice, restante

SAMPLE = """
import sqlite3
from dataclasses import dataclass
from typing import Any, assert_type

from restante import Context, Delivery, Topology

app = Topology("shop")

@app.message(key="id")
@dataclass
class Customer:
    id: int

@app.message(key="id")
@dataclass
class Order:
    id: int

crm, mail, erp = (app.receiver(name, delivery=Delivery.AT_LEAST_ONCE) for name in ("crm", "mail", "erp"))
shop = app.source("shop")
for receiver in (crm, mail, erp):
    app.route(shop, receiver)

@crm.handler(Customer, timeout=5)
def typed(customer: Customer, ctx: Context[sqlite3.Connection, list[str]]) -> None:
    assert_type(ctx.db, sqlite3.Connection)
    assert_type(ctx.resource, list[str])
    ctx.db.exekute("")  # wrong

@crm.handler(Order, batch=True)
def half_typed(orders: list[Order], ctx: Context[sqlite3.Connection]) -> None:
    assert_type(ctx.resource, Any)

@mail.handler(Customer)
@mail.handler(Order)
async def both(message: Customer | Order, ctx: Context) -> None:
    assert_type(ctx.db, Any)

class AsyncConnection:
    async def execute(self, sql: str) -> None: ...

@mail.handler(Customer, on="delete")
async def awaited(key: int, ctx: Context[AsyncConnection]) -> None:
    await ctx.session.flush()
    await ctx.db.execute("")

@crm.handler(Order, on="delete")
def delete(key: int, ctx: Context) -> None: ...

@erp.handler(Order)  # wrong
def other_class(customer: Customer, ctx: Context) -> None: ...

@erp.handler(Customer, batch=True)  # wrong
def other_items(orders: list[Order], ctx: Context) -> None: ...

@erp.handler(Order, on="delete", batch=True)  # wrong
def no_list(key: int, ctx: Context) -> None: ...

@mail.handler(Order, on="delete")  # wrong
def no_context(key: int, ctx: str) -> None: ...
"""


@pytest.mark.slow
def test_mypy_and_check_refuse_the_wrong_handlers_and_no_others():
    Path("app.py").write_text(SAMPLE)
    done = subprocess.run([sys.executable, "-m", "mypy", "--strict", "app.py"], capture_output=True, text=True)
    wrong = [number for number, line in enumerate(SAMPLE.splitlines(), 1) if line.endswith("# wrong")]
    assert sorted({*map(int, re.findall(r"^app.py:(\d+): error", done.stdout, re.MULTILINE))}) == wrong, done.stdout
    said = " ".join(restante("check", "app.py", code=2).split())
    assert re.findall(r"has `(.*?)`", said) == ["customer: Customer", "orders: list[app.Order]", "key: int"]
    assert "The handler of Order at receiver 'erp' has `customer: Customer`, but it is given each Order" in said


class Identified(Protocol):
    id: int


class Fields(TypedDict):
    id: int


def check(annotation, key="id", wrap=lambda function: function, **options):
    def handle(given, ctx): ...

    handle.__annotations__["given"] = annotation
    app = Topology("shop")
    app.message(key=key)(Invoice)
    receiver = app.receiver("crm", delivery=Delivery.AT_LEAST_ONCE)
    (receiver.exists if options.pop("exists", False) else functools.partial(receiver.handler, **options))(Invoice)(
        wrap(handle)
    )
    if not receiver.handlers:
        receiver.handler(Invoice)(lambda message, ctx: None)
    app.route(app.source("erp"), receiver)
    validate(app)


BATCH, DELETE, PAIR = {"batch": True}, {"on": "delete"}, {"on": "delete", "key": ("id", "total")}


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        (
            {},
            [Invoice, "Invoice | Customer", "Unimported", Any, object, Identified, TypeVar("T"), Annotated[Invoice, 1]],
            [Customer, "Customer", Customer | None, list[Invoice], dict, Fields, int],
        ),
        (BATCH, [list, list[Invoice], Sequence["Invoice"], Iterable[Any], Any], [Invoice, list[Customer], tuple]),
        (DELETE, [int, int | str, float, Any], [Invoice, str, list[int]]),
        (DELETE | BATCH, [list[int]], [int, list[Invoice]]),
        (PAIR, [tuple, tuple[int, int], Sequence[int]], [int, Invoice]),
        ({"exists": True}, [int], [Invoice]),
        ({"wrap": functools.partial}, [Invoice], [Customer]),
    ],
)
def test_check_takes_every_annotation_that_may_fit(options, right, wrong):
    for annotation in right:
        check(annotation, **options)
    for annotation in wrong:
        with pytest.raises(TopologyError, match="but it is given"):
            check(annotation, **options)


def test_a_decorator_may_convert_the_message():
    check(Customer, wrap=lambda handle: functools.wraps(handle)(lambda given, ctx: handle(Customer(given.id), ctx)))


def test_a_context_takes_one_type_or_two():
    assert Context[sqlite3.Connection] == Context[sqlite3.Connection, Any]
