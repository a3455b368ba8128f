"""Finds a file that was renamed out of its pattern, as a rotated log is, before its last rows were read."""

import hashlib
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from restante.connectors.folders.versions import Version
from restante.connectors.folders.watching import Found, Stamp

_BLOCK = 2**20


def left_behind(file: Found, last: Version, listed_inodes: Container[int]) -> str | None:
    """The name in the same folder that the last version of this file has now, if that has grown."""
    if (inode := Stamp(*last.stamp).inode) in listed_inodes:
        return None
    with os.scandir(file.path.parent) as entries:
        other = next((entry for entry in entries if entry.inode() == inode), None)
    # A new file may have got the inode. Where no row can tell the two apart, the name has to.
    if other and (last.rows or other.name.startswith(file.path.stem)):
        with suppress(FileNotFoundError):
            if other.is_file() and other.stat().st_size > last.size and _begins_with(Path(other), last):
                return os.path.join(os.path.dirname(file.name), other.name)
    return None


def _begins_with(path: Path, version: Version) -> bool:
    digest = hashlib.sha256()
    with path.open("rb") as content:
        while block := content.read(min(_BLOCK, version.size - content.tell())):
            digest.update(block)
    return digest.hexdigest() == version.digest
