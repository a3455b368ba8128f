"""Plays the customers, and a payment provider that shuffles its events and sends each of them twice."""

import asyncio
import hmac
import json
import os
import random
import secrets
import sqlite3
from contextlib import closing
from decimal import Decimal

import httpx
from app import HERE, app
from service import CREDIT_LIMIT, Base, api
from sqlalchemy import create_engine

from restante import Cluster

STATES = ("pending", "paid", "refunded")
SECRET = os.environ.setdefault("PROVIDER_SECRET", secrets.token_hex())


def set_up() -> None:
    Base.metadata.create_all(create_engine(f"sqlite:///{HERE}/shop.db"))
    with closing(sqlite3.connect(HERE / "books.db")) as db:
        db.executescript("""
            CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, sku TEXT, total TEXT);
            CREATE TABLE IF NOT EXISTS payments (
                id TEXT PRIMARY KEY, order_id INTEGER REFERENCES orders, sequence INTEGER, state TEXT);
        """)


def total(order: int) -> Decimal:
    return Decimal(order * 3701 % 10_000 + 1) / 100


def history(order: int) -> tuple[str, ...]:
    return STATES[: order % 3 + 1] if total(order) <= CREDIT_LIMIT else ()


async def trade(orders: int) -> None:
    async def buy(order: int) -> None:
        answer = await client.put("/orders", json={"id": order, "sku": f"SKU-{order % 20}", "total": str(total(order))})
        assert answer.status_code == (200 if history(order) else 402), answer.text

    async def notify(order: int, sequence: int, state: str, secret: str = SECRET) -> None:
        payment = {"id": f"pay_{order}", "orderId": order, "sequence": sequence, "state": state}
        body = json.dumps({"event": f"evt_{order}_{sequence}", "payment": payment}).encode()
        signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
        answer = await client.post("/hooks/payments", content=body, headers={"X-Signature": signature})
        assert answer.status_code == (200 if secret == SECRET else 403), answer.text

    calls = [buy(order) for order in range(orders)]
    calls += [notify(order, *event) for order in range(orders) for event in 2 * [*enumerate(history(order))]]
    calls.append(notify(0, 9, "paid", secret="a guess"))
    random.shuffle(calls)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://shop") as client:
        for start in range(0, len(calls), 10):
            await asyncio.gather(*calls[start : start + 10])


def check(orders: int) -> str:
    sold = [(order, total(order), history(order)[-1]) for order in range(orders) if history(order)]
    with closing(sqlite3.connect(HERE / "shop.db")) as shop, closing(sqlite3.connect(HERE / "books.db")) as books:
        (purchases,) = shop.execute("SELECT count(*) FROM purchases").fetchone()
        rows = books.execute("SELECT o.id, total, state FROM orders o LEFT JOIN payments ON order_id = o.id ORDER BY 1")
        booked = [(order, Decimal(amount), state) for order, amount, state in rows]
    if booked != sold or purchases != len(sold):
        raise SystemExit(f"{len(sold)} orders were sold, and {len(set(sold) ^ set(booked))} rows differ in the books.")
    return f"Each of {len(sold)} orders is booked with its payment's last state."


if __name__ == "__main__":
    set_up()
    with Cluster(app) as cluster:
        asyncio.run(trade(100))
        cluster.drain()
    print(check(100))
