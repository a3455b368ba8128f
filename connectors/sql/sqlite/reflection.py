"""Reads the schema of a SQLite database."""

import re
import sqlite3
from itertools import groupby
from typing import Any, NamedTuple

from restante.connectors.sql.constraints import of_check, of_foreign_key, of_index
from restante.connectors.sql.expressions import named_in
from restante.connectors.sql.schema import LOG, OWN_TABLE, Column, Exclusion, ForeignKey, Index, Table, find_name
from restante.connectors.sql.sqlite import statements
from restante.topology.databases import quote


def _rows(connection: sqlite3.Connection, sql: str, *parameters: Any) -> list[Any]:
    cursor = sqlite3.Cursor(connection)
    return cursor.execute(sql, parameters).fetchall()


def reflect(connection: sqlite3.Connection) -> dict[str, Table]:
    """The ordinary tables, in the order in which they were made."""
    kinds = dict(_rows(connection, "SELECT name, type FROM pragma_table_list WHERE schema = 'main'"))
    oids = {
        name: oid
        for name, oid in _rows(connection, "SELECT name, rowid FROM sqlite_master WHERE type = 'table' ORDER BY rowid")
        if kinds[name] == "table" and not name.startswith("sqlite_") and not OWN_TABLE.fullmatch(name)
    }
    names = list(oids)
    return {name: _table(connection, name, oid, names) for name, oid in oids.items()}


class _ColumnRow(NamedTuple):
    name: str
    type: str
    is_required: int
    default: str | None
    key_position: int  # from 1, or 0 outside the primary key
    hidden: int  # above 1 for a generated column


class _ForeignKeyRow(NamedTuple):
    id: int
    parent: str
    column: str
    parent_column: str | None
    on_delete: str
    on_update: str


def _described(connection: sqlite3.Connection, table: str) -> list[_ColumnRow]:
    query = 'SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?)'
    return list(map(_ColumnRow._make, _rows(connection, query, table)))


def _primary_key(described: list[_ColumnRow]) -> tuple[str, ...]:
    return tuple(row.name for row in sorted(described, key=lambda row: row.key_position) if row.key_position)


def _table(connection: sqlite3.Connection, name: str, oid: int, tables: list[str]) -> Table:
    described = _described(connection, name)
    names = [row.name for row in described]
    made = _rows(connection, "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE", name)
    texts = {own: sql for wanted in ("table", "index") for kind, own, sql in made if kind == wanted and sql}
    indexes, collations = [], {}
    listing = 'SELECT name, "unique", partial, origin FROM pragma_index_list(?)'
    for index, unique, partial, origin in _rows(connection, listing, name):
        parts = _rows(connection, "SELECT name, coll FROM pragma_index_xinfo(?) WHERE key ORDER BY seqno", index)
        columns = () if any(column is None for column, _ in parts) else tuple(column for column, _ in parts)
        exclusion = _exclusion(texts[index], names) if unique and not columns else None
        is_plain = columns and not partial and index in texts  # so its statement need not be read
        uses = columns if is_plain else named_in(texts.get(index, "").partition("(")[2], names)
        indexes.append(Index(index, columns, bool(unique), bool(partial), False, origin != "c", exclusion, uses))
        if unique:
            collations.update({column: rule.upper() for column, rule in parts if rule.upper() != "BINARY"})
    generators, checks = (
        statements.parenthesised(texts[name], "AS"),
        tuple(statements.parenthesised(texts[name], "CHECK")),
    )
    key, foreign_keys = _primary_key(described), tuple(_foreign_keys(connection, name, names, tables))
    constraints = [of_index(Index("", key, unique=True), "")] * bool(key)  # a rowid has no index
    for each in (each for each in indexes if each.unique):
        dropping = "" if each.is_constraint else f"DROP INDEX IF EXISTS {quote(each.name)}"
        constraints.append(of_index(each, statements.predicate(texts[each.name]) if each.partial else "", dropping))
    constraints += [*map(of_foreign_key, foreign_keys), *(of_check(check, names) for check in checks)]
    return Table(
        name,
        {
            column: Column(
                column,
                kind,
                not required,
                next(generators) if hidden > 1 else default,
                hidden > 1,
                collations.get(column, ""),
            )
            for column, kind, required, default, _, hidden in described
        },
        key,
        foreign_keys,
        tuple(indexes),
        checks,
        ddl=tuple(texts.values()),
        triggers=tuple(own for kind, own, _ in made if kind == "trigger" and not re.match(LOG, own)),
        constraints=tuple(dict.fromkeys(constraints)),
        oid=oid,
    )


def _exclusion(create_index: str, columns: list[str]) -> Exclusion:
    terms = tuple(f"({term})" for term in statements.index_terms(create_index))
    return Exclusion(terms, ("=",) * len(terms), named_in(" ".join(terms), columns), statements.predicate(create_index))


def _foreign_keys(connection: sqlite3.Connection, table: str, own: list[str], tables: list[str]) -> list[ForeignKey]:
    query = (
        'SELECT id, "table", "from", "to", on_delete, on_update FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq'
    )
    keys = []
    for _, group in groupby(map(_ForeignKeyRow._make, _rows(connection, query, table)), lambda row: row.id):
        first, *_ = parts = list(group)
        # A clause may spell names in any case, and may leave out the parent's columns.
        parent = find_name(first.parent, tables) or first.parent
        theirs = _described(connection, parent)
        given = filter(None, (part.parent_column for part in parts))
        named = tuple(find_name(name, [row.name for row in theirs]) or name for name in given)
        columns = tuple(find_name(part.column, own) or part.column for part in parts)
        keys.append(ForeignKey(columns, parent, named or _primary_key(theirs), first.on_delete, first.on_update))
    return keys
