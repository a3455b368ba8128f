"""Publishes tables: first the rows that are there, then each change.

One worker does both, and always reads a row as it is at that moment. So whichever read of a row comes last is the
newest, and an old page of the first copy cannot overtake a change.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from restante.connectors.capture import Capture
from restante.connectors.change_log import ChangeLog
from restante.connectors.schema import BoundTable, Table
from restante.connectors.sql_reader import SqlReader, TableReader
from restante.runtime.codec import Codec, Codecs
from restante.runtime.frames import Key
from restante.runtime.keys import digest, keys_of
from restante.runtime.logs import log
from restante.runtime.packing import pack, unpack_values
from restante.runtime.source import Pulled, States
from restante.runtime.target import Row
from restante.topology.classes import DELETED, Deletion
from restante.topology.errors import InvalidMessage, RestanteError
from restante.topology.lineage import Lineage
from restante.topology.tables import TableMapping

_CHANGES_A_ROUND = 1024
TRIGGERS_ADVICE = "A restart installs them and copies the table again."
Pairs = Iterator[tuple[Pulled, Any]]


def bind(reader: SqlReader, mappings: Mapping[str, TableMapping]) -> tuple[dict[str, TableReader], dict[str, Table]]:
    tables = reader.tables()
    bounds = {name: BoundTable(mapping, tables, reader.database).for_reading() for name, mapping in mappings.items()}
    return {name: TableReader(reader, bound, tables) for name, bound in bounds.items()}, tables


def tables_copied(cursor: bytes) -> int:
    """By a feed that has stored this cursor."""
    return sum(table["done"] for table in unpack_values(cursor)["copied"].values())


class TableFeed:
    def __init__(
        self, reader: SqlReader, capture: Capture, mappings: Mapping[str, TableMapping], codecs: Codecs
    ) -> None:
        depth = Lineage(codecs.app).depth
        self._reader = reader
        self._capture = capture
        self._log = ChangeLog(reader, capture.log, capture.log)
        self._mappings = {name: mappings[name] for name in sorted(mappings, key=depth)}
        self._codecs = codecs
        self._is_followed = any(mapping.is_followed for mapping in mappings.values())
        self._tables: dict[str, Table] = {}
        self._readers: dict[str, TableReader] = {}
        self._tokens: dict[str, int] = {}

    def _bind(self) -> None:
        """Inside a transaction: notices a column that was added, and a trigger that was dropped."""
        if (tables := self._reader.tables()) is self._tables:
            return
        self._readers, _ = bind(self._reader, self._mappings)
        if self._is_followed:
            installed = self._capture.installed()
            for table in self._readers.values():
                if not self._capture.triggers(table.bound).keys() <= installed:
                    raise RestanteError(
                        f"The capture triggers on {table.bound.table.name!r} are missing or out of date, so changes "
                        f"may go unseen. {TRIGGERS_ADVICE}"
                    )
            tokens = self._capture.tokens()
            self._tokens = {
                name: tokens.get(self._capture.label(table.bound), 0) for name, table in self._readers.items()
            }
        self._tables = tables

    def pull(self, cursor: dict[str, Any] | None) -> Pairs:
        if not self._is_followed:
            with self._reader.reading():  # so the copy is of one instant
                self._bind()
                yield from self._copy(cursor or {"copied": {}}, nullcontext)
            return
        self._reader.listen()
        state = cursor or {"copied": {}, "serial": self._log.position(), "taken": []}
        self._log.confirm(state["serial"], state["taken"])
        while True:
            with self._reader.reading():
                self._bind()
                self._log.check(state["serial"])
                taken = self._reader.run(
                    f"SELECT id, nonce, label FROM {self._capture.log} ORDER BY id LIMIT {_CHANGES_A_ROUND}"
                )
                changes = self._changes(taken, state)
            if taken:
                state.update(serial=state["serial"] + 1, taken=[row[:2] for row in taken])
                yield changes, state
                self._log.confirm(state["serial"], state["taken"])
            copied = False
            for pair in self._copy(state, self._reader.reading, one_page=True):
                copied = True
                yield pair
            if not copied and len(taken) < _CHANGES_A_ROUND:
                return

    def _progress(self, state: dict[str, Any], name: str) -> dict[str, Any]:
        """How far a table is copied. New fields or new triggers start its copy over."""
        stamp = [self._tokens.get(name, 0), digest(self._codecs[name].field_names)]
        progress: dict[str, Any] | None = state["copied"].get(name)
        if progress is None or progress["stamp"] != stamp:
            if progress and progress["stamp"][0] != stamp[0]:
                log.warning(
                    "%s is copied again, as its triggers are new. `restante verify` finds deletes they missed.", name
                )
            is_first = progress is None and self._mappings[name].starts_empty
            progress = state["copied"][name] = {"stamp": stamp, "after": None, "done": False, "is_first": is_first}
        return progress

    def _copy(self, state: dict[str, Any], reading: Any, *, one_page: bool = False) -> Pairs:
        for name, table in self._readers.items():
            progress = self._progress(state, name)
            while table.bound.mapping.is_copied and not progress["done"]:
                if table.bound.mapping.is_bag:  # it has no key to resume from
                    is_first, progress["is_first"] = progress["is_first"], False
                    with reading():
                        for rows in table.scan():
                            yield Pulled([(name, self._states(name, rows, is_first))]), state
                    rows = []
                else:
                    with reading():
                        self._bind()
                        rows = table.page(progress["after"])
                progress.update(after=table.key_of(rows[-1]) if rows else None, done=not rows)
                yield Pulled([(name, self._states(name, rows))] if rows else []), state
                if one_page:
                    return

    def _changes(self, taken: Sequence[Row], state: dict[str, Any]) -> Pulled:
        """Rows first, parents before children; then deletes, children before parents."""
        labels = {row[2] for row in taken}
        puts: list[tuple[str, States]] = []
        deletes: list[tuple[str, States]] = []
        for name, table in self._readers.items():
            if self._capture.label(table.bound) in labels:
                self._progress(state, name)["is_first"] = False
                keys = self._capture.changed_keys(table, self._tables, taken[-1][0])
                present, gone = self._current(name, list({repr(key): key for key in keys}.values()))
                puts.append((name, present))
                deletes.insert(0, (name, gone))
        return Pulled([pair for pair in puts + deletes if pair[1]])

    def _current(self, name: str, keys: Sequence[Row]) -> tuple[States, States]:
        table, codec = self._readers[name], self._codecs[name]
        if table.bound.mapping.is_bag:
            unlinked = [None] * len(table.bound.mapping.derived)
            rows: dict[str, Row] = {digest(key): (*key, *unlinked, 0) for key in keys}
            rows.update({own: row for row in table.fetch(keys) if (own := digest(table.key_of(row))) in rows})
            return self._states(name, list(rows.values())), {}
        present = self._states(name, table.fetch([key for key in keys if None not in key]))
        gone: States = {}
        for values in keys:
            try:
                (key,) = codec.keys_from_target([values])
                if key not in present:
                    gone[key] = Deletion(name, codec.typed_keys([key])[0])
            except InvalidMessage as error:
                present.setdefault(_rough_key(values), error)
        return present, gone

    def _states(self, name: str, rows: Sequence[Row], is_first: bool = False) -> States:
        if self._mappings[name].is_bag:
            width = len(self._mappings[name].stored)
            rows = [(*row[:-1], digest(row[:width]), row[-1], is_first) for row in rows]
        return _built(self._codecs[name], self._readers[name], rows) if rows else {}

    def keys(self, name: str) -> Iterator[Any]:
        """The snapshot of a table's class."""
        codec, after = self._codecs[name], None
        while not self._mappings[name].is_bag:
            with self._reader.reading():
                self._bind()
                rows = self._readers[name].page(after)
            if not rows:
                return
            after = self._readers[name].key_of(rows[-1])
            yield from codec.typed_keys(codec.keys_from_target(list(map(self._readers[name].key_of, rows))))

    def form(self, name: str, key: Any) -> Any:
        """The former of a table's class, for keys that `verify --repair` or an operator registers."""
        codec = self._codecs[name]
        if self._mappings[name].is_bag:
            raise InvalidMessage(
                f"{name} has no key to read a row by; use `restante verify --repair`, and discard this."
            )
        with nullcontext() if self._reader.is_in_transaction() else self._reader.reading():
            self._bind()
            present, _ = self._current(name, codec.key_rows(codec.keys([key])))
        made = present.get(codec.keys([key])[0], DELETED)
        if isinstance(made, Exception):
            raise made
        return made


def _built(codec: Codec, table: TableReader, rows: Sequence[Row]) -> States:
    """A row that does not fit its class fails alone."""
    try:
        columns = {
            name: field.from_key(list(column)) for (name, field), column in zip(codec.fields.items(), zip(*rows))
        }
        keys = keys_of(f"The key of {codec.name}", [columns[name] for name in codec.declared.key])
        return dict(zip(keys, codec.build(zip(*columns.values()))))
    except Exception as error:
        if len(rows) == 1:
            return {_rough_key(table.key_of(rows[0])): error}
        return _built(codec, table, rows[: len(rows) // 2]) | _built(codec, table, rows[len(rows) // 2 :])


def _rough_key(values: Row) -> Key:
    try:
        (key,) = keys_of("", [[value] for value in values])
        pack(key)
    except (InvalidMessage, ValueError):
        return ascii(list(values))[:200]
    return key
