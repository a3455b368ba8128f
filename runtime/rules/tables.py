"""The ledger's tables: stored entries with recent changes laid over them in memory.

The rules read and write them like dictionaries, where None means absent. Values are never changed in place. After each
step the store takes the changes, appends them to a journal, and now and then writes them out in key order.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_UNKNOWN: Any = object()


class Stored(Protocol):
    """A table as of the last checkpoint."""

    def get(self, key: Any) -> Any: ...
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
        self._read = lru_cache(maxsize=2**14)(self._stored.get)
        self.get = self._get_through if self._base is None else self.entries.get

    def _get_through(self, key: K) -> V | None:
        value = self.entries.get(key, _UNKNOWN)
        return self._read(key) if value is _UNKNOWN else value

    def put(self, key: K, value: V | None) -> None:
        self.entries[key] = self._changes[key] = value

    def put_all(self, entries: dict[K, Any]) -> None:
        self.entries.update(entries)
        self._changes.update(entries)

    def remove_all(self, keys: Sequence[K]) -> None:
        """Each must be there."""
        self._changes.update(gone := dict.fromkeys(keys))
        if self._base is None:
            self.entries.update(gone)
        else:
            for key in keys:
                del self.entries[key]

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

    def begin_checkpoint(self) -> dict[K, V | None]:
        """All that differs from the last one."""
        self._newer, base = {}, self._base
        if not base:
            return {key: value for key, value in self.entries.items() if value is not None or base is None}
        changed = {key: value for key, value in self.entries.items() if value is not base.get(key)}
        return changed | dict.fromkeys(base.keys() - self.entries.keys())

    def end_checkpoint(self) -> None:
        """Forgets the changes that it has stored."""
        self._load()
        self.entries.update(self._newer or {})
        self._newer = None


class Queues:
    """Any number of first-in, first-out queues of pages. Only the ends of each stay in memory."""

    def __init__(self, pages: Table[Any, Any], ends: dict[Any, tuple[int, int]]) -> None:
        self._pages = pages
        self.ends = ends  # by name; a queue that is empty has none

    def push(self, name: Any, page: Any, *, front: bool = False) -> None:
        first, end = self.ends.get(name, (0, 0))
        self._pages.put((name, first - 1 if front else end), page)
        self.ends[name] = (first - 1, end) if front else (first, end + 1)

    def peek(self, name: Any) -> Any:
        return self._pages.get((name, self.ends[name][0]))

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
