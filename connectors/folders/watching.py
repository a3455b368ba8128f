"""Lists the files of drop folders, and tells when their writers have finished."""

import glob
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from restante.topology.files import Drop

_TEMPORARY_STARTS = (".", "~")
_TEMPORARY_ENDS = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".swp", "~")
_OPEN_LINE_FACTOR = 6


class Stamp(NamedTuple):
    """Changes whenever a file's content may have."""

    modified_ns: int
    changed_ns: int
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)


class Found(NamedTuple):
    name: str  # as the pattern spells it
    stamp: Stamp
    drop: Drop

    @property
    def path(self) -> Path:
        return self.drop.home / self.name


def listing(drops: Sequence[Drop]) -> tuple[list[Found], list[str]]:
    """The files, oldest first, and the problems of folders. A file belongs to the first pattern that matches it."""
    found: dict[str, Found] = {}
    problems = []
    for drop in drops:
        fixed = takewhile(lambda part: glob.escape(part) == part, Path(drop.pattern).parent.parts)
        try:
            os.scandir(folder := drop.home.joinpath(*fixed)).close()  # glob would take it for empty
        except OSError as error:
            problems.append(f"The folder {folder} cannot be read: {error.strerror}. Make it, or correct files().")
        for name in filter(lambda name: not _is_temporary(name, drop), _matches(drop)):
            try:
                if stat.S_ISREG((status := os.stat(os.path.join(drop.home, name))).st_mode):
                    found.setdefault(name, Found(name, Stamp.of(status), drop))
            except FileNotFoundError:
                continue
            except OSError as error:
                problems.append(f"{name} cannot be read: {error.strerror}.")
    return sorted(found.values(), key=lambda each: (each.stamp.modified_ns, each.name)), problems


def _matches(drop: Drop) -> Iterator[str]:
    return map(os.path.normpath, glob.iglob(drop.pattern, root_dir=drop.home, recursive=True))


def _is_temporary(name: str, drop: Drop) -> bool:
    own = os.path.basename(name)
    is_marker = bool(drop.marker and own.endswith(drop.marker))
    return is_marker or own.startswith(_TEMPORARY_STARTS) or own.lower().endswith(_TEMPORARY_ENDS)


def quiet_seconds(file: Found) -> float:
    """How long the file has to stay as it is. A writer that stalls most likely does so in the middle of a line."""
    if file.drop.marker:
        return 0
    return file.drop.settle * (_OPEN_LINE_FACTOR if ends_in_a_line(file.path, file) or not file.stamp.size else 1)


def ends_in_a_line(path: Path, file: Found) -> bool:
    """Whether the last row of the file, or of its copy, may be cut off. JSON and a workbook show that by themselves."""
    with suppress(OSError), path.open("rb") as content:
        start = content.read(4)
        content.seek(max(0, file.stamp.size - 2))
        end = content.read(2).rstrip(b"\0")
        is_json_end = end.endswith((b"}", b"]")) and file.path.suffix.lower() not in (".csv", ".tsv")
        return bool(start) and not (end.endswith((b"\n", b"\r")) or is_json_end or start == b"PK\x03\x04")
    return False


def unfinished(file: Found, writers: Callable[[], Mapping[str, str]]) -> str | None:
    """What shows that the file's writer has not finished, if anything does."""
    if marker := file.drop.marker:
        with suppress(OSError):
            if os.stat(f"{file.path}{marker}").st_mtime_ns >= file.stamp.modified_ns:
                return None
        return f"{file.name}{marker} is missing, or older than it"
    writer = writers().get(os.path.realpath(file.path))
    return writer and f"process {writer} has it open for writing"


def open_for_writing() -> dict[str, str]:
    """The id of a process that is writing, by path. Only Linux shows these, and only for this user's processes."""
    writers = {}
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if (path := os.readlink(link)).startswith("/") and os.lstat(link).st_mode & stat.S_IWUSR:
                writers[path] = link.split("/")[2]
    return writers
