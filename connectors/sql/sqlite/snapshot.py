"""Copies a SQLite file that has no WAL, whose writers wait for as long as anybody reads it."""

import sqlite3
import time

from restante.topology.databases import Database
from restante.topology.errors import RestanteError

_FIRST_STEP_PAGES = 4096
_LONGEST_STEP_SECONDS = 1.0
_MOST_TRIES = 12


class _Overtaken(Exception):
    pass


def private_copy(source: sqlite3.Connection, database: Database) -> sqlite3.Connection:
    """A temporary file, which SQLite removes. A write between two steps spoils the copy, so the steps grow until they
    outrun the writers, or would hold them up for too long."""
    pages = _FIRST_STEP_PAGES
    for _ in range(_MOST_TRIES):
        copy, steps = sqlite3.connect("", isolation_level=None), _Steps()
        try:
            source.backup(copy, pages=pages, progress=steps.note, sleep=0.001)
            return copy
        except _Overtaken:
            copy.close()
            pages = max(pages, int(pages * min(8, _LONGEST_STEP_SECONDS / steps.quickest)))
    raise RestanteError(
        f"{database} is too large and too busy to be copied without holding up its writers. "
        "Run `PRAGMA journal_mode = WAL` on it, or use --follow."
    )


class _Steps:
    def __init__(self) -> None:
        self.quickest = float("inf")  # seconds
        self._left: int | None = None
        self._began = time.monotonic()

    def note(self, status: int, left: int, total: int) -> None:
        if status == sqlite3.SQLITE_OK:
            self.quickest = min(self.quickest, time.monotonic() - self._began)
            if self._left is not None and left >= self._left:
                raise _Overtaken
            self._left = left
            time.sleep(min(self.quickest, 0.1))  # a writer that is waiting gets the lock
        self._began = time.monotonic()
