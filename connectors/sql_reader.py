"""Reads a database: its schema, its rows a page at a time, and the logs that Restante keeps in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from restante.connectors.schema import BoundTable, Column, Table, listed
from restante.runtime.sql_outbox import POSITIONS
from restante.runtime.target import Row
from restante.topology.databases import Database, quote
from restante.topology.tables import BAG_FIELDS

_PAGE_BYTES = 2**20
_LONGEST_PAGE = 4096


class SqlReader:
    """What differs between databases is in the methods that raise NotImplementedError."""

    poll_seconds: float
    begin_reading: str
    begin_writing: str

    def __init__(self, database: Database) -> None:
        self.database = database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next use connects again."""
        raise NotImplementedError

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Parameters are $1, $2 and so on. Raises Unavailable for an outage, and UsageError for a wrong URL."""
        raise NotImplementedError

    def stream(self, sql: str) -> Iterator[list[Any]]:
        """Pages of a query's rows, inside `reading`."""
        raise NotImplementedError

    def tables(self) -> dict[str, Table]:
        """The same object for as long as the schema stays the same."""
        raise NotImplementedError

    def left_out(self) -> list[str]:
        """What a copy of the tables does not bring along, such as views."""
        raise NotImplementedError

    def sequences(self) -> dict[tuple[str, str], int]:
        """The last id given out, by table and column."""
        raise NotImplementedError

    def advance_sequences(self, tables: Sequence[str], lasts: dict[tuple[str, str], int]) -> None:
        """Moves these tables' sequences past both their rows and the ids that a source has given out."""
        raise NotImplementedError

    def is_in_transaction(self) -> bool:
        raise NotImplementedError

    def outbox_schema(self) -> str:
        """Where the URL leads now, in a database that has schemas."""
        return ""

    def check_other_outboxes(self, reader: str, position: str) -> None:
        """Raises if the same URL may have led a publisher to an outbox that nobody reads."""

    def has_table(self, name: str) -> bool:
        raise NotImplementedError

    def identity(self) -> object:
        """Equal for two URLs of the same tables."""
        raise NotImplementedError

    def value(self, sql: str, column: Column, *, is_typed: bool) -> str:
        """How to select a column: for a field of a fixed type, or as the database has it."""
        raise NotImplementedError

    def folded(self, sql: str, column: Column) -> str:
        raise NotImplementedError

    def parameter(self, number: int, column: Column) -> str:
        raise NotImplementedError

    def bound_value(self, value: Any) -> Any:
        raise NotImplementedError

    def exactly(self, sql: str, column: Column) -> list[str]:
        """Terms that are all equal only for identical values."""
        raise NotImplementedError

    def matching(self, bound: BoundTable, keys: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
        """Conditions on `t`, with their parameters, that together select at least the rows with these keys."""
        raise NotImplementedError

    def watched(self) -> list[int]:
        return []

    def has_news(self) -> bool:
        return False

    def listen(self) -> None:
        """Asks to hear of commits, where the database can tell."""

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self.run(begin)
        try:
            yield
        except BaseException:
            self.close()
            raise
        self.run("COMMIT")

    def reading(self) -> Any:
        """All that is read inside is of one instant."""
        return self._transaction(self.begin_reading)

    def writing(self) -> Any:
        return self._transaction(self.begin_writing)

    def is_empty(self, table: str) -> bool:
        return not self.run(f"SELECT 1 FROM {quote(table)} LIMIT 1")

    def count(self, table: str) -> int:
        return int(self.run(f"SELECT count(*) FROM {quote(table)}")[0][0])

    def has_nulls(self, table: Table, columns: Sequence[str]) -> bool:
        tests = [f"{quote(name)} IS NULL" for name in columns if table.columns[name].nullable]
        return bool(tests and self.run(f"SELECT 1 FROM {quote(table.name)} WHERE {' OR '.join(tests)} LIMIT 1"))

    def position(self, name: str) -> int | None:
        rows = self.run(f"SELECT value FROM {POSITIONS} WHERE name = $1", [name])
        return rows[0][0] if rows else None

    def set_position(self, name: str, value: int) -> None:
        self.run(f"INSERT INTO {POSITIONS} VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2", [name, value])


class TableReader:
    """Selects the fields of a mapping, in their order. For a table with no key, its distinct rows and their counts."""

    def __init__(self, reader: SqlReader, bound: BoundTable, tables: dict[str, Table]) -> None:
        self._reader = reader
        self.bound = bound
        mapping, table = bound.mapping, bound.table
        attributes = [name for name in mapping.message_class.fields if not (mapping.is_bag and name in BAG_FIELDS)]
        self._key_fields = mapping.stored if mapping.is_bag else mapping.message_class.key
        self._key_at = [attributes.index(attribute) for attribute in self._key_fields]
        terms = [self.term(attribute, tables) for attribute in attributes]
        self._grouping = ""
        if mapping.is_bag:
            exact = [term for name in bound.columns for term in reader.exactly(f"t.{quote(name)}", table.columns[name])]
            terms = [f"{term} AS f{at}" for at, term in enumerate(terms)] + [
                f"{term} AS g{at}" for at, term in enumerate(exact)
            ]
            fields = ", ".join(f"f{at}" for at in range(len(attributes)))
            self._select = f"SELECT {fields}, count(*) FROM (SELECT {', '.join(terms)} FROM {quote(table.name)} AS t"
            self._grouping = f") AS each GROUP BY {fields}" + "".join(f", g{at}" for at in range(len(exact)))
        else:
            self._select = f"SELECT {', '.join(terms)} FROM {quote(table.name)} AS t"
        self._size = 64

    def term(self, attribute: str, tables: dict[str, Table], row: str | None = None) -> str:
        """SQL for a field of `t`, or for the value `row` of its column."""
        reader, bound = self._reader, self.bound
        is_typed = Any not in bound.mapping.message_class.fields[attribute].kinds
        derived = bound.mapping.derived.get(attribute)
        join = derived and derived.join
        name = derived.column if derived else bound.columns_of([attribute])[0]
        column = (tables[join.parent] if join else bound.table).columns[name]
        sql = row or f"{'p' if join else 't'}.{quote(name)}"
        sql = reader.value(reader.folded(sql, column) if derived and derived.folded else sql, column, is_typed=is_typed)
        if not join:
            return sql
        match = " AND ".join(f"p.{quote(up)} = t.{quote(own)}" for own, up in zip(join.columns, join.parent_columns))
        return f"(SELECT {sql} FROM {quote(join.parent)} AS p WHERE {match})"

    def key_of(self, row: Row) -> list[Any]:
        return [row[at] for at in self._key_at]

    def key_terms(self, tables: dict[str, Table], values: Sequence[str]) -> list[str]:
        return [self.term(attribute, tables, value) for attribute, value in zip(self._key_fields, values)]

    def page(self, after: Row | None) -> list[Row]:
        """The next rows in key order, about a frame's worth."""
        reader, bound = self._reader, self.bound
        key, where = listed(bound.key, "t."), ""
        if after is not None:
            bounds = ", ".join(reader.parameter(at + 1, bound.table.columns[name]) for at, name in enumerate(bound.key))
            where = f" WHERE ({key}) > ({bounds})"
        else:
            where = " WHERE " + " AND ".join(f"t.{quote(name)} IS NOT NULL" for name in bound.key)
        rows = reader.run(
            f"{self._select}{where} ORDER BY {key} LIMIT {self._size}", list(map(reader.bound_value, after or ()))
        )
        self._size = page_size(rows, self._size)
        return rows

    def scan(self) -> Iterator[list[Row]]:
        return self._reader.stream(self._select + self._grouping)

    def fetch(self, keys: Sequence[Row]) -> list[Row]:
        conditions = self._reader.matching(self.bound, keys)
        return [
            row
            for where, values in conditions
            for row in self._reader.run(f"{self._select} WHERE {where}{self._grouping}", values)
        ]


def page_size(rows: Sequence[Row], size: int) -> int:
    """The size of the next page, from a sample of this one."""
    sample = rows[:: len(rows) // 16 + 1]
    weight = sum(len(value) if isinstance(value, str | bytes) else 8 for row in sample for value in row)
    return max(1, min(_LONGEST_PAGE, 8 * size, len(sample) * _PAGE_BYTES // max(weight, 1))) if rows else size
