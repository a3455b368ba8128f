"""Plays the supplier, who sends children first. Set WAREHOUSE_URL to an empty PostgreSQL database."""

import json
import os
import subprocess
import sys
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import psycopg

HERE = Path(__file__).parent
URL = os.environ.get("WAREHOUSE_URL", "postgresql:///warehouse")
SHIPMENTS, PRODUCTS = 50, 20  # a day


def set_up() -> None:
    (HERE / "drop").mkdir(exist_ok=True)
    with psycopg.connect(URL) as db:
        db.execute("""
            CREATE TABLE IF NOT EXISTS products (sku text PRIMARY KEY, name text NOT NULL);
            CREATE TABLE IF NOT EXISTS shipments (id int PRIMARY KEY, shipped_on date NOT NULL);
            CREATE TABLE IF NOT EXISTS lines (
                shipment_id int REFERENCES shipments, sku text REFERENCES products, quantity int, price numeric,
                PRIMARY KEY (shipment_id, sku)
            );
        """)


def lines_of(day: int) -> list[tuple[int, str, int, Decimal]]:
    shipments, products = range(day * SHIPMENTS, (day + 1) * SHIPMENTS), range(day * PRODUCTS, (day + 1) * PRODUCTS)
    return [(id, f"{n:05}", id % 7 + 1, Decimal(id * 31 + n) / 100) for id in shipments for n in products]


def send(day: int) -> None:
    upload, lines = HERE / "drop" / "upload.part", lines_of(day)
    rows = "".join(";".join(map(str, line)).replace(".", ",") + "\r\n" for line in lines)
    upload.write_text(f"Lieferschein {day}\r\n\r\nShipment ID;SKU;Quantity;Price\r\n{rows}", encoding="utf-8-sig")
    upload.rename(upload.with_name(f"lines_{day}.csv"))

    book = openpyxl.Workbook()
    book.active.append(["Shipment no.", "Shipped on"])
    for id in sorted({line[0] for line in lines}):
        book.active.append([id, date(2026, 1, 1) + timedelta(day)])
    book.save(upload)
    upload.rename(upload.with_name(f"shipments_{day}.xlsx"))

    skus = sorted({line[1] for line in lines})
    upload.write_text("".join(json.dumps({"sku": sku, "name": f"Part {sku}"}) + "\n" for sku in skus))
    upload.rename(upload.with_name(f"products_{day}.jsonl"))


def check(days: int) -> str:
    with psycopg.connect(URL) as db:
        found = db.execute("SELECT * FROM lines ORDER BY shipment_id, sku").fetchall()
    if found != [line for day in range(days) for line in lines_of(day)]:
        raise SystemExit("The warehouse differs from the supplier's files.")
    return f"The warehouse has all {len(found):,} lines of {3 * days} files, each with its shipment and product."


if __name__ == "__main__":
    set_up()
    sent = len(list(HERE.glob("drop/lines_*.csv")))
    for day in range(sent, sent + 3):
        send(day)
    subprocess.run([Path(sys.executable).with_name("restante"), "run", HERE / "app.py", "--drain"], check=True)
    print(check(sent + 3))
