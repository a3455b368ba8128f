"""Finds the files that were renamed out of their pattern, as a rotated log is, before their last rows were read."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from restante.connectors.folders import copies, watching
from restante.connectors.folders.versions import Version
from restante.connectors.folders.watching import Found, Stamp
from restante.topology.files import Drop

_NUMBERED = re.compile(r"(.*[^\d./_-])[.-]\d[\d._-]*")  # as in orders.csv.1 and orders.csv-20270131
_BLOCK = 2**20


def first_name(name: str) -> str | None:
    """What a file was called before rotation gave it a number or a date."""
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


class Rotations:
    def __init__(self, was_read: Callable[[str], bool]) -> None:
        """`was_read` takes the digest of a file's content."""
        self._was_read = was_read
        self._digests: dict[Stamp, str | None] = {}
        self._listed_inodes: set[int] = set()
        self._names_in = cache(_names_by_inode)
        self.unread: dict[str, str] = {}  # by a name in the pattern, one that it was rotated to

    def update(self, drops: Sequence[Drop], listed: Sequence[Found]) -> None:
        self._listed_inodes = {file.stamp.inode for file in listed}
        self._names_in.cache_clear()
        numbered, _ = watching.listing([replace(drop, pattern=f"{drop.pattern}[.-][0-9]*") for drop in drops])
        outside = [file for file in numbered if file.stamp.inode not in self._listed_inodes]
        self.unread = dict(self._unread_among(outside))

    def _unread_among(self, files: Sequence[Found]) -> Iterator[tuple[str, str]]:
        known, self._digests = self._digests, {}
        for file in files:
            with suppress(OSError):
                if name := first_name(file.name):
                    digest = self._digests[file.stamp] = known.get(file.stamp) or copies.digest_of(file.path)
                    # If the log itself begins with all of it, it is empty, a header or a copy.
                    if digest and not self._was_read(digest):
                        if not _begins_with(file.drop.home / name, file.stamp.size, digest):
                            yield name, file.name

    def left_behind(self, file: Found, last: Version | None) -> str | None:
        """A file outside the pattern with rows that come before this one's. Under any name, its inode tells."""
        if file.name in self.unread or not last or (inode := Stamp(*last.stamp).inode) in self._listed_inodes:
            return self.unread.get(file.name)
        # A new file may have got the inode. Where no row can tell the two apart, the name has to.
        if (name := self._names_in(file.path.parent).get(inode)) and (last.rows or name.startswith(file.path.stem)):
            other = file.path.with_name(name)
            if other.is_file() and other.stat().st_size > last.size and _begins_with(other, last.size, last.digest):
                return os.path.join(os.path.dirname(file.name), name)
        return None


def _names_by_inode(folder: Path) -> dict[int, str]:
    with os.scandir(folder) as entries:
        return {entry.inode(): entry.name for entry in entries}


def _begins_with(path: Path, size: int, digest: str) -> bool:
    own = hashlib.sha256()
    with suppress(FileNotFoundError), path.open("rb") as content:
        while block := content.read(min(_BLOCK, size - content.tell())):
            own.update(block)
    return own.hexdigest() == digest
