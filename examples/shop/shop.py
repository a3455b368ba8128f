"""A shop sends customers, orders and lines in random order. The warehouse keeps its foreign keys on."""

import random
import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from restante import Cluster, Context, Publisher, Topology

DATABASE = Path(__file__).with_name("warehouse.db")
app = Topology("shop")


@app.message(key="id", priority=8)
@dataclass
class Customer:
    id: int
    name: str


@app.message(key="id", parents={"customer_id": Customer})
@dataclass
class Order:
    id: int
    customer_id: int


@app.message(key=("order_id", "position"), parents={"order_id": Order})
@dataclass
class Line:
    order_id: int
    position: int
    price: Decimal


erp = app.source("erp")
warehouse = app.receiver("warehouse", database=f"sqlite:///{DATABASE}")
app.route(erp, warehouse)
warehouse.table(Customer, "customers")
warehouse.table(Order, "orders")


@warehouse.handler(Line)
def pick(line: Line, ctx: Context) -> None:
    ctx.db.execute("INSERT INTO picks VALUES (?, ?, ?)", (line.order_id, line.position, str(line.price)))


if __name__ == "__main__":
    db = sqlite3.connect(DATABASE)
    db.executescript("""
        CREATE TABLE IF NOT EXISTS customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
        CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL REFERENCES customers);
        CREATE TABLE IF NOT EXISTS picks (order_id INTEGER NOT NULL REFERENCES orders, position INTEGER, price TEXT);
    """)
    (known,) = db.execute("SELECT count(*) FROM customers").fetchone()
    customers = [Customer(id, f"Customer {id}") for id in range(known, known + 1000)]
    orders = [Order(3 * customer.id + n, customer.id) for customer in customers for n in range(3)]
    lines = [Line(order.id, n, Decimal(random.randrange(100, 9999)) / 100) for order in orders for n in (1, 2)]
    messages = [*customers, *orders, *lines]
    random.shuffle(messages)

    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish_many(messages)
        cluster.drain()

    print(f"Sent {len(messages):,} messages in random order. {DATABASE.name} now holds:")
    for table in ("customers", "orders", "picks"):
        print(f"{db.execute(f'SELECT count(*) FROM {table}').fetchone()[0]:>8,} {table}")
