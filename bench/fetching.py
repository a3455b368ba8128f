"""Lines go to an empty receiver, which fetches their orders and those orders' customers."""

from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from bench import orders
from bench.measure import Go, Result, measure
from bench.orders import Customer, Line, Order, Workload
from restante import Cluster, Publisher, Topology
from restante.runtime.processes.loading import from_factory

_PARENTS = (Customer, Order)


def build(folder: str, url: str, bus: str | None) -> Topology:
    app = Topology("bench", data_dir=Path(folder, "data"), bus=bus)
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Order)
    app.message(key="id", parents={"order_id": Order})(Line)
    shop, warehouse = app.source("shop", node="hq"), app.receiver("warehouse", database=url, node="depot")
    app.route(shop, warehouse)
    for cls, table in orders.TABLES.items():
        warehouse.table(cls, table)
    calls = Path(folder, "calls").open("ab", buffering=0)  # noqa: SIM115 - for as long as the worker lives

    def form(cls: type, key: str) -> Any:
        calls.write(f"{key}\n".encode())
        return Workload().make(cls, int(key[2:]))

    for cls in _PARENTS:
        shop.former(cls)(lambda key, cls=cls: form(cls, key))
    return app


def _publish(go: Go, arguments: Any, count: int) -> None:
    lines = [Workload().make(Line, number) for number in range(count)]
    with Publisher(build(*arguments), "shop") as out:
        go()
        out.publish_many(lines)


def run(count: int, folder: Path, bus: str | None = None) -> Result:
    """The result counts the parents too. It raises unless each was formed once, and landed as it was formed."""
    orders.create(url := f"sqlite:///{folder}/target.db")
    arguments, counts = (str(folder), url, bus), {Line: count, Order: -(-count // 2), Customer: -(-count // 6)}
    with ExitStack() as stack:
        for node in ("depot", "hq") if bus else (None,):
            cluster = stack.enter_context(Cluster(from_factory(build, *arguments), node=node))
            if bus:
                cluster.drain()  # so that it is connected
        db = stack.enter_context(closing(orders.connect(url)))
        result = measure(sum(counts.values()), lambda: orders.landed(db), _publish, arguments, count)
    calls = Counter((folder / "calls").read_text().split())
    if len(calls) != calls.total() or len(calls) != counts[Order] + counts[Customer]:
        raise AssertionError(f"The formers were called {calls.total():,} times, for {len(calls):,} keys.")
    orders.verify(url, Workload(), counts)
    return result
