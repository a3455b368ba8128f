"""Selects the fields of a mapping from its table, a page at a time or by key."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.reader import CastFailed, SqlReader
from restante.connectors.sql.schema import Table, listed
from restante.runtime.faults.halving import isolating
from restante.runtime.ports.target import Row, UnfitValue
from restante.topology.databases import quote
from restante.topology.tables import KEYLESS_FIELDS, Join

_PAGE_BYTES = 2**20
_LONGEST_PAGE = 4096


class Page(NamedTuple):
    rows: list[Row]
    after: Any  # where the next begins, or None at the end


class TableReader:
    """Rows have the mapping's fields in their order. For a table with no key, a count of copies follows them."""

    def __init__(self, reader: SqlReader, bound: BoundTable, tables: dict[str, Table]) -> None:
        self.reader = reader
        self.bound = bound
        self._tables = tables
        mapping, table = bound.mapping, bound.table
        attributes = [
            name for name in mapping.message_class.fields if not (mapping.is_keyless and name in KEYLESS_FIELDS)
        ]
        self._key_fields = mapping.stored if mapping.is_keyless else mapping.message_class.key
        self._key_at = [attributes.index(attribute) for attribute in self._key_fields]
        terms = list(map(self._term, attributes))
        self.stored_terms = ", ".join(terms[: len(bound.columns)])
        self._terms, self._grouping = ", ".join(terms), ""
        self._select = f"SELECT {self._terms} FROM {bound.rows} AS t"
        if mapping.is_keyless:
            exact = [term for name in bound.columns for term in reader.exactly(f"t.{quote(name)}", table.columns[name])]
            named = [f"{term} AS f{at}" for at, term in enumerate([*terms, *exact])]
            fields = ", ".join(f"f{at}" for at in range(len(terms)))
            self._select = f"SELECT {fields}, count(*) FROM (SELECT {', '.join(named)} FROM {bound.rows} AS t"
            self._grouping = f") AS each GROUP BY {', '.join(f'f{at}' for at in range(len(named)))}"
        self._size = 64

    def _term(self, attribute: str, row: str | None = None) -> str:
        """SQL for a field of `t`, or for the value `row` of its column."""
        reader, bound = self.reader, self.bound
        is_typed = Any not in bound.mapping.message_class.fields[attribute].kinds
        derived = bound.mapping.derived.get(attribute)
        join = derived and derived.join
        name = derived.column if derived else bound.columns_of([attribute])[0]
        table = self._tables[join.parent] if join else bound.table
        column, sql = table.columns[name], row or f"{'p' if join else 't'}.{quote(name)}"
        sql = reader.value(reader.folded(sql, column) if derived and derived.folded else sql, column, is_typed=is_typed)
        if not join:
            return sql
        return f"(SELECT {sql} FROM {table.own_rows} AS p WHERE {_refers(join)})"

    def key_of(self, row: Row) -> list[Any]:
        return [row[at] for at in self._key_at]

    def keys_of(self, rows: Sequence[Row]) -> list[Row]:
        return list(zip(*([row[at] for row in rows] for at in self._key_at)))

    def key_terms(self, values: Sequence[str]) -> str:
        return ", ".join(map(self._term, self._key_fields, values))

    def page(self, after: Any) -> Page:
        """About a frame's worth, in key order if there is a key. Equal rows of a table with none come one by one."""
        reader, bound = self.reader, self.bound
        with reader.looking_at(bound.table):
            if bound.mapping.is_keyless:
                page = Page(*reader.stored_page(bound.table, f"{self._terms}, 1", after, self._size))
            else:
                page = self._page_by_key(after)
        self.fit_pages_to(page.rows)
        return page

    def pages(self) -> Iterator[list[Row]]:
        """All rows. Outside a transaction, each page has one of its own."""
        after = None
        while True:
            with self.reader.reading():
                rows, after = self.page(after)
            if rows:
                yield rows
            if after is None:
                return

    def _page_by_key(self, after: Row | None) -> Page:
        bound, key = self.bound, listed(self.bound.key, "t.")
        columns = [bound.table.columns[name] for name in bound.key]
        given = [self.reader.parameter(at, *pair) for at, pair in enumerate(zip(columns, after or ()), 1)]
        where = " AND ".join(f"t.{quote(name)} IS NOT NULL" for name in bound.key)
        if given:
            where += f" AND ({key}) > ({', '.join(sql for sql, _ in given)})"
        query = f"{self._select} WHERE {where} ORDER BY {key} LIMIT {self._size}"
        rows = self.reader.run(query, [value for _, value in given])
        return Page(rows, self.key_of(rows[-1]) if len(rows) == self._size else None)

    @property
    def page_size(self) -> int:
        return self._size

    def fit_pages_to(self, rows: Sequence[Row]) -> None:
        self._size = page_size(rows, self._size)

    def portions(self, keys: Sequence[Row]) -> list[Sequence[Row]]:
        """Each has about a page of rows, going by those that were read last."""
        return [keys[start : start + self._size] for start in range(0, len(keys), self._size)]

    def fetch(self, keys: Sequence[Row]) -> list[Row]:
        """At least the rows with these keys."""
        with self.reader.looking_at(self.bound.table):
            return _without_misfits(self._fetch, keys) if keys else []

    def referring(self, parent: "TableReader", join: Join, keys: Sequence[Row]) -> list[Row]:
        """The keys of this table's rows that refer to those of the parent."""
        terms = self.key_terms([f"t.{quote(name)}" for name in self.bound.key])
        parents = f"SELECT {listed(join.parent_columns, 't.')} FROM {parent.bound.rows} AS t WHERE"
        children = f"AS p JOIN {self.bound.rows} AS t ON {_refers(join)}"
        with self.reader.looking_at(self.bound.table):
            return [
                key
                for where, values in self.reader.matching(parent.bound, keys)
                for key in self.reader.run(f"SELECT {terms} FROM ({parents} {where}) {children}", values)
            ]

    def _fetch(self, keys: Sequence[Row]) -> list[Row]:
        with self.reader.attempting():
            return [
                row
                for where, values in self.reader.matching(self.bound, keys)
                for row in self.reader.run(f"{self._select} WHERE {where}{self._grouping}", values)
            ]


def _refers(join: Join) -> str:
    """The parent `p` stands first, so that its collation decides."""
    return " AND ".join(f"p.{quote(up)} = t.{quote(own)}" for own, up in zip(join.columns, join.parent_columns))


def _without_misfits(fetch: Callable[[Sequence[Row]], list[Row]], keys: Sequence[Row]) -> list[Row]:
    """No row has a key that its columns cannot hold."""
    parts = isolating(keys, fetch, (CastFailed, UnfitValue, UnicodeError), lambda key, error: [])
    return [row for rows in parts for row in rows]


def weight_of(rows: Sequence[Row]) -> int:
    """About their size in bytes."""
    return sum(len(value) if isinstance(value, str | bytes) else 8 for row in rows for value in row)


def page_size(rows: Sequence[Row], size: int) -> int:
    """The size of the next page, from a sample of this one."""
    sample = rows[:: len(rows) // 16 + 1]
    weight = weight_of(sample)
    return max(1, min(_LONGEST_PAGE, 8 * size, len(sample) * _PAGE_BYTES // max(weight, 1))) if rows else size
