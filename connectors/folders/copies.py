"""A file is read from a copy in the data folder, so its sender may replace or remove it at any time."""

import hashlib
import os
from pathlib import Path

from restante.connectors.folders.versions import Content, Version
from restante.connectors.folders.watching import Found, Stamp
from restante.runtime.store import disk

_BLOCK = 2**20


def take(file: Found, copy: Path, last: Version | None) -> Content | None:
    """Copies the file durably. Returns None if it has changed since it was listed."""
    digest, extends, continues = hashlib.sha256(), False, False
    copy.parent.mkdir(mode=0o700, exist_ok=True)
    with file.path.open("rb") as source, copy.open("wb") as target:
        for end in (min(last.size, file.stamp.size) if last else 0, file.stamp.size):
            while block := source.read(min(_BLOCK, end - source.tell())):
                digest.update(block)
                target.write(block)
            if last and 0 < end == last.size < file.stamp.size and digest.hexdigest() == last.digest:
                around = os.pread(source.fileno(), 4, max(0, end - 2))  # two bytes a side, for UTF-16
                sides = around[:2].rstrip(b"\0")[-1:] + around[2:].lstrip(b"\0")[:1]
                extends, continues = True, not (b"\n" in sides or b"\r" in sides)
        if Stamp.of(os.fstat(source.fileno())) != file.stamp:
            return None
        target.flush()
        os.fsync(target.fileno())
    disk.sync_folders(copy)
    return Content(file.stamp.size, digest.hexdigest(), extends, continues)


def digest_of(copy: Path) -> str | None:
    try:
        with copy.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except FileNotFoundError:
        return None
