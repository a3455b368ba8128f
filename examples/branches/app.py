"""A head office and its branches. The catalogue goes down, each branch getting its region's; sales come up."""

from dataclasses import dataclass
from pathlib import Path

from restante import Context, Topology

DATA = Path(__file__).with_name("databases")
BRANCHES = {path.stem: path for path in sorted(DATA.glob("*-*.db"))}  # named REGION-NUMBER
app = Topology("chain")


@app.message(key="id")
@dataclass
class Category:
    id: int
    name: str


@app.message(key="id", parents={"category_id": Category})
@dataclass
class Product:
    id: int
    category_id: int
    region: str
    cents: int


@app.message(key="number", scope="source", revision=2)  # each branch counts its own sales
@dataclass
class Sale:
    number: int
    product_id: int
    cents: int


@app.upgrade(Sale, 1)
def to_cents(fields: dict) -> dict:
    return {"cents": fields.pop("euros") * 100, **fields}


catalogue = app.source("office", database=f"sqlite:///{DATA}/office.db")
catalogue.table(Category, "categories")
catalogue.table(Product, "products")
office = app.receiver("office", database=f"sqlite:///{DATA}/office.db")


@office.handler(Sale)
def book(sale: Sale, ctx: Context) -> None:
    ctx.db.execute("INSERT INTO sales VALUES (?, ?, ?, ?)", (ctx.source, sale.number, sale.product_id, sale.cents))


for name, path in BRANCHES.items():
    branch, region = app.receiver(name, database=f"sqlite:///{path}"), name.partition("-")[0]
    branch.table(Category, "categories")
    branch.table(Product, "products")
    app.route(catalogue, branch, where=lambda row, region=region: getattr(row, "region", region) == region)
    app.route(app.source(name), office)
