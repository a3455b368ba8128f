"""Creates tables in SQLite like those of another database, and alters them to keep up with it."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from restante.connectors.sql import portable
from restante.connectors.sql.column_types import Kind
from restante.connectors.sql.expressions import is_portable, named_in, without_casts
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import LOG, Column, Table, find_name
from restante.connectors.sql.schema_editor import Additions, Alteration, SchemaEditor, Script, Statement
from restante.connectors.sql.sqlite.column_types import TYPES, affinity
from restante.connectors.sql.sqlite.connection import OUTAGES, code_of, connect
from restante.connectors.sql.sqlite.statements import index_name
from restante.topology.databases import quote
from restante.topology.errors import Unavailable, UsageError


class SqliteSchemaEditor(SchemaEditor):
    can_alter_columns = False

    def script(self, source: SqlReader, additions: Additions) -> Script:
        left_out, is_alike = source.uncreated() if additions.has_the_rest else [], self.is_alike(source)
        statements: list[Statement] = []
        for table in additions.tables:
            statements += _as_it_is(table) if is_alike else _translated(source, table, left_out)
        for table, name, twin in additions.columns:
            column = table.columns[name]
            plain = f"ALTER TABLE {twin.sql} ADD {quote(name)} {self._column_type(source, table, column)}"
            if is_alike and not column.generated:
                default = column.default
            else:
                default = portable.default_of(source.types, table, column, left_out)
            statements.append(Statement(f"{plain} DEFAULT {default}", otherwise=plain) if default else Statement(plain))
        if is_alike and additions.has_triggers:
            triggers = _triggers(source, [table.name for table in additions.tables])
            statements += triggers
            made = {each.title for each in triggers}
            left_out = [title for title in left_out if title not in made]
        return Script(statements, left_out)

    def run(self, statements: Sequence[Statement]) -> list[str]:
        path = Path(self.database.location)
        is_new = not path.exists()
        try:
            with closing(connect(self.database, "rwc", sqlite3.Connection, patience=10)) as connection:
                if is_new:
                    connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("BEGIN IMMEDIATE")
                left_out = [text for statement in statements if (text := _attempt(connection, statement))]
                connection.execute("COMMIT")
        except sqlite3.Error as error:
            if is_new:
                with suppress(OSError):
                    path.unlink()
            kind = Unavailable if code_of(error) in OUTAGES else UsageError
            raise kind(f"The tables cannot be created in {self.database}: {error}. Nothing was changed.") from None
        return left_out

    def retyping(self, source: SqlReader, table: Table, name: str, twin: Table, column: Column) -> Alteration | None:
        wanted = self._column_type(source, table, table.columns[name])
        affinities = {affinity(column.type), affinity(wanted)}
        if len(affinities) == 1 or affinities == {"INTEGER", "NUMERIC"}:
            return None
        return _replacing(twin, column.name, wanted)

    def allowing_nulls(self, twin: Table, name: str) -> Alteration:
        return _replacing(twin, name, twin.columns[name].type)

    def dropping(self, twin: Table) -> str:
        return f"PRAGMA foreign_keys = OFF; DROP TABLE IF EXISTS {twin.sql}"

    def before_altering(self, twin: Table, name: str) -> list[str] | None:
        """SQLite can only drop a column, and only one that nothing else uses."""
        generators = " ".join(each.default or "" for each in twin.columns.values() if each.generated)
        fixed = (each for constraint in twin.constraints if not constraint.dropping for each in constraint.columns)
        if name in {*fixed, *named_in(generators, twin.columns)}:
            return None
        return [f"DROP INDEX IF EXISTS {quote(index.name)}" for index in twin.indexes if name in index.uses]

    def _column_type(self, source: SqlReader, table: Table, column: Column) -> str:
        return column.type if self.is_alike(source) else TYPES.native(source.portable_type(table, column))


def _attempt(connection: sqlite3.Connection, statement: Statement) -> str:
    try:
        connection.execute(statement.sql)
    except sqlite3.Error as error:
        if statement.otherwise:
            return _attempt(connection, Statement(statement.otherwise, statement.title))
        if not statement.title:
            raise
        return f"{statement.title}: {error}"
    return ""


def _replacing(twin: Table, name: str, kind: str) -> Alteration:
    """SQLite cannot alter a column. The sync fills the new one from the source."""
    return Alteration(f"ALTER TABLE {twin.sql} DROP {quote(name)}; ALTER TABLE {twin.sql} ADD {quote(name)} {kind}")


def _triggers(source: SqlReader, tables: Sequence[str]) -> list[Statement]:
    found = source.run("SELECT name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid")
    return [
        Statement(sql, f"trigger {name}")
        for name, table, sql in found
        if find_name(table, tables) and not re.match(LOG, name)
    ]


def _as_it_is(table: Table) -> Iterator[Statement]:
    create_table, *create_indexes = table.ddl
    yield Statement(create_table)
    for sql in create_indexes:
        name = index_name(sql)
        yield Statement(sql, otherwise=sql[: name.start] + portable.other_name(table, name.text) + sql[name.end :])


def _translated(source: SqlReader, table: Table, left_out: list[str]) -> Iterator[Statement]:
    neutral = {name: source.portable_type(table, column) for name, column in table.columns.items()}
    types = {name: TYPES.native(each) for name, each in neutral.items()}
    # A comparison of numbers that are kept as text would refuse good rows.
    comparable = [name for name in types if types[name] != "TEXT" or neutral[name].kind is Kind.TEXT]
    clauses = [portable.foreign_key(key) for key in table.foreign_keys]
    for check in table.checks:
        if is_portable(check, comparable):
            clauses.append(f"CHECK ({without_casts(check)})")
        else:
            left_out.append(f"CHECK ({check}) of {table.name}")
    for name, column in table.columns.items():
        if column.collation:
            types[name] += " COLLATE NOCASE"
        if default := portable.default_of(source.types, table, column, left_out):
            types[name] += f" DEFAULT {default}"
    yield Statement(portable.create_table(table, types, clauses))
    yield from portable.create_indexes(table, left_out)
