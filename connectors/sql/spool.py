"""A list of pages that goes to a temporary file when it grows large."""

import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, Generic, TypeVar, cast

T = TypeVar("T")
_BYTES_IN_MEMORY = 16 * 2**20


def private_file() -> IO[bytes]:
    """Unless the user has chosen a folder, it is in /var/tmp, because /tmp may be held in memory."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK | os.X_OK)
    return tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)


class Spool(Generic[T]):
    """Pages are filed under a name, and can be read any number of times."""

    def __init__(self) -> None:
        self._pages: dict[str, list[bytes | int]] = {}  # each pickled, or its offset in the file
        self._sizes = Counter[str]()
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._pages)

    def size(self, name: str) -> int:
        """In bytes, as pickled."""
        return self._sizes[name]

    def add(self, page: T, name: str = "") -> None:
        data, pages = pickle.dumps(page), self._pages.setdefault(name, [])
        self._sizes[name] += len(data)
        if self._bytes + len(data) <= _BYTES_IN_MEMORY:
            self._bytes += len(data)
            pages.append(data)
            return
        self._file = self._file or private_file()
        pages.append(self._file.seek(0, os.SEEK_END))
        self._file.write(data)

    def _load(self, page: bytes | int) -> T:
        if isinstance(page, bytes):
            return cast(T, pickle.loads(page))
        assert self._file
        self._file.seek(page)
        return cast(T, pickle.load(self._file))

    def pages(self, name: str = "") -> Iterator[T]:
        return map(self._load, self._pages.get(name, ()))

    def take(self, name: str) -> Iterator[T]:
        """Removes the pages, so that others may be added while these are read."""
        pages = self.pages(name)
        self.forget(name)
        return pages

    def forget(self, name: str) -> None:
        self._pages.pop(name, None)
        del self._sizes[name]

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self._pages, self._sizes, self._bytes, self._file = {}, Counter(), 0, None
