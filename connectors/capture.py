"""Capture triggers. They log only the keys of changed rows; the feed reads the rows as they are by then."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from restante.connectors.schema import OWN_PREFIX, BoundTable, Table
from restante.connectors.sql_reader import SqlReader, TableReader
from restante.runtime.sql_outbox import OUTBOX, POSITIONS, positions_ddl


def _tag(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=5).hexdigest()


class Capture:
    """One reader's triggers and log in a database. Other readers have their own."""

    def __init__(self, reader: SqlReader, owner: str) -> None:
        self.reader = reader
        self.log = f"{OWN_PREFIX}changes_{_tag(owner)}"

    def prefix(self, bound: BoundTable) -> str:
        """Names a table's triggers and its rows in the log. It changes with what the triggers must do."""
        uniques = sorted(index.columns for index in bound.table.indexes if index.unique)
        return f"{self._stem(bound)}{_tag(uniques, bound.table.partitions)[:6]}"

    def label(self, bound: BoundTable) -> str:
        return _tag(bound.table.name, bound.key)

    def create_log(self, bounds: Sequence[BoundTable]) -> None:
        raise NotImplementedError

    def triggers(self, bound: BoundTable) -> dict[str, list[str]]:
        """The statements that make each trigger, by its name."""
        raise NotImplementedError

    def installed(self) -> set[str]:
        """The names of this reader's triggers that exist and fire."""
        raise NotImplementedError

    def owned(self) -> set[str]:
        """The names of all that `drop` removes."""
        raise NotImplementedError

    def drop(self, name: str) -> None:
        raise NotImplementedError

    def change(self, what: str, step: Callable[[], None]) -> None:
        """Changes one table's triggers, in a transaction of its own. One that locked several tables would hold up
        their writers while it waited for the last, and could deadlock with them."""
        with self.reader.writing():
            step()

    def logged(self, bound: BoundTable) -> list[str]:
        """SQL for each part of a key in the log."""
        raise NotImplementedError

    def install(self, bounds: Sequence[BoundTable]) -> None:
        """A table whose triggers were missing gets a new token, which makes the feed copy it again."""
        reader, installed = self.reader, self.installed()
        wanted = [(bound, self.triggers(bound)) for bound in bounds]
        if reader.has_table(self.log) and installed == {name for _, triggers in wanted for name in triggers}:
            return
        # A log that was dropped took changes with it, so every table needs a new token.
        self._drop_all_but(list(map(self._stem, bounds)) if reader.has_table(self.log) else [])
        with reader.writing():
            reader.run(positions_ddl())
            self.create_log(bounds)
        installed = self.installed()
        for bound, triggers in wanted:
            if not triggers.keys() <= installed:
                self.change(f"the table {bound.table.name!r}", partial(self._replace, bound))

    def _stem(self, bound: BoundTable) -> str:
        return f"{self.log}_{self.label(bound)}_"

    def _replace(self, bound: BoundTable) -> None:
        for name in self.owned():
            if name.startswith(self._stem(bound)):
                self.drop(name)
        for statement in chain.from_iterable(self.triggers(bound).values()):
            self.reader.run(statement)
        self.reader.set_position(f"{self.log}/{self.label(bound)}", secrets.randbits(62))

    def _drop_all_but(self, stems: Sequence[str]) -> None:
        for name in self.owned():
            if not name.startswith(tuple(stems)):
                self.change("a table that is no longer followed", partial(self.drop, name))

    def tokens(self) -> dict[str, int]:
        rows = self.reader.run(
            f"SELECT name, value FROM {POSITIONS} WHERE substr(name, 1, $1) = $2", [len(self.log) + 1, f"{self.log}/"]
        )
        return {name.partition("/")[2]: value for name, value in rows}

    def changed_keys(self, table: TableReader, tables: dict[str, Table], last: int) -> list[Any]:
        terms = ", ".join(table.key_terms(tables, self.logged(table.bound)))
        query = f"SELECT {terms} FROM {self.log} WHERE id <= $1 AND label = $2 ORDER BY id"
        return self.reader.run(query, [last, self.label(table.bound)])

    def uninstall(self) -> bool:
        """Returns whether there was anything to remove."""
        reader = self.reader
        if not (self.installed() or reader.has_table(self.log)):
            return False
        self._drop_all_but([])
        with reader.writing():
            reader.run(f"DROP TABLE IF EXISTS {self.log}")
            if reader.has_table(POSITIONS):
                reader.run(f"DELETE FROM {POSITIONS} WHERE substr(name, 1, $1) = $2", [len(self.log), self.log])
                if reader.is_empty(POSITIONS) and not reader.has_table(OUTBOX):
                    reader.run(f"DROP TABLE {POSITIONS}")
        return True
