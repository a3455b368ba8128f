"""The ledger's tables: stored entries with recent changes laid over them in memory.

The rules read and write them like dictionaries, where None means absent. Values are never changed in place. After each
step the store takes the changes, appends them to a journal, and now and then writes them out in key order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, repeat
from typing import Any, Generic, Protocol, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_UNKNOWN: Any = object()
_CACHED = 8192  # stored entries that a table keeps after reading them


class Stored(Protocol):
    """A table as of the last checkpoint."""

    def get(self, key: Any) -> Any: ...
    def get_all(self, keys: Sequence[Any]) -> list[Any]: ...
    def items(self, every: int = 1) -> Iterator[tuple[Any, Any]]: ...
    def __len__(self) -> int: ...


class Table(Generic[K, V]):
    get: Callable[[K], V | None]

    def __init__(self, stored: Stored, resident: int) -> None:
        """A table of at most `resident` entries is read whole, so that looking for an absent key costs no read."""
        self._stored = stored
        self._resident = resident
        self._changes: dict[K, V | None] = {}
        self._newer: dict[K, V | None] | None = None  # than the checkpoint that is being written
        self._load()

    def _load(self) -> None:
        self._base = dict(self._stored.items()) if len(self._stored) <= self._resident else None
        self.entries: dict[K, V | None] = dict(self._base or {})
        self._cache: dict[K, V | None] = {}
        self.get = self._get_through if self._base is None else self.entries.get

    def _get_through(self, key: K) -> V | None:
        value = self.entries.get(key, _UNKNOWN)
        if value is _UNKNOWN and (value := self._cache.get(key, _UNKNOWN)) is _UNKNOWN:
            if len(self._cache) > _CACHED:
                self._cache = {}
            value = self._cache[key] = self._stored.get(key)
        return value

    def read_ahead(self, keys: Iterable[K]) -> Callable[[K], V | None]:
        """A quicker `get` for these keys, which does not see later changes."""
        if self._base is not None:
            return self.get
        distinct = set(keys)
        unchanged = list(filterfalse(self.entries.__contains__, distinct))
        self._cache = dict(zip(unchanged, self._stored.get_all(unchanged)))
        return (self._cache | {key: self.entries[key] for key in distinct.difference(unchanged)}).get

    def put(self, key: K, value: V | None) -> None:
        self.entries[key] = self._changes[key] = value

    def put_all(self, entries: dict[K, Any]) -> None:
        self.entries.update(entries)
        self._changes.update(entries)

    def remove_all(self, keys: Sequence[K]) -> None:
        """Each must be there."""
        self._changes.update(dict.fromkeys(keys))
        self._hide(keys)

    def _hide(self, keys: Sequence[K]) -> None:
        """Only an entry that is stored, or about to be, needs a None in its place."""
        if self._base is not None:
            for key in keys:
                del self.entries[key]
        elif self._newer is not None:
            self.entries.update(dict.fromkeys(keys))
        else:
            for key, stored in zip(keys, self._stored.get_all(keys)):
                if stored is None:
                    del self.entries[key]
                else:
                    self.entries[key] = None

    def items(self, every: int = 1) -> Iterator[tuple[K, V]]:
        """All entries, or a sample of one in `every`."""
        yield from [(key, value) for key, value in self.entries.items() if value is not None][::every]
        if self._base is None:
            yield from ((key, value) for key, value in self._stored.items(every) if key not in self.entries)

    def take_changes(self) -> tuple[list[K], list[V | None]]:
        changes, self._changes = self._changes, {}
        if self._newer is not None:
            self._newer.update(changes)
        return list(changes), list(changes.values())

    def begin_checkpoint(self) -> Iterator[tuple[K, V | None]]:
        self._newer = {}
        return self.unstored()

    def unstored(self) -> Iterator[tuple[K, V | None]]:
        """All that differs from the stored table, as it is now."""
        base = self._base
        entries = zip(list(self.entries), list(self.entries.values()))
        if base is None:
            return entries
        changed = ((key, value) for key, value in entries if value is not base.get(key))
        return chain(changed, zip(list(filterfalse(self.entries.__contains__, base)), repeat(None)))

    def end_checkpoint(self) -> None:
        """Forgets the changes that it has stored."""
        newer, self._newer = self._newer or {}, None
        self._load()
        self.entries.update(newer)
        self._hide([key for key, value in newer.items() if value is None])


class Queues:
    """Any number of first-in, first-out queues of pages. Only the ends of each stay in memory."""

    def __init__(self, pages: Table[Any, Any], ends: dict[Any, tuple[int, int]]) -> None:
        self._pages = pages
        self.ends = ends  # by name; a queue that is empty has none

    def push(self, name: Any, page: Any, *, front: bool = False) -> None:
        first, end = self.ends.get(name, (0, 0))
        self._pages.put((name, first - 1 if front else end), page)
        self.ends[name] = (first - 1, end) if front else (first, end + 1)

    def peek(self, name: Any, at: int = 0) -> Any:
        return self._pages.get((name, self.ends[name][0] + at))

    def pop(self, name: Any) -> Any:
        page = self.peek(name)
        first, end = self.ends.pop(name)
        self._pages.put((name, first), None)
        if first + 1 < end:
            self.ends[name] = (first + 1, end)
        return page

    def length(self, name: Any) -> int:
        first, end = self.ends.get(name, (0, 0))
        return end - first
