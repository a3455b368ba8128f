"""A supplier drops its products, shipments and their lines into a folder, in any order. They land in PostgreSQL."""

import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from restante import Topology

app = Topology("suppliers")


@app.message(key="sku")
@dataclass
class Product:
    sku: str
    name: str


@app.message(key="id")
@dataclass
class Shipment:
    id: int
    shipped_on: date


@app.message(key=("shipment_id", "sku"), parents={"shipment_id": Shipment, "sku": Product})
@dataclass
class Line:
    shipment_id: int
    sku: str
    quantity: int
    price: Decimal


supplier = app.source("supplier")
# The supplier renames each upload when it is complete, so there is no need to wait for a file to settle.
supplier.files("drop/products_*.jsonl", Product, settle=0)
supplier.files("drop/shipments_*.xlsx", Shipment, settle=0, columns={"id": "Shipment no."})
supplier.files("drop/lines_*.csv", Line, settle=0)

warehouse = app.receiver("warehouse", database=os.environ.get("WAREHOUSE_URL", "postgresql:///warehouse"))
warehouse.table(Product, "products")
warehouse.table(Shipment, "shipments")
warehouse.table(Line, "lines")
app.route(supplier, warehouse)
