"""Capture triggers for SQLite.

SQLite refuses to drop a column that a trigger names. So these name only what cannot be dropped anyway: the rowid, and
the columns of a PRIMARY KEY or UNIQUE constraint. The reader never deletes from the log, because its commit would fail
every transaction of the application that has read and is about to write. The log keeps its newest rows by itself.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import (
    ADDED,
    ANY_ROW,
    BY_ROWID,
    REMOVED,
    ROWS_A_PAGE,
    ROWS_A_ROUND,
    Capture,
    Entry,
    LogBatch,
    LogPosition,
    TriggerStep,
    label_of,
)
from restante.connectors.sql.change_log import forked
from restante.connectors.sql.reader import Altered, SqlReader
from restante.connectors.sql.schema import LOG, Table, Version, listed
from restante.connectors.sql.sqlite.reader import SqliteReader
from restante.connectors.sql.sqlite.statements import stops_older_triggers
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.ports.target import Row
from restante.topology.databases import quote
from restante.topology.errors import RestanteError

KEPT_ROWS = 250_000
_PATIENCE_SECONDS, _ATTEMPT_SECONDS = 20.0, 0.3
_NEVER_IDLE = (
    "Another program always has a transaction open on the file, which a write from here could make fail. "
    "Pause that program for a moment."
)
_EVENTS = ("AFTER INSERT", "AFTER UPDATE", "AFTER DELETE")


def _has_lasting_key(bound: BoundTable) -> bool:
    lasting = [bound.table.primary_key, *(index.columns for index in bound.table.indexes if index.is_constraint)]
    return set(bound.key) <= {name for columns in lasting for name in columns}


def _key_columns(bound: BoundTable) -> list[str]:
    return [f"k{at}" for at in range(len(bound.key))]


class SqliteCapture(Capture):
    reader: SqliteReader
    # The schema's version. A trigger is not checked until it fires, so one for an older schema would fail a write.
    _planned_for = 0
    _reached: tuple[int, int | None] | None = None  # by `take_all`

    @staticmethod
    def names(reader: SqlReader) -> list[str]:
        found = (re.match(LOG, name) for (name,) in reader.run("SELECT name FROM sqlite_master"))
        return sorted({match[0] for match in found if match})

    def write(self, statements: Sequence[str], version: int | None = None) -> None:
        if not self.reader.write_when_idle(statements, _PATIENCE_SECONDS, version):
            raise RestanteError(f"{self.reader.database} was not changed in {_PATIENCE_SECONDS:.0f} s. {_NEVER_IDLE}")

    def provide_log(self) -> None:
        if self.find_log():
            return
        statements = [
            f"CREATE TABLE IF NOT EXISTS {self.name} (id INTEGER PRIMARY KEY, nonce INTEGER NOT NULL, label TEXT, k0)",
            self._noting(""),  # so that even a file with no change yet can be told from another
            *[self.voiding("%")] * bool(self.tokens()),
        ]
        if self.name in self.names(self.reader):  # its triggers are failing every write, so this cannot wait
            super().write(statements)
        else:
            self.write(statements)

    def _noting(self, label: str) -> str:
        return f"INSERT INTO {self.name} (nonce, label) VALUES (random(), '{label}')"

    def _triggers(self, bound: BoundTable) -> dict[str, str]:
        def log(mark: str, columns: Sequence[str] = (), values: str = "", where: str = "") -> str:
            into = f"INSERT INTO {self.name} ({', '.join(['nonce', 'label', *columns])})"
            return f"{into} SELECT random(), '{label_of(bound)}{mark}'{values and ', '}{values}{where};"

        if _has_lasting_key(bound):
            columns, old, new = _key_columns(bound), listed(bound.key, "OLD."), listed(bound.key, "NEW.")
            moved = " OR ".join(f"OLD.{quote(name)} IS NOT NEW.{quote(name)} COLLATE BINARY" for name in bound.key)
            moved = "1" if bound.mapping.is_keyless else moved
            updated = "".join(
                log(mark, columns, values, f" WHERE {test}")
                for mark, values, test in ((REMOVED, old, moved), (ADDED, new, moved), ("", new, f"NOT ({moved})"))
            )
            bodies = [log(ADDED, columns, new), updated, log(REMOVED, columns, old)]
        else:
            has_rowid = not self.reader.run("SELECT 1 FROM pragma_table_list($1) WHERE wr", [bound.table.name])
            added = log(BY_ROWID, ["k0"], "NEW._rowid_") if has_rowid else log(ADDED + ANY_ROW)
            bodies = [added, log(ANY_ROW), log(REMOVED + ANY_ROW)]
        names = [f"{self.name}_{label_of(bound)}_{event.lower().replace(' ', '_')}" for event in _EVENTS]
        return {
            name: f"CREATE TRIGGER {name} {event} ON {bound.table.sql} BEGIN {body} END"
            for name, event, body in zip(names, _EVENTS, bodies)
        }

    def steps(self, bounds: Sequence[BoundTable]) -> list[TriggerStep]:
        query = "SELECT name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger' AND substr(name, 1, $1) = $2"
        found = self.reader.run(query, [len(self.name), self.name])
        self._planned_for = self.reader.schema_version()
        if any(self.reader.tables().get(bound.table.name) != bound.table for bound in bounds):
            raise Altered(f"{self.reader.database} is being altered.")
        cut_short: set[str] = set()
        installed, tokens = {name: sql for name, _, sql in found}, self.tokens()
        width = len(self.reader.run("SELECT 1 FROM pragma_table_info($1)", [self.name])) - 3
        widest = max((len(bound.key) for bound in bounds if _has_lasting_key(bound)), default=0)
        wanted = [(bound.table.name, self._triggers(bound)) for bound in bounds]
        if bounds:
            name, old = f"{self.name}_trim", f"DELETE FROM {self.name} WHERE id <= NEW.id - {KEPT_ROWS}"
            trim = f"CREATE TRIGGER {name} AFTER INSERT ON {self.name} WHEN NEW.id % 256 = 0 BEGIN {old}; END"
            wanted.append((self.name, {name: trim}))
        steps = [
            TriggerStep(self.name, [f"ALTER TABLE {self.name} ADD COLUMN k{at}"])
            for at in range(width, widest)
            if bounds
        ]
        for bound in bounds:
            own = [sql for name, table, sql in found if label_of(bound) in name and table == bound.table.name]
            if label_of(bound) in tokens and not all(any(event in sql for sql in own) for event in _EVENTS):
                steps.append(TriggerStep(bound.table.name, [self.voiding(label_of(bound))]))
        for name, table, sql in self.reader.run(
            "SELECT name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid DESC"
        ):
            # The newest trigger fires first, so ours are made again if a newer one could keep them from firing.
            if name not in installed and stops_older_triggers(sql):
                cut_short.add(table.casefold())
            elif name in installed and table.casefold() in cut_short:
                installed[name] = ""
        for table, triggers in wanted:
            outdated = [name for name, sql in triggers.items() if installed.pop(name, None) != sql]
            steps += [TriggerStep(table, [f"DROP TRIGGER IF EXISTS {name}", triggers[name]]) for name in outdated]
        return steps + [
            TriggerStep(self.name, [f"DROP TRIGGER IF EXISTS {name}"], is_needed=False) for name in installed
        ]

    def apply(self, steps: Sequence[TriggerStep]) -> None:
        if steps:
            self.write([statement for step in steps for statement in step.statements], self._planned_for)

    def try_to_apply(self, steps: Sequence[TriggerStep]) -> dict[str, str]:
        statements = [statement for step in steps for statement in step.statements]
        if not steps or self.reader.write_when_idle(statements, _ATTEMPT_SECONDS, self._planned_for):
            return {}
        return dict.fromkeys((step.table for step in steps), _NEVER_IDLE)

    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        """SQLite does not say which table a migration has touched."""
        return dict.fromkeys((bound.table.name for bound in bounds), Version(str(self.reader.schema_version())))

    def start(self, position: LogPosition) -> None:
        if position.last is None and position.serial is None:
            position.last = (
                *self.reader.run(f"SELECT id, nonce FROM {self.name} ORDER BY id DESC LIMIT 1"),
                (0, None),
            )[0]
        elif position.last is None:  # release 0.1 deleted what it had read
            self.log.confirm(position.serial or 0, position.taken)
            position.last = (self.reader.run(f"SELECT coalesce(min(id) - 1, 0) FROM {self.name}")[0][0], None)
        position.serial, position.taken = None, []

    def has_news(self, position: LogPosition) -> bool:
        return not self.is_read_up_to(position, self.last_id())

    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        return self._after(position.last, ROWS_A_ROUND)

    def _after(self, place: tuple[int, int | None] | None, most: int) -> LogBatch:
        last, nonce = place or (0, None)
        query = f"SELECT id, nonce, label FROM {self.name} WHERE id >= $1 ORDER BY id LIMIT {most + 1}"
        entries = [Entry(*row) for row in self.reader.run(query, [last])]
        has_more = len(entries) > most
        if entries and entries[0].id > last:
            return LogBatch(entries, nonce is not None or entries[0].id > last + 1, has_more)
        if nonce is not None and (not entries or entries[0].nonce != nonce):
            raise forked(self.reader)
        return LogBatch(entries[1:], has_more=has_more)

    def take_all(self, position: LogPosition) -> Iterator[LogBatch]:
        self._reached, has_more = position.last, True
        while has_more and (batch := self._after(self._reached, ROWS_A_PAGE)).entries:
            self._reached, has_more = (batch.entries[-1].id, batch.entries[-1].nonce), batch.has_more
            yield batch

    def pass_all(self, position: LogPosition) -> Iterator[None]:
        position.last = self._reached
        yield

    def changed_keys(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> list[Row]:
        bound, label = table.bound, label_of(table.bound)
        found = {entry.label.removeprefix(label) for entry in entries}.intersection(marks)
        own, keys = f"FROM {self.name} WHERE id BETWEEN {entries[0].id} AND {entries[-1].id} AND label IN", []
        if labels := ", ".join(f"'{label}{mark}'" for mark in found - {BY_ROWID}):
            keys += self.reader.run(f"SELECT {table.key_terms(_key_columns(bound))} {own} ({labels}) ORDER BY id")
        if BY_ROWID in found:
            terms = table.key_terms([f"t.{quote(name)}" for name in bound.key])
            with self.reader.looking_at(bound.table):
                added = f"SELECT k0 {own} ('{label}{BY_ROWID}')"
                keys += self.reader.run(f"SELECT {terms} FROM {bound.rows} AS t WHERE t._rowid_ IN ({added})")
        return keys

    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None:
        position.last = entries[-1].id, entries[-1].nonce

    def is_read_up_to(self, position: LogPosition, id_: int) -> bool:
        return position.last is not None and position.last[0] >= id_

    def has_left(self, table: Table) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE tbl_name = $1 COLLATE NOCASE AND substr(name, 1, $2) = $3"
        return not self.reader.run(query, [table.name, len(self.name), self.name])

    def unlogged_count(self, bound: BoundTable, position: LogPosition) -> int | None:
        """REPLACE evicts the rows that it collides with, and fires no trigger for them."""
        table = bound.table
        others = [index.columns for index in table.indexes if index.unique] + [table.primary_key] * bool(
            table.primary_key
        )
        is_exact = not bound.mapping.is_keyless and not any(table.columns[name].collation for name in bound.key)
        if all(is_exact and set(columns) == set(bound.key) for columns in others):
            return None
        label = label_of(bound)
        change = f"(label LIKE '{label}{ADDED}%') - (label LIKE '{label}{REMOVED}%')"
        unread = (
            f"SELECT coalesce(sum({change}), 0) FROM {self.name} WHERE id > {position.last[0] if position.last else 0}"
        )
        return self.reader.count(table) - int(self.reader.run(unread)[0][0])

    def unlogged_writes(self) -> object:
        """A connection can switch triggers off for itself, write a blob in place, or REPLACE a row by its rowid."""
        return self.reader.run("PRAGMA data_version")

    def note(self, label: str) -> None:
        self.write([self._noting(label)])
