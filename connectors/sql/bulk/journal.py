"""The target's own record of a first copy that is not finished.

1. An index or a key is dropped only in the transaction that records it here. Its record goes only once it is back.
2. A part is recorded in the transaction that inserts its rows.
3. Each table is claimed by one run. Every transaction of a run holds its claim, so a later sync that takes the claim
   over waits for those, and no more can follow.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec

from restante.connectors.sql.bulk.base import BulkWriter, Definition, Span
from restante.connectors.sql.reader import prefix_of
from restante.connectors.sql.schema import FIRST_COPY, Table
from restante.topology.errors import RestanteError, UsageError

_CLAIM, _PART, _DEFINITION = "claim", "part", "definition"


class TakenOver(RestanteError):
    """Another sync is writing to the same tables."""


class Finished(NamedTuple):
    """A part that is in the target."""

    span: Span
    rows: int


class Journal:
    """Tables go by their SQL names. The methods that write run inside a transaction of the writer's."""

    def __init__(self, writer: BulkWriter, schema: str) -> None:
        self.writer, self._db = writer, writer.db
        self._schema = schema
        self.table = prefix_of(schema) + FIRST_COPY
        self._run = secrets.token_hex(8)

    def exists(self) -> bool:
        return self._schema in self._db.homes_of(FIRST_COPY)

    def _add(self, table: str, kind: str, name: str, body: object) -> None:
        values = [table, kind, name, self._run, msgspec.json.encode(body).decode()]
        self._db.run(f"INSERT INTO {self.table} VALUES ($1, $2, $3, $4, $5)", values)

    def _own(self, kind: str) -> list[tuple[str, str]]:
        claimed = f"SELECT relation FROM {self.table} WHERE kind = '{_CLAIM}' AND run = $1"
        query = f"SELECT relation, body FROM {self.table} WHERE kind = '{kind}' AND relation IN ({claimed})"
        return self._select(f"{query} ORDER BY relation, name", [self._run])

    def _select(self, query: str, values: Sequence[str]) -> list[Any]:
        try:
            return self._db.run(query, values)
        except UsageError:  # the other has finished, and dropped the journal
            raise self._taken_over("the same tables") from None

    def runs(self, tables: Collection[str]) -> dict[str, str]:
        """The run that has claimed each of these tables, if any has."""
        query = f"SELECT relation, run FROM {self.table} WHERE kind = '{_CLAIM}'"
        return {table: run for table, run in (self._db.run(query) if self.exists() else ()) if table in tables}

    def _taken_over(self, table: str) -> TakenOver:
        return TakenOver(f"Another sync is copying to {table} of {self._db.database}; run only one at a time.")

    def take_over(self, tables: Collection[str]) -> None:
        """Also takes the other tables of their runs, whose keys may refer to them."""
        self.writer.lock_journals()
        for run in set(self.runs(tables).values()):
            self._db.run(f"UPDATE {self.table} SET run = $1 WHERE kind = '{_CLAIM}' AND run = $2", [self._run, run])

    def claim(self, tables: Sequence[Table], pair: str) -> None:
        """For tables that have been found empty."""
        self.writer.lock_journals()
        self._db.run(
            f"CREATE TABLE IF NOT EXISTS {self.table} (relation text, kind text, name text, run text NOT NULL, "
            "body text NOT NULL, PRIMARY KEY (relation, kind, name))"
        )
        claimed = self.runs({table.sql for table in tables})
        for table in tables:
            if table.sql in claimed:
                raise self._taken_over(table.sql)
            if not self._db.is_empty(table.own_rows):
                raise UsageError(f"The table {table.sql} of {self._db.database} is not empty.")
            self._add(table.sql, _CLAIM, "", pair)

    def hold(self, *tables: str) -> None:
        """Keeps this run's claim on the tables until the commit, or raises TakenOver."""
        query, values = f"SELECT relation FROM {self.table} WHERE kind = '{_CLAIM}' AND run = $1", [self._run]
        if len(tables) == 1:
            query, values = f"{query} AND relation = $2", [*values, *tables]
        held = {table for (table,) in self._select(f"{query} {self.writer.share_lock}", values)}
        if lost := set(tables) - held:
            raise self._taken_over(min(lost))

    def claims(self) -> dict[str, str]:
        """The tables of this run, each with the name of the pair that has begun to fill it."""
        return {table: msgspec.json.decode(body, type=str) for table, body in self._own(_CLAIM)}

    def note_part(self, table: str, part: Finished) -> None:
        self._add(table, _PART, str(part.span.start), part)

    def parts(self) -> dict[str, list[Finished]]:
        found: dict[str, list[Finished]] = {}
        for table, body in self._own(_PART):
            found.setdefault(table, []).append(msgspec.json.decode(body, type=Finished))
        return found

    def is_own_row(self) -> str:
        """A condition that the row `t` is as a part has brought it."""
        return self.writer.written_with(f"{self.table} WHERE kind = '{_PART}'") or "false"

    def has_only_own_rows(self, table: Table, *, may_count: bool) -> bool:
        """Where the database cannot tell who wrote a row, only their number can."""
        if self.writer.written_with(self.table):
            return self._db.is_empty(f"{table.own_rows} AS t WHERE NOT {self.is_own_row()}")
        return may_count and self._db.count(table) == sum(part.rows for part in self.parts().get(table.sql, ()))

    def postpone(self, definitions: Sequence[Definition]) -> None:
        self.hold(*(each.table for each in definitions))
        for each in sorted(definitions, key=lambda each: not each.parent):  # a foreign key needs its parent's index
            self._add(each.table, _DEFINITION, _name_of(each), each)
            self._db.run(each.dropping)

    def postponed(self) -> list[Definition]:
        return [msgspec.json.decode(body, type=Definition) for _, body in self._own(_DEFINITION)]

    def note_made(self, definition: Definition) -> None:
        self._db.run(
            f"DELETE FROM {self.table} WHERE relation = $1 AND kind = '{_DEFINITION}' AND name = $2",
            [definition.table, _name_of(definition)],
        )

    def release(self, tables: Collection[str]) -> None:
        """For tables that have all their definitions. The journal goes with the last."""
        self.writer.lock_journals()
        self.hold(*tables)
        for table in tables:
            self._db.run(f"DELETE FROM {self.table} WHERE relation = $1", [table])
        if self._db.is_empty(self.table):
            self._db.run(f"DROP TABLE {self.table}")


def _name_of(definition: Definition) -> str:
    """A foreign key and an index may have the same name."""
    return f"{'key' if definition.parent else 'index'} {definition.name}"


def journals_about(writer: BulkWriter, tables: Sequence[Table]) -> list[Journal]:
    """Those in which any of the tables is claimed. Another sync's URL may have led to another schema."""
    names = {table.sql for table in tables}
    journals = [Journal(writer, schema) for schema in writer.journal_schemas(tables)] if tables else []
    return [journal for journal in journals if journal.runs(names)]
