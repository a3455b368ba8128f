"""Reads a source's tables on demand, for `restante resend`, registered keys, and parents that a receiver asks for."""

from collections.abc import Iterator, Sequence
from typing import Any

from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.reader import SqlReader
from restante.topology.classes import DELETED
from restante.topology.errors import InvalidMessage, TopologyError


class RowLookups:
    def __init__(self, reader: SqlReader, tables: SourceTables) -> None:
        self._reader = reader
        self._tables = tables

    def _readable(self, name: str) -> TableRows:
        """The table as it is now. The feed may not have noticed the latest migration yet."""
        if (
            not (rows := self._tables.readable.get(name))
            or self._reader.tables().get(rows.table.bound.table.name) != rows.table.bound.table
        ):
            readable, held = self._tables.bound()
            if name in held:
                raise TopologyError(held[name])
            return readable[name]
        return rows

    def keys(self, name: str) -> Iterator[Any]:
        """The snapshot of a table's class."""
        after, rows = None, self._readable(name)
        while not rows.mapping.is_keyless:
            with self._reader.reading():
                page, after = rows.table.page(after)
            yield from rows.codec.typed_keys(rows.codec.keys_from_target(rows.table.keys_of(page))) if page else ()
            if after is None:
                return

    def form(self, name: str, typed_keys: Sequence[Any]) -> list[Any]:
        """The `TableFormer` of a table's class. It reads about a page of rows."""
        if self._tables.mappings[name].is_keyless:
            raise InvalidMessage(
                f"{name} has no key to read a row by; use `restante verify --repair`, and discard this."
            )
        with self._reader.reading():
            rows = self._readable(name)
            keys = rows.codec.keys(typed_keys[: rows.table.page_size])
            current = rows.current(rows.codec.key_rows(keys))
        rows.table.fit_pages_to(current.rows)
        states = dict(rows.puts(current.rows).states).get(name, {})
        return [states.get(key, DELETED) for key in keys]
