"""Finds the files that were renamed out of their pattern, as a rotated log is, before their last rows were read."""

import gzip
import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from restante.connectors.folders import watching
from restante.connectors.folders.versions import Content, Version
from restante.connectors.folders.watching import Found, Stamp
from restante.topology.files import Drop

# As in orders.csv.1, orders.csv-20270131 and orders-20270131.csv.
_NUMBERED = re.compile(r"(.*[^\d./_-])[.-]\d[\d._-]*(\.[a-zA-Z]+)?")
_PACKED = ".gz"
_BLOCK = 2**20


def first_name(name: str) -> str | None:
    """What a file was called before rotation gave it a number or a date."""
    return "".join(match.groups("")) if (match := _NUMBERED.fullmatch(name.removesuffix(_PACKED))) else None


def is_packed(name: str) -> bool:
    return name.endswith(_PACKED) and bool(first_name(name))


class Rotated(NamedTuple):
    name: str
    log: str  # the name that it had
    digest: str
    is_listed: bool


class Rotations:
    def __init__(self) -> None:
        self._contents: dict[Stamp, Content] = {}
        self._listed_inodes: set[int] = set()
        self._names_in = cache(_names_by_inode)

    def outside(self, drops: Sequence[Drop], listed: Sequence[Found]) -> list[Rotated]:
        """The numbered files that are packed or not listed, and that may have rows of their own."""
        self._listed_inodes = {file.stamp.inode for file in listed}
        self._names_in.cache_clear()
        known, self._contents, found = self._contents, {}, []
        numbered, _ = watching.listing(
            [replace(drop, pattern=each) for drop in drops for each in _numbered(drop.pattern)]
        )
        packed = [file for file in listed if is_packed(file.name)]
        for file in [*packed, *(file for file in numbered if file.stamp.inode not in self._listed_inodes)]:
            if log := first_name(file.name):
                with suppress(FileNotFoundError):
                    content = self._contents[file.stamp] = known.get(file.stamp) or _content_of(file)
                    # If the log itself begins with all of it, it is empty, a header or a copy.
                    if not _begins_with(file.drop.home / log, content.size, content.digest):
                        found.append(Rotated(file.name, log, content.digest, file.stamp.inode in self._listed_inodes))
        return found

    def left_behind(self, file: Found, last: Version | None) -> str | None:
        """The name outside the pattern, of any form, that this file's last version has now, if that has grown."""
        if not last or (inode := Stamp(*last.stamp).inode) in self._listed_inodes:
            return None
        # A new file may have got the inode. Where no row can tell the two apart, the name has to.
        if (name := self._names_in(file.path.parent).get(inode)) and (last.rows or name.startswith(file.path.stem)):
            other = file.path.with_name(name)
            if other.is_file() and other.stat().st_size > last.size and _begins_with(other, last.size, last.digest):
                return os.path.join(os.path.dirname(file.name), name)
        return None


def _numbered(pattern: str) -> list[str]:
    stem, suffix = os.path.splitext(pattern)
    return [f"{pattern}[.-][0-9]*", f"{stem}[.-][0-9]*{suffix}", f"{stem}[.-][0-9]*{suffix}{_PACKED}"]


def _content_of(file: Found) -> Content:
    """One that cannot be read gets a digest that no content has."""
    try:
        with gzip.open(file.path) if is_packed(file.name) else file.path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
            return Content(content.tell(), digest)
    except FileNotFoundError:
        raise
    except (OSError, EOFError, zlib.error):
        return Content(0, f"{file.stamp.inode} {file.stamp.size} {file.stamp.modified_ns}")


def _names_by_inode(folder: Path) -> dict[int, str]:
    with os.scandir(folder) as entries:
        return {entry.inode(): entry.name for entry in entries}


def _begins_with(path: Path, size: int, digest: str) -> bool:
    own = hashlib.sha256()
    with suppress(OSError), path.open("rb") as content:
        while block := content.read(min(_BLOCK, size - content.tell())):
            own.update(block)
    return own.hexdigest() == digest
