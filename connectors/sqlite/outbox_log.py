"""The outbox in SQLite, where a delete could fail a transaction of the application. So rows stay until a lull, and
meanwhile a small file beside the database says which of them count as deleted.

Writers take turns there, so a row that commits later has a greater id than any that is still in the table.
"""

import os
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from restante.connectors.change_log import Taken, forked
from restante.connectors.outbox_log import OutboxLog
from restante.connectors.schema import tag
from restante.connectors.sqlite.reader import SqliteReader
from restante.runtime.sql_outbox import last_read
from restante.topology.errors import UsageError

_ATTEMPT_SECONDS = 0.05
_ROWS_A_DELETE, _BYTES_A_DELETE = 10_000, 16 << 20  # the application waits for each


class _Mark(NamedTuple):
    """A round, and its last row."""

    serial: int
    id: int
    nonce: int


class SqliteOutboxLog(OutboxLog):
    reader: SqliteReader

    def position(self) -> int:
        return mark.serial if (mark := self._mark()) else super().position()

    def confirm(self, serial: int, taken: Taken) -> None:
        """No fsync is needed: a mark that is lost is made again from the cursor."""
        if (position := self.position()) == serial:
            return
        if position > serial or not self.reader.run(last_read(self.table, taken)):
            raise forked(self.reader)
        with self._file() as file:
            (draft := file.with_name(f"{file.name}-new")).write_text(" ".join(map(str, _Mark(serial, *taken[-1]))))
            draft.replace(file)

    def unread(self, serial: int, taken: Taken) -> str:
        self.confirm(serial, taken)
        return f"id > {mark.id}" if (mark := self._mark()) else "true"

    def tidy(self) -> None:
        while mark := self._mark():
            if not self.reader.write_in_a_lull(self._deleting(mark), _ATTEMPT_SECONDS):
                return
        with self._file() as file:
            file.unlink(missing_ok=True)

    def _deleting(self, mark: _Mark) -> list[str]:
        """The oldest rows. The statements do nothing if the database has been replaced meanwhile."""
        last = f"({last_read(self.table, [(mark.id, mark.nonce)])})"
        read = f"FROM {self.table} WHERE id <= {last} AND (reader = {_text(self.owner)} OR id = {mark.id})"
        sizes = self.reader.run(f"SELECT id, length(body) {read} ORDER BY id LIMIT {_ROWS_A_DELETE}") or [(0, 0)]
        end, _ = sizes[min(bisect(list(accumulate(size for _, size in sizes)), _BYTES_A_DELETE), len(sizes) - 1)]
        return [
            f"REPLACE INTO {self.positions} SELECT {_text(self.name)}, {mark.serial} WHERE {last} = {end}",
            f"DELETE FROM {self.positions} WHERE value IN (SELECT nonce {read} AND id <= {end} AND nonce < 0)",
            f"DELETE {read} AND id <= {end}",
        ]

    def _mark(self) -> _Mark | None:
        """It holds only while its row is there."""
        with self._file() as file, suppress(FileNotFoundError, TypeError, ValueError):  # a power cut may empty it
            mark = _Mark(*map(int, file.read_text().split()))
            return mark if self.reader.run(last_read(self.table, [(mark.id, mark.nonce)])) else None
        return None

    @contextmanager
    def _file(self) -> Iterator[Path]:
        file = Path(f"{os.path.realpath(self.reader.database.location)}-restante-{tag(self.owner)}")
        try:
            yield file
        except OSError as error:
            raise UsageError(f"{file}: {error.strerror}. Let the cluster write to that folder.") from None


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
