"""The orders workload as a topology. Like a user's own file, it imports little."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from bench import orders
from bench.orders import Customer, Line, Order, Workload
from restante import Topology


class Way(msgspec.Struct, frozen=True):
    enters: str = "publish_many"  # or publish, register, feed, outbox, http, or listen
    handling: str = "table"  # or batch, or single
    bus: str | None = None
    broker: str = ""  # to listen to
    as_models: bool = False  # Pydantic's classes stand in for the dataclasses


def classes_of(way: Way) -> dict[type, type]:
    """The message class for each class of the workload."""
    if not way.as_models:
        return {cls: cls for cls in orders.TABLES}
    from bench.models import MODELS

    return MODELS


def build(folder: str, url: str, given: Any, sizes: Any) -> Topology:
    way, workload = Way(*given), Workload(*sizes)
    app = Topology("bench", data_dir=Path(folder, "data"), bus=way.bus)
    classes = classes_of(way)
    app.message(key="id")(classes[Customer])
    app.message(key="id", parents={"customer_id": "Customer"})(classes[Order])
    app.message(key="id", parents={"order_id": "Order"})(classes[Line])
    shop = app.source("shop", database=f"sqlite:///{folder}/shop.db" if way.enters == "outbox" else None, node="hq")
    warehouse = app.receiver("warehouse", database=url, node="depot")
    app.route(shop, warehouse)
    for cls, table in orders.TABLES.items():
        _attach(
            warehouse, cls, classes[cls], way.handling, orders.upsert(table, "?" if url.startswith("sqlite") else "%s")
        )
        if way.enters == "register":
            shop.former(cls)(lambda key, cls=cls: workload.make(cls, int(key[2:])))
        if way.enters == "listen":
            shop.listen(way.broker, table, cls)
    if way.enters == "feed":

        @shop.feed(every=0.01)
        def pages(cursor: Any) -> Iterator[Any]:
            if cursor is None and Path(folder, "go").exists():
                yield from ((page, 1) for page in in_pages(workload.objects(), 4000))

    return app


def _attach(warehouse: Any, own: type, cls: type, handling: str, statement: str) -> None:
    row_of = orders.ROW_OF[own]
    if handling == "table":
        warehouse.table(cls, orders.TABLES[own])
    elif handling == "batch":
        warehouse.handler(cls, batch=True)(lambda many, ctx: ctx.db.cursor().executemany(statement, map(row_of, many)))
    else:
        warehouse.handler(cls)(lambda one, ctx: ctx.db.execute(statement, row_of(one)))


def in_pages(objects: Any, size: int) -> Iterator[list[Any]]:
    stream = iter(objects)
    return iter(lambda: list(islice(stream, size)), [])
