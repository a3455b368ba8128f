"""A shop that uses SQLAlchemy feeds a warehouse that has another schema, and gives out its own ids."""

from dataclasses import dataclass
from pathlib import Path

from restante import Context, Topology

HERE = Path(__file__).parent
app = Topology("orm")


@app.message(key="sku")
@dataclass
class Product:
    sku: str
    title: str


@app.message(key="id")
@dataclass
class Customer:
    id: int
    name: str


@app.message(key="id", parents={"customer_id": Customer, "sku": Product})
@dataclass
class Order:
    id: int
    customer_id: int
    sku: str
    quantity: int


shop = app.source("shop", database=f"sqlite:///{HERE}/shop.db")
warehouse = app.receiver("warehouse", database=f"sqlite:///{HERE}/warehouse.db")
app.route(shop, warehouse)
warehouse.table(Product, "items", columns={"sku": "code", "title": "label"})


@warehouse.handler(Customer)
def save_party(customer: Customer, ctx: Context) -> None:
    upsert = "INSERT INTO parties VALUES (?, ?) ON CONFLICT DO UPDATE SET name = excluded.name RETURNING party_no"
    ctx.remember(ctx.db.execute(upsert, (ctx.lookup(Customer, customer.id), customer.name)).fetchone()[0])


@warehouse.handler(Order)
def ship(order: Order, ctx: Context) -> None:
    row = (ctx.lookup(Customer, order.customer_id), order.sku, order.quantity)
    ctx.remember(ctx.db.execute("INSERT INTO shipments (party_no, item, units) VALUES (?, ?, ?)", row).lastrowid)


@warehouse.handler(Order, on="delete")
def cancel(key: int, ctx: Context) -> None:
    ctx.db.execute("DELETE FROM shipments WHERE shipment_no = ?", (ctx.lookup(Order, key),))
