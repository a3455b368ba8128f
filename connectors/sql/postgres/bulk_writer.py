"""Fills PostgreSQL's tables by COPY, and tells which of their indexes and keys can be made again exactly."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import psycopg

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.base import BulkReader, BulkWriter, Definition, Span
from restante.connectors.sql.postgres import raw_text
from restante.connectors.sql.postgres.bulk_reader import PostgresBulkReader
from restante.connectors.sql.postgres.piping import copy_format
from restante.connectors.sql.postgres.reader import PostgresReader
from restante.connectors.sql.postgres.reflection import newer_field
from restante.connectors.sql.postgres.writing import storable
from restante.connectors.sql.schema import FIRST_COPY, Table, listed
from restante.runtime.ports.target import Row
from restante.topology.databases import Database
from restante.topology.errors import UsageError

_BINARY_HEADER, _BINARY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_NOTICING_KILLS = "SET LOCAL client_connection_check_interval = 500"  # or a build would outlive its sync
_NOT_WAITING = "SET LOCAL synchronous_commit = off"


def _sql_name(oid: str) -> str:
    """As `Table.sql` spells it."""
    return f"""(SELECT format('"%s"."%s"', replace(nspname, '"', '""'), replace(relname, '"', '""'))
        FROM pg_class AS named JOIN pg_namespace n ON n.oid = relnamespace WHERE named.oid = {oid})"""


def _is_plain(oid: str) -> str:
    """Neither partitions nor inheritance are involved."""
    return f"""((SELECT relkind FROM pg_class WHERE oid = {oid}) = 'r'
        AND NOT EXISTS (SELECT FROM pg_inherits WHERE {oid} IN (inhrelid, inhparent)))"""


def _is_bare(oid: str) -> str:
    """It has no comment, and nothing but a foreign key needs it."""
    return f"""(NOT EXISTS (SELECT FROM pg_description WHERE objoid = {oid}) AND NOT EXISTS (
        SELECT FROM pg_depend WHERE refobjid = {oid} AND deptype = 'n' AND classid <> 'pg_constraint'::regclass))"""


_INDEXES = f"""
SELECT {_sql_name("indrelid")}, relname,
    CASE WHEN c.oid IS NULL THEN pg_get_indexdef(indexrelid)
    ELSE format('ALTER TABLE %s ADD CONSTRAINT %I %s', indrelid::regclass, conname, pg_get_constraintdef(c.oid)) END,
    CASE WHEN c.oid IS NULL THEN 'DROP INDEX ' || indexrelid::regclass
    ELSE format('ALTER TABLE %s DROP CONSTRAINT %I', indrelid::regclass, conname) END
FROM pg_index JOIN pg_class i ON i.oid = indexrelid
LEFT JOIN pg_constraint c ON (conrelid, conindid) = (indrelid, indexrelid) AND contype <> 'f'
WHERE indrelid = ANY ($1::oid[]) AND indisvalid AND NOT (indisclustered OR indisreplident OR indisexclusion)
AND reltablespace = 0 AND (c.oid IS NULL OR reloptions IS NULL)
AND {_is_plain("indrelid")} AND {_is_bare("indexrelid")} AND {_is_bare("c.oid")} ORDER BY indexrelid"""

_IS_ORPHAN = """(
SELECT format('%s AND NOT EXISTS (SELECT FROM %s AS p WHERE %s)',
    string_agg(format('num_nulls(t.%I) = 0', own.attname), ' AND '), confrelid::regclass,
    string_agg(format('p.%I%s OPERATOR(%s.%s) t.%I', up.attname,
        ' COLLATE ' || nullif(up.attcollation, 0)::regcollation, oprnamespace::regnamespace, oprname, own.attname),
        ' AND '))
FROM unnest(conkey, confkey, conpfeqop) AS each (ours, theirs, operator) JOIN pg_operator o ON o.oid = operator
JOIN pg_attribute own ON (own.attrelid, own.attnum) = (conrelid, ours)
JOIN pg_attribute up ON (up.attrelid, up.attnum) = (confrelid, theirs))"""

_KEYS = f"""
SELECT {_sql_name("coalesce(pg_partition_root(conrelid), conrelid)")}, conname,
    CASE WHEN convalidated AND confmatchtype = 's' AND NOT {newer_field("c", "conperiod", "false")}
        AND {_is_plain("conrelid")} AND {_is_plain("confrelid")} AND {_is_bare("c.oid")}
    THEN format(change, 'ADD') || ' ' || pg_get_constraintdef(c.oid) || ' NOT VALID' ELSE '' END,
    format(change, 'DROP'), {_sql_name("coalesce(pg_partition_root(confrelid), confrelid)")},
    format(change, 'VALIDATE'), {_IS_ORPHAN}
FROM pg_constraint c, concat('ALTER TABLE ', replace(conrelid::regclass::text, '%', '%%'), ' %s CONSTRAINT ',
    replace(quote_ident(conname), '%', '%%')) AS change
