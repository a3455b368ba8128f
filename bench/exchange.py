"""The orders workload through Restante, by each way in and each way out."""

from contextlib import closing
from pathlib import Path
from typing import Any

from bench import orders
from bench.measure import Go, Result, measure
from bench.orders import Customer, Line, Order, Workload
from restante import Cluster, Publisher, Topology
from restante.runtime.loading import from_factory


def build(folder: str, url: str, handling: str) -> Topology:
    app = Topology("bench", data_dir=Path(folder, "data"))
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Order)
    app.message(key="id", parents={"order_id": Order})(Line)
    shop, warehouse = app.source("shop"), app.receiver("warehouse", database=url)
    app.route(shop, warehouse)
    for cls, table in orders.TABLES.items():
        statement, row_of = orders.upsert(table, "?" if url.startswith("sqlite") else "%s"), orders.ROW_OF[cls]

        def one(message: Any, ctx: Any, statement: str = statement, row_of: Any = row_of) -> None:
            ctx.db.execute(statement, row_of(message))

        def many(messages: Any, ctx: Any, statement: str = statement, row_of: Any = row_of) -> None:
            ctx.db.cursor().executemany(statement, list(map(row_of, messages)))

        if handling == "table":
            warehouse.table(cls, table)
        else:
            warehouse.handler(cls, batch=handling == "batch")(many if handling == "batch" else one)
    return app


def _publish(go: Go, arguments: Any, workload: Workload) -> None:
    objects = list(workload.objects())
    with Publisher(build(*arguments), "shop") as out:
        go()
        out.publish_many(objects)


def run(workload: Workload, url: str, folder: Path, handling: str = "table") -> Result:
    arguments = (str(folder), url, handling)
    with Cluster(from_factory(build, *arguments)), closing(orders.connect(url)) as db:
        return measure(workload.size, lambda: orders.landed(db), _publish, arguments, workload)
