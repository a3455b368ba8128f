"""What users write by hand today: a row whose parent is missing goes to a table, and comes back with the parent."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from bench import orders

UPSERTS = {table: orders.upsert(table) for table in orders.TABLES.values()}


class Parking:
    def __init__(self, url: str) -> None:
        self.db = orders.connect(url)
        self.db.execute("CREATE TABLE IF NOT EXISTS parked (parent TEXT, kind TEXT, row BLOB)")
        self.db.execute("CREATE INDEX IF NOT EXISTS parked_parent ON parked (parent)")
        self.parked = 0

    def apply(self, table: str, row: Sequence[Any]) -> None:
        try:
            self.db.execute(UPSERTS[table], row)
        except sqlite3.IntegrityError:
            self.db.execute("INSERT INTO parked VALUES (?, ?, ?)", (row[1], table, msgpack.packb(row)))
            self.parked += 1
            return
        if self.parked and table != "lines":
            woken = self.db.execute("DELETE FROM parked WHERE parent = ? RETURNING kind, row", (row[0],)).fetchall()
            self.parked -= len(woken)
            for kind, child in woken:
                self.apply(kind, msgpack.unpackb(child))

    def apply_each(self, objects: Iterable[tuple[str, Sequence[Any]]]) -> None:
        self.db.execute("BEGIN")
        for table, row in objects:
            self.apply(table, row)
        self.db.execute("COMMIT")

    def apply_in_bulk(self, objects: list[tuple[str, Sequence[Any]]]) -> None:
        """`executemany` for as long as nothing is parked."""
        if not self.parked:
            try:
                self.db.execute("BEGIN")
                for name, statement in UPSERTS.items():
                    self.db.executemany(statement, [row for table, row in objects if table == name])
                self.db.execute("COMMIT")
                return
            except sqlite3.IntegrityError:
                self.db.execute("ROLLBACK")
        self.apply_each(objects)