WHERE contype = 'f' AND (conrelid = ANY ($1::oid[]) OR confrelid = ANY ($1::oid[])) ORDER BY c.oid"""

# A journal holds statements, so one that a stranger has made is not looked at.
_JOURNALS = f"""
SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname = '{FIRST_COPY}' AND relkind = 'r' AND (pg_get_userbyid(relowner) = current_user
    OR relowner IN (SELECT relowner FROM pg_class WHERE oid = ANY ($1::oid[])))
AND has_schema_privilege(n.oid, 'USAGE') ORDER BY n.oid"""


class PostgresBulkWriter(BulkWriter):
    db: PostgresReader
    share_lock = "FOR SHARE"

    def __init__(self, database: Database) -> None:
        super().__init__(PostgresReader(database, writable=True))

    def can_take_from(self, source: BulkReader) -> bool:
        """A part needs a transaction at each end, and a pooler or an embedded server may have one session for both."""
        session = "SELECT pg_backend_pid()"
        is_shared = source.reader.database.location == self.db.database.location and (
            not self.db.is_direct() or source.reader.run(session) == self.db.run(session)
        )
        return not (is_shared or raw_text.is_raw(self.db.encoding()))

    def journal_schemas(self, tables: Sequence[Table]) -> list[str]:
        return [schema for (schema,) in self.db.run(_JOURNALS, [[table.oid for table in tables]])]

    def lock_journals(self) -> None:
        self.db.run(f"SELECT pg_advisory_xact_lock(hashtext('{FIRST_COPY}'))")

    @cached_property
    def _can_notice_kills(self) -> bool:
        try:
            self.db.run(_NOTICING_KILLS)
        except UsageError:  # it depends on the server's operating system
            return False
        return True

    @contextmanager
    def building(self) -> Iterator[None]:
        """The commit that ends the copy waits for the disk, and so for all before it. A crash in between breaks every
        direct connection, and the copy then goes on from what the journal has. A pooler could hide the crash."""
        settings = [_NOTICING_KILLS] * self._can_notice_kills + [_NOT_WAITING] * self.db.is_direct()
        with self.db.writing():
            self.db.run("; ".join(settings))
            yield

    def loading(self, bound: BoundTable) -> AbstractContextManager[None]:
        return self.building()

    def load(self, bound: BoundTable, pages: Iterable[list[Row]]) -> int:
        with self.db.connected() as connection, psycopg.RawCursor(connection) as cursor:
            with cursor.copy(f"COPY {bound.table.sql} ({listed(bound.columns)}) FROM STDIN") as copy:
                write = copy.write_row
                for page in pages:
                    for row in zip(*storable(bound, bound.columns, page)):
                        write(row)
            return cursor.rowcount

    def pipe(self, source: BulkReader, origin: BoundTable, bound: BoundTable, span: Span) -> int | None:
        if not isinstance(source, PostgresBulkReader) or raw_text.is_raw(source.reader.encoding()):
            return None
        ours, theirs = ([end.table.columns[name] for name in end.columns] for end in (origin, bound))
        if any((a.type, a.base, a.modifier) != (b.type, b.base, b.modifier) for a, b in zip(ours, theirs)):
            return None
        options = copy_format([*ours, *theirs])
        header, trailer = (_BINARY_HEADER, _BINARY_TRAILER) if "binary" in options else (b"", b"")
        with self.db.connected() as connection, psycopg.RawCursor(connection) as cursor:
            # One statement, since a key that refers to its own table is checked at the end of that.
            with cursor.copy(f"COPY {bound.table.sql} ({listed(bound.columns)}) FROM STDIN {options}") as copy:
                copy.write(header)
                for piece in source.undecoded(origin, span, options):
                    copy.write(memoryview(piece)[len(header) : len(piece) - len(trailer)])
                copy.write(trailer)
            return cursor.rowcount

    def definitions(self, tables: Sequence[Table]) -> list[Definition]:
        oids = [oid for table in tables for oid in table.oids]
        with self.db.reading():
            self.db.run("SET LOCAL search_path = ''")  # so that every name has its schema
            return [Definition(*row) for query in (_INDEXES, _KEYS) for row in self.db.run(query, [oids])]

    def has(self, definition: Definition) -> bool:
        key = "SELECT FROM pg_constraint WHERE conrelid = to_regclass($1) AND conname = $2::text"
        index = """SELECT FROM pg_index JOIN pg_class ON oid = indexrelid
            WHERE indrelid = to_regclass($1) AND relname = $2::text AND indisvalid"""
        return bool(self.db.run(key if definition.parent else index, [definition.table, definition.name]))

    def has_relation(self, table: str) -> bool:
        return self.db.run("SELECT to_regclass($1) IS NOT NULL", [table]) == [(True,)]

    def written_with(self, rows: str) -> str:
        return f"t.xmin IN (SELECT xmin FROM {rows})"
