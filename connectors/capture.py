"""Capture triggers. They log only the keys of changed rows; the feed reads the rows as they are by then."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from restante.connectors.schema import OWN_PREFIX, BoundTable, Table
from restante.connectors.sql_reader import SqlReader, TableReader
from restante.runtime.sql_outbox import OUTBOX, POSITIONS, positions_ddl


def _tag(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=5).hexdigest()


class Step(NamedTuple):
    """Makes or drops one trigger, and so locks at most one table or partition."""

    table: str
    statements: list[str]
    token: str = ""  # the position that gets a new value, since changes may have gone unseen


class Capture:
    """One reader's triggers and log in a database. Other readers have their own."""

    def __init__(self, reader: SqlReader, owner: str) -> None:
        self.reader = reader
        self.log = f"{OWN_PREFIX}changes_{_tag(owner)}"

    def prefix(self, bound: BoundTable) -> str:
        """Names a table's triggers and its rows in the log. It changes with what the triggers must do."""
        uniques = sorted(index.columns for index in bound.table.indexes if index.unique)
        return f"{self.log}_{self.label(bound)}_{_tag(uniques, bound.table.partitions)[:6]}"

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

    def removals(self) -> dict[str, Step]:
        """For each of this reader's triggers and functions by name, in an order in which they can go."""
        raise NotImplementedError

    def apply(self, steps: Sequence[Step]) -> None:
        with self.reader.writing():
            for step in steps:
                self._take(step)

    def _take(self, step: Step) -> None:
        for statement in step.statements:
            self.reader.run(statement)
        if step.token:
            self.reader.set_position(step.token, secrets.randbits(62))

    def logged(self, bound: BoundTable) -> list[str]:
        """SQL for each part of a key in the log."""
        raise NotImplementedError

    def install(self, bounds: Sequence[BoundTable]) -> None:
        """A table whose triggers were missing gets a new token, which makes the feed copy it again."""
        reader = self.reader
        if not reader.has_table(self.log):  # one that was dropped took changes with it
            self.apply(list(self.removals().values()))
        installed, wanted = self.installed(), [(bound, self.triggers(bound)) for bound in bounds]
        names = {name for _, triggers in wanted for name in triggers}
        if installed == names:
            return
        with reader.writing():
            reader.run(positions_ddl())
            self.create_log(bounds)
        removals, steps = self.removals(), []
        for bound, triggers in wanted:
            for name, statements in triggers.items():
                if name not in installed:
                    disabled = removals[name].statements if name in removals else []
                    steps.append(Step(bound.table.name, disabled + statements, f"{self.log}/{self.label(bound)}"))
        # Outdated triggers go last, so that no delete falls between them and the new ones.
        kept = names.union(map(self.prefix, bounds))
        self.apply(steps + [step for name, step in removals.items() if name not in kept])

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
        self.apply(list(self.removals().values()))
        with reader.writing():
            reader.run(f"DROP TABLE IF EXISTS {self.log}")
            if reader.has_table(POSITIONS):
                reader.run(f"DELETE FROM {POSITIONS} WHERE substr(name, 1, $1) = $2", [len(self.log), self.log])
                if reader.is_empty(POSITIONS) and not reader.has_table(OUTBOX):
                    reader.run(f"DROP TABLE {POSITIONS}")
        return True
