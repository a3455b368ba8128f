"""Creates tables in SQLite like those of another database, and alters them to keep up with it."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from restante.connectors.sql import portable
from restante.connectors.sql.orders import Order, Script, Statement
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import LOG, Column, Table, find_name
from restante.connectors.sql.sqlite.connection import OUTAGES, code_of, connect
from restante.connectors.sql.sqlite.reflection import affinity
from restante.topology.databases import SQLITE, Database, quote
from restante.topology.errors import Unavailable, UsageError

# Whatever is not listed is TEXT, the one kind of column in which SQLite changes nothing.
_TYPES = {
    "int2": "INTEGER",
    "int4": "INTEGER",
    "int8": "INTEGER",
    "bool": "BOOLEAN",
    "float8": "REAL",
    "float4": "REAL",
}
_EXACT_DIGITS = 15


def _type(column: Column) -> str:
    if column.base == "numeric" and column.modifier >= 0 and (column.modifier - 4) >> 16 <= _EXACT_DIGITS:
        return "NUMERIC"
    return "BLOB" if column.base == "bytea" else _TYPES.get(column.base, "TEXT")


def script(database: Database, source: SqlReader, order: Order) -> Script:
    left_out, is_alike = source.uncreated() if order.has_the_rest else [], source.database.dialect == SQLITE
    statements = [
        each for table in order.tables for each in (_as_it_is(table) if is_alike else _translated(table, left_out))
    ]
    for table, name, twin in order.columns:
        plain, default = (
            f"ALTER TABLE {twin.sql} ADD {quote(name)} {column_type(source, table, name)}",
            table.columns[name].default,
        )
        default = (
            default
            if is_alike and not table.columns[name].generated
            else portable.default_of(table, table.columns[name], left_out)
        )
        statements.append(Statement(f"{plain} DEFAULT {default}", "", plain) if default else Statement(plain))
    if is_alike and order.has_triggers:
        new = [table.name for table in order.tables]
        triggers = source.run("SELECT name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid")
        made = {
            f"trigger {name}": sql for name, table, sql in triggers if find_name(table, new) and not re.match(LOG, name)
        }
        statements += [Statement(sql, title) for title, sql in made.items()]
        left_out = [title for title in left_out if title not in made]
    return Script(statements, left_out)


def run(database: Database, statements: Sequence[Statement]) -> list[str]:
    """All or nothing. Returns what it had to leave out."""
    path = Path(database.location)
    is_new = not path.exists()
    try:
        with closing(connect(database, "rwc", sqlite3.Connection, patience=10)) as connection:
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
        raise kind(f"The tables cannot be created in {database}: {error}. Nothing was changed.") from None
    return left_out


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


def column_type(source: SqlReader, table: Table, name: str) -> str:
    """What a column of the source becomes."""
    return table.columns[name].type if source.database.dialect == SQLITE else _type(table.columns[name])


def holds(wide: str, narrow: str) -> bool:
    return affinity(wide) == affinity(narrow) or {affinity(wide), affinity(narrow)} == {"INTEGER", "NUMERIC"}


def retyping(twin: Table, name: str, kind: str) -> tuple[str, bool]:
    """SQLite cannot alter a column. The new one is filled from the source."""
    return f"ALTER TABLE {twin.sql} DROP {quote(name)}; ALTER TABLE {twin.sql} ADD {quote(name)} {kind}", False


def allowing_nulls(twin: Table, name: str) -> tuple[str, bool]:
    return retyping(twin, name, twin.columns[name].type)


def _as_it_is(table: Table) -> Iterator[Statement]:
    yield Statement(table.ddl[0])
    for sql in table.ddl[1:]:  # SQLite stores each as CREATE [UNIQUE] INDEX, and then the name
        name = next(token for token in portable.TOKEN.finditer(sql, sql.index("INDEX") + len("INDEX")))
        yield Statement(sql, "", sql[: name.start()] + portable.other_name(table, name[0]) + sql[name.end() :])


def _translated(table: Table, left_out: list[str]) -> Iterator[Statement]:
    types = {name: _type(column) for name, column in table.columns.items()}
    # A comparison of numbers that are kept as text would refuse good rows.
    alike = [name for name, kind in types.items() if kind != "TEXT" or table.columns[name].base in ("text", "varchar")]
    clauses = [portable.foreign_key(key) for key in table.foreign_keys]
    for check in table.checks:
        if portable.is_simple(check, alike):
            clauses.append(f"CHECK ({portable.without_casts(check)})")
        else:
            left_out.append(f"CHECK ({check}) of {table.name}")
    for name, column in table.columns.items():
        types[name] += " COLLATE NOCASE" * bool(column.collation)
        if default := portable.default_of(table, column, left_out):
            types[name] += f" DEFAULT {default}"
    yield Statement(portable.create_table(table, types, clauses))
    yield from (Statement(named, "", unnamed) for named, unnamed in portable.create_indexes(table, left_out))
