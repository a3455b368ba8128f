"""Reads the schema of a SQLite database."""

import re
import sqlite3
from collections.abc import Iterator
from itertools import dropwhile, groupby
from typing import Any

from restante.connectors.sql.portable import TOKEN, named_in, of_check, of_foreign_key, of_index
from restante.connectors.sql.schema import LOG, OWN_TABLE, Column, Exclusion, ForeignKey, Index, Table, find_name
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


def _described(connection: sqlite3.Connection, table: str) -> list[Any]:
    return _rows(connection, 'SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?)', table)


def _primary_key(described: list[Any]) -> tuple[str, ...]:
    return tuple(row[0] for row in sorted(described, key=lambda row: row[4]) if row[4])


def _table(connection: sqlite3.Connection, name: str, oid: int, tables: list[str]) -> Table:
    described = _described(connection, name)
    names = [row[0] for row in described]
    made = _rows(connection, "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE", name)
    texts = {
        own: sql for kind, own, sql in sorted(made, key=lambda row: row[0] != "table") if kind != "trigger" and sql
    }
    indexes, collations = [], {}
    listing = 'SELECT name, "unique", partial, origin FROM pragma_index_list(?)'
    for index, unique, partial, origin in _rows(connection, listing, name):
        parts = _rows(connection, "SELECT name, coll FROM pragma_index_xinfo(?) WHERE key ORDER BY seqno", index)
        columns = () if any(column is None for column, _ in parts) else tuple(column for column, _ in parts)
        exclusion = _exclusion(texts[index], names) if unique and not columns else None
        uses = named_in(texts.get(index, "").partition("(")[2], names)
        indexes.append(Index(index, columns, bool(unique), bool(partial), False, origin != "c", exclusion, uses))
        if unique:
            collations.update({column: rule.upper() for column, rule in parts if rule.upper() != "BINARY"})
    generators, checks = _parenthesised(texts[name], "AS"), tuple(_parenthesised(texts[name], "CHECK"))
    key, foreign_keys = _primary_key(described), tuple(_foreign_keys(connection, name, names, tables))
    constraints = [of_index(Index("", key, unique=True), "")] * bool(key)  # a rowid has no index
    for each in (each for each in indexes if each.unique):
        dropping = "" if each.is_constraint else f"DROP INDEX IF EXISTS {quote(each.name)}"
        constraints.append(of_index(each, _predicate(texts[each.name]) if each.partial else "", dropping))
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


def _tokens(sql: str) -> Iterator[re.Match[str]]:
    return (token for token in TOKEN.finditer(sql) if not token[0].startswith(("--", "/*")))


def _items(sql: str, tokens: Iterator[re.Match[str]]) -> list[str]:
    """What stands between commas, up to the end of the parenthesis that has just been opened."""
    items, own, depth = [], list[re.Match[str]](), 0
    for token in tokens:
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0 or (not depth and token[0] == ","):
            items.append(sql[own[0].start() : own[-1].end()])
            own = []
            if depth < 0:
                break
        else:
            own.append(token)
    return items


def _parenthesised(create_table: str, keyword: str) -> Iterator[str]:
    """SQLite keeps expressions nowhere but in the statement."""
    tokens = _tokens(create_table)
    for token in tokens:
        if token[0].upper() == keyword and next(tokens)[0] == "(":
            yield _items(create_table, tokens)[0]


def _exclusion(create_index: str, columns: list[str]) -> Exclusion:
    tokens = _tokens(create_index)
    next(token for token in tokens if token[0] == "(")
    terms = tuple("(" + re.sub(r"(?i)\s+(asc|desc)$", "", term) + ")" for term in _items(create_index, tokens))
    return Exclusion(terms, ("=",) * len(terms), named_in(" ".join(terms), columns), _predicate(create_index))


def _predicate(create_index: str) -> str:
    rest = list(dropwhile(lambda token: token[0].upper() != "WHERE", _tokens(create_index)))[1:]
    return create_index[rest[0].start() : rest[-1].end()] if rest else ""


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
