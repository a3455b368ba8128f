"""Creates tables in SQLite like those of another database."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from restante.connectors import portable
from restante.connectors.schema import Column, Table
from restante.connectors.sql_reader import SqlReader
from restante.connectors.sqlite.connection import connect
from restante.topology.databases import SQLITE, Database
from restante.topology.errors import UsageError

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


def create(database: Database, source: SqlReader, tables: Sequence[Table]) -> list[str]:
    """All or nothing. Returns what it had to leave out."""
    path = Path(database.location)
    left_out: list[str] = []
    is_new = not path.exists()
    try:
        with closing(connect(database, "rwc", sqlite3.Connection)) as connection:
            if is_new:
                connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("BEGIN IMMEDIATE")
            for table in tables:
                native = source.database.dialect == SQLITE
                for statement in table.ddl if native else _translated(table, left_out):
                    connection.execute(statement)
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        if is_new:
            with suppress(OSError):
                path.unlink()
        raise UsageError(f"The tables cannot be created in {database}: {error}. Nothing was changed.") from None
    return left_out


def _translated(table: Table, left_out: list[str]) -> Iterator[str]:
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
    yield portable.create_table(table, types, clauses)
    yield from portable.create_indexes(table, left_out)
