"""Sends contacts, deals and payments in random order, each payment twice, and checks the CRM against the books."""

import os
import random
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

from app import Contact, Deal, Payment, app
from server import Crm

from restante import Cluster, Publisher

BOOKS = Path(__file__).with_name("books.db")


def set_up() -> Crm:
    with closing(sqlite3.connect(BOOKS)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS receipts (charge_id TEXT PRIMARY KEY, cents INTEGER)")
    crm = Crm()
    os.environ["CRM_URL"] = f"http://127.0.0.1:{crm.port}"
    return crm


def sell(deals: int) -> None:
    messages: list[object] = []
    for id_ in random.sample(range(10**12), deals):
        email, payment = f"buyer{id_}@example.com", Payment(id_, random.randrange(100, 9999))
        messages += [Contact(email), Deal(id_, email), payment, payment]
    random.shuffle(messages)
    with Publisher(app, "sales") as out:
        out.publish_many(messages)


def check(crm: Crm, deals: int) -> str:
    kinds = Counter(record["kind"] for record in crm.records.values())
    charged = {id_: record["cents"] for id_, record in crm.records.items() if record["kind"] == "charges"}
    with closing(sqlite3.connect(BOOKS)) as db:
        booked = dict(db.execute("SELECT * FROM receipts"))
    if kinds != dict.fromkeys(("contacts", "deals", "charges"), deals) or not charged.items() <= booked.items():
        raise SystemExit(f"The CRM has {dict(kinds)}, and the books {len(booked)} receipts.")
    return f"{deals} payments were charged once and booked, through {crm.throttled} 429s and {crm.outages} outage."


if __name__ == "__main__":
    crm = set_up()
    with Cluster(app) as cluster:
        sell(200)
        cluster.drain()
    print(check(crm, 200))
