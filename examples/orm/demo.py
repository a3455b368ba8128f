"""The shop's own program. Each message commits, or rolls back, with the rows that it is about."""

import random
import sqlite3
from contextlib import closing

from app import HERE, Customer, Order, Product, app
from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from restante import Cluster, Publisher


class Base(DeclarativeBase):
    pass


class Buyer(Base):
    __tablename__ = "buyers"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Purchase(Base):
    __tablename__ = "purchases"
    __table_args__ = ({"sqlite_autoincrement": True},)
    id: Mapped[int] = mapped_column(primary_key=True)
    buyer_id: Mapped[int] = mapped_column(ForeignKey(Buyer.id))
    sku: Mapped[str]
    quantity: Mapped[int]


engine = create_engine(f"sqlite:///{HERE}/shop.db")


def set_up() -> None:
    Base.metadata.create_all(engine)
    with closing(sqlite3.connect(HERE / "warehouse.db")) as db:
        db.executescript("""
            CREATE TABLE IF NOT EXISTS items (code TEXT PRIMARY KEY, label TEXT);
            CREATE TABLE IF NOT EXISTS parties (party_no INTEGER PRIMARY KEY, name TEXT);
            CREATE TABLE IF NOT EXISTS shipments (shipment_no INTEGER PRIMARY KEY AUTOINCREMENT,
                party_no INTEGER NOT NULL REFERENCES parties, item TEXT NOT NULL REFERENCES items, units INTEGER);
        """)


def trade(visits: int) -> None:
    with Publisher(app, "shop") as out, Session(engine) as session:
        for _ in range(visits):
            session.add(buyer := Buyer(name="Guest"))
            session.flush()
            sku = f"SKU-{random.randrange(20)}"
            session.add(purchase := Purchase(buyer_id=buyer.id, sku=sku, quantity=random.randint(1, 5)))
            session.flush()
            out.publish(Order(purchase.id, buyer.id, sku, purchase.quantity), db=session)
            out.publish_many([Customer(buyer.id, buyer.name), Product(sku, f"Article {sku}")], db=session)
            if random.random() < 0.1:
                session.rollback()  # the card was declined, so the warehouse hears nothing
                continue
            session.commit()
            buyer.name = f"Buyer {buyer.id}"
            out.publish(Customer(buyer.id, buyer.name), db=session)
            if random.random() < 0.2:
                out.delete(Order, purchase.id, db=session)
                session.delete(purchase)
            session.commit()


def check() -> str:
    with closing(sqlite3.connect(HERE / "shop.db")) as shop, closing(sqlite3.connect(HERE / "warehouse.db")) as depot:
        sold = sorted(shop.execute("SELECT name, sku, quantity FROM purchases JOIN buyers ON buyers.id = buyer_id"))
        shipped = sorted(depot.execute("SELECT name, item, units FROM shipments JOIN parties USING (party_no)"))
    if sold != shipped:
        raise SystemExit(f"{len(sold)} purchases, but {len(shipped)} shipments.")
    return f"Each of {len(sold)} purchases has its one shipment."


if __name__ == "__main__":
    set_up()
    with Cluster(app) as cluster:
        trade(300)
        cluster.drain()
    print(check())
