"""Reads the schema of a SQLite database."""

import sqlite3
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from restante.connectors.portable import TOKEN
from restante.connectors.schema import OWN_TABLE, Column, ForeignKey, Index, Table, find_name


def _rows(connection: sqlite3.Connection, sql: str, *parameters: Any) -> list[Any]:
    cursor = sqlite3.Cursor(connection)
    return cursor.execute(sql, parameters).fetchall()


def reflect(connection: sqlite3.Connection) -> dict[str, Table]:
    """The ordinary tables, in the order in which they were made."""
    kinds = dict(_rows(connection, "SELECT name, type FROM pragma_table_list WHERE schema = 'main'"))
    names = [
        name
        for (name,) in _rows(connection, "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid")
        if kinds[name] == "table" and not name.startswith("sqlite_") and not OWN_TABLE.fullmatch(name)
    ]
    return {name: _table(connection, name, names) for name in names}


def _described(connection: sqlite3.Connection, table: str) -> list[Any]:
    return _rows(connection, 'SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?)', table)


def _primary_key(described: list[Any]) -> tuple[str, ...]:
    return tuple(row[0] for row in sorted(described, key=lambda row: row[4]) if row[4])


def _table(connection: sqlite3.Connection, name: str, tables: list[str]) -> Table:
    described = _described(connection, name)
    indexes, collations = [], {}
    for index, unique, partial in _rows(connection, 'SELECT name, "unique", partial FROM pragma_index_list(?)', name):
        parts = _rows(connection, "SELECT name, coll FROM pragma_index_xinfo(?) WHERE key ORDER BY seqno", index)
        columns = tuple(column for column, _ in parts)
        indexes.append(Index(index, () if None in columns else columns, bool(unique), bool(partial)))
        if unique:
            collations.update({column: rule.upper() for column, rule in parts if rule.upper() != "BINARY"})
    ddl = "SELECT sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND type <> 'trigger' AND sql NOT NULL"
    statements = tuple(sql for (sql,) in _rows(connection, ddl + " ORDER BY type DESC, rowid", name))
    return Table(
        name,
        {
            column: Column(column, kind, not required, default, hidden > 1, collations.get(column, ""))
            for column, kind, required, default, _, hidden in described
        },
        _primary_key(described),
        tuple(_foreign_keys(connection, name, [row[0] for row in described], tables)),
        tuple(indexes),
        tuple(_checks(statements[0])),
        ddl=statements,
    )


def _checks(create_table: str) -> Iterator[str]:
    """SQLite keeps them nowhere but in the statement."""
    tokens = (token for token in TOKEN.findall(create_table) if not token.startswith(("--", "/*")))
    for token in tokens:
        if token.upper() == "CHECK":
            inside, depth = [], 0
            for part in tokens:
                inside.append(part)
                if not (depth := depth + (part == "(") - (part == ")")):
                    break
            yield " ".join(inside[1:-1])


def _foreign_keys(connection: sqlite3.Connection, table: str, own: list[str], tables: list[str]) -> list[ForeignKey]:
    query = (
        'SELECT id, "table", "from", "to", on_delete, on_update FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq'
    )
    keys = []
    for _, group in groupby(_rows(connection, query, table), lambda row: row[0]):
        parts = list(group)
        # A clause may spell names in any case, and may leave out the parent's columns.
        parent = find_name(parts[0][1], tables) or parts[0][1]
        theirs = _described(connection, parent)
        named = tuple(find_name(part[3], [row[0] for row in theirs]) or part[3] for part in parts if part[3])
        columns = tuple(find_name(part[2], own) or part[2] for part in parts)
        keys.append(ForeignKey(columns, parent, named or _primary_key(theirs), *parts[0][4:]))
    return keys


def affinity(declared: str) -> str:
    """SQLite's five rules, in their order."""
    rules = (("INTEGER", "INT"), ("TEXT", "CHAR", "CLOB", "TEXT"), ("BLOB", "BLOB"), ("REAL", "REAL", "FLOA", "DOUB"))
    upper = declared.upper()
    if upper in ("", "ANY"):
        return "BLOB"
    return next((name for name, *marks in rules if any(mark in upper for mark in marks)), "NUMERIC")
