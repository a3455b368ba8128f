"""The ledger's tables: stored entries with recent changes laid over them in memory.

The rules read and write them like dictionaries, where None means absent. Values are never changed in place. After each
step the store takes the changes, appends them to a journal, and now and then writes them out in key order.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Final, Generic, NamedTuple, Protocol, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_CACHED = 8192  # stored entries that a table keeps after reading them
_READ_AT_ONCE = 256


class _Unknown(enum.Enum):
    VALUE = enum.auto()


_UNKNOWN: Final = _Unknown.VALUE  # to memory, where None is known to be absent


class Stored(Protocol):
    """A table as of the last checkpoint, in plain msgpack values."""

    resident: int  # with at most this many entries it is read whole, so that looking for an absent key costs no read

    def get(self, key: object) -> object: ...
    def get_all(self, keys: Sequence[object]) -> Sequence[object]: ...
    def items(self, every: int = 1) -> Iterator[tuple[object, object]]: ...
    def __len__(self) -> int: ...


class Changes(NamedTuple):
    """Entries as they are stored. None removes one."""

    keys: Sequence[object]
    values: Sequence[object]


@dataclass(frozen=True)
class Format(Generic[K, V]):
    """Converts between a table's records and what is stored, many at a time."""

    read_keys: Callable[[Sequence[object]], list[K]]
    read_values: Callable[[Sequence[object]], list[V | None]]
    write_values: Callable[[list[V | None]], Sequence[object]] = lambda values: values


class Journaled(Protocol):
    """A table as the store sees it."""

    def in_memory(self) -> int: ...
    def replay(self, changes: Changes) -> None: ...
    def take_changes(self) -> Changes: ...
    def unstored(self) -> Changes: ...
    def begin_checkpoint(self) -> Changes: ...
    def end_checkpoint(self) -> None: ...


class ReadOnlyTable(Generic[K, V]):
    get: Callable[[K], V | None]

    def __init__(self, stored: Stored, format_: Format[K, V]) -> None:
        self._stored = stored
        self._format = format_
        self._load()

    def _load(self) -> None:
        self._resident = dict(self._stored_items()) if len(self._stored) <= self._stored.resident else None
        self._entries: dict[K, V | None] = dict(self._resident or {})
        self._cache: dict[K, V | None] = {}
        self.get = self._get_through if self._resident is None else self._entries.get

    def _stored_items(self, every: int = 1) -> Iterator[tuple[K, V]]:
        pairs = self._stored.items(every)
        while some := list(islice(pairs, _READ_AT_ONCE)):
            keys, values = zip(*some)
            for key, value in zip(self._format.read_keys(keys), self._format.read_values(values)):
                if value is not None:
                    yield key, value

    def _get_through(self, key: K) -> V | None:
        value = self._entries.get(key, _UNKNOWN)
        if value is _UNKNOWN and (value := self._cache.get(key, _UNKNOWN)) is _UNKNOWN:
            if len(self._cache) > _CACHED:
                self._cache = {}
            value = None
            if (stored := self._stored.get(key)) is not None:
                (value,) = self._format.read_values([stored])
            self._cache[key] = value
        return value

    def require(self, key: K) -> V:
        """For a key that another record promises."""
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def require_all(self, keys: Sequence[K]) -> list[V]:
        values = [value for value in map(self.get, keys) if value is not None]
        return values if len(values) == len(keys) else list(map(self.require, keys))

    def read_ahead(self, keys: Iterable[K]) -> Callable[[K], V | None]:
        """A quicker `get` for these keys, which does not see later changes."""
        if self._resident is not None:
            return self.get
        distinct = set(keys)
        unchanged = list(filterfalse(self._entries.__contains__, distinct))
        self._cache = dict(zip(unchanged, self._format.read_values(self._stored.get_all(unchanged))))
        return (self._cache | {key: self._entries[key] for key in distinct.difference(unchanged)}).get

    def items(self, every: int = 1) -> Iterator[tuple[K, V]]:
        """All entries, or a sample of one in `every`."""
        yield from [(key, value) for key, value in self._entries.items() if value is not None][::every]
        if self._resident is None:
            yield from ((key, value) for key, value in self._stored_items(every) if key not in self._entries)


class Table(ReadOnlyTable[K, V]):
    def __init__(self, stored: Stored, format_: Format[K, V]) -> None:
        super().__init__(stored, format_)
        self._changes: dict[K, V | None] = {}
        self._newer: dict[K, V | None] | None = None  # than the checkpoint that is being written

    def put(self, key: K, value: V | None) -> None:
        self._entries[key] = self._changes[key] = value

    def put_all(self, entries: Mapping[K, V | None]) -> None:
        self._entries.update(entries)
        self._changes.update(entries)

    def remove_all(self, keys: Sequence[K]) -> None:
        """Each must be there."""
        self._changes.update(dict.fromkeys(keys))
        self._hide(keys)

    def _hide(self, keys: Sequence[K]) -> None:
        """Only an entry that is stored, or about to be, needs a None to hide it."""
        if self._resident is not None:
            for key in keys:
                del self._entries[key]
        elif self._newer is not None:
            self._entries.update(dict.fromkeys(keys))
        else:
            for key, stored in zip(keys, self._stored.get_all(keys)):
                if stored is None:
                    del self._entries[key]
                else:
                    self._entries[key] = None

    def in_memory(self) -> int:
        return len(self._entries)

    def replay(self, changes: Changes) -> None:
        """For a record of the journal."""
        self._entries.update(zip(self._format.read_keys(changes.keys), self._format.read_values(changes.values)))

    def _as_stored(self, entries: Mapping[K, V | None]) -> Changes:
        return Changes(list(entries), self._format.write_values(list(entries.values())))

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        if self._newer is not None:
            self._newer.update(changes)
        return self._as_stored(changes)

    def unstored(self) -> Changes:
        """All that differs from the stored table."""
        if (resident := self._resident) is None:
            return self._as_stored(self._entries)
        changed = {key: value for key, value in self._entries.items() if value is not resident.get(key)}
        return self._as_stored(changed | dict.fromkeys(filterfalse(self._entries.__contains__, resident)))

    def begin_checkpoint(self) -> Changes:
        self._newer = {}
        return self.unstored()

    def end_checkpoint(self) -> None:
        """Forgets the changes that it has stored."""
        newer, self._newer = self._newer or {}, None
        self._load()
        self._entries.update(newer)
        self._hide([key for key, value in newer.items() if value is None])
