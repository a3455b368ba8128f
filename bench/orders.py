"""The orders workload: objects of about 200 bytes with text keys, 1 customer to 3 orders to 6 lines."""

import random
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from itertools import islice
from operator import attrgetter
from typing import Any
from uuid import UUID
from zlib import crc32

import msgspec

SHUFFLED_TOGETHER = 1_000_000  # a larger workload is shuffled a part at a time, to bound the publisher's memory


@dataclass(slots=True)
class Customer:
    id: str
    name: str
    email: str
    note: str


@dataclass(slots=True)
class Order:
    id: str
    customer_id: str
    total: int
    note: str


@dataclass(slots=True)
class Line:
    id: str
    order_id: str
    quantity: int
    note: str


TABLES = {Customer: "customers", Order: "orders", Line: "lines"}
ROW_OF = {cls: attrgetter(*(field.name for field in fields(cls))) for cls in TABLES}
PARENT_TABLE = {"orders": "customers", "lines": "orders"}
SCHEMA = """
CREATE TABLE customers (id TEXT PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL, note TEXT NOT NULL);
CREATE TABLE orders (id TEXT PRIMARY KEY, customer_id TEXT NOT NULL REFERENCES customers, total INT, note TEXT);
CREATE TABLE lines (id TEXT PRIMARY KEY, order_id TEXT NOT NULL REFERENCES orders, quantity INT, note TEXT);
CREATE INDEX orders_customer ON orders (customer_id);
CREATE INDEX lines_order ON lines (order_id);
"""


class Workload(msgspec.Struct, frozen=True):
    size: int = 100_000
    shuffled: bool = False
    uuids: bool = False
    payload: int = 200  # bytes an object

    def key(self, letter: str, number: int) -> str:
        if not self.uuids:
            return f"{letter}-{number:09d}"
        scrambled = (number * 3 + "COL".index(letter) + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835
        return str(UUID(int=scrambled % 2**128))

    def make(self, cls: type, number: int) -> Any:
        note = f"{number:x} ".ljust(self.payload - (90 if self.uuids else 45), "n")
        if cls is Customer:
            return Customer(self.key("C", number), f"Name {number}", f"{number}@example.com", note[15:])
        if cls is Order:
            return Order(self.key("O", number), self.key("C", number // 3), number * 7 % 100_000, note)
        return Line(self.key("L", number), self.key("O", number // 2), number % 9 + 1, note)

    def counts(self) -> dict[type, int]:
        return {Customer: self.size // 10, Order: self.size // 10 * 3, Line: self.size // 10 * 6}

    def prepared(self) -> Iterable[Any]:
        """Made before the clock starts, unless they would not fit into memory."""
        return list(self.objects()) if self.size <= SHUFFLED_TOGETHER else self.objects()

    def objects(self) -> Iterator[Any]:
        ordered = (self.make(cls, number) for cls, count in self.counts().items() for number in range(count))
        while part := list(islice(ordered, SHUFFLED_TOGETHER)):
            if self.shuffled:
                random.Random(len(part)).shuffle(part)
            yield from part


def upsert(table: str, mark: str = "?") -> str:
    cls = next(cls for cls in TABLES if TABLES[cls] == table)
    changes = ", ".join(f"{field.name} = excluded.{field.name}" for field in fields(cls)[1:])
    return f"INSERT INTO {table} VALUES ({', '.join([mark] * 4)}) ON CONFLICT (id) DO UPDATE SET {changes}"


def connect(url: str) -> Any:
    if url.startswith("postgresql"):
        import psycopg

        return psycopg.connect(url, autocommit=True)
    db = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None, timeout=60, check_same_thread=False)
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        db.execute(f"PRAGMA {setting}")
    return db


def create(url: str, schema: str = SCHEMA) -> None:
    with closing(connect(url)) as db:
        for statement in filter(str.strip, schema.split(";")):
            db.execute(statement)


def landed(db: Any, tables: Any = ("customers", "orders", "lines")) -> int:
    """Nothing is deleted, so in SQLite the highest rowid is the count, and asking for it disturbs nobody."""
    how_many = "max(_rowid_)" if isinstance(db, sqlite3.Connection) else "count(*)"
    return sum(db.execute(f"SELECT {how_many} FROM {table}").fetchone()[0] or 0 for table in tables)


def verify(url: str, workload: Workload, counts: dict[type, int] | None = None) -> None:
    def total(rows: Any) -> int:
        return sum(crc32(repr(row).encode()) + 2**32 for row in rows)

    with closing(connect(url)) as db:
        for cls, count in (counts or workload.counts()).items():
            sent = total(ROW_OF[cls](workload.make(cls, number)) for number in range(count))
            if total(db.execute(f"SELECT * FROM {TABLES[cls]}")) != sent:
                raise AssertionError(f"The table {TABLES[cls]} differs from what was sent.")
