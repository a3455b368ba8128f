"""The outbox in SQLite, where a delete could fail a transaction of the application. Rows stay until the file is idle.

SQLite has one writer at a time, so a row that commits later has a greater id than any that is still in the table. Rows
up to the cursor's last one have thus been read, for as long as that row is there. A small file beside the database
names that row too, for a data folder that has no cursor.
"""

import os
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from restante.connectors.sql.change_log import forked
from restante.connectors.sql.outbox.log import OutboxLog
from restante.connectors.sql.schema import tag
from restante.connectors.sql.sqlite.outbox_writer import last_read
from restante.connectors.sql.sqlite.reader import SqliteReader
from restante.runtime.ports.outbox import Taken
from restante.topology.errors import UsageError

_ATTEMPT_SECONDS = 0.05
_ROWS_A_DELETE, _BYTES_A_DELETE = 10_000, 16 << 20  # the application waits for each


class SqliteOutboxLog(OutboxLog):
    reader: SqliteReader

    def check_untouched(self) -> None:
        """Only an operator knows whether the target has those rows: it may have been restored with the database."""
        with self._mark() as mark, suppress(FileNotFoundError, ValueError):  # a power cut may have emptied it
            id_, nonce = map(int, mark.read_text().split())
            if self.reader.run(last_read(self.table, [(id_, nonce)])):
                raise UsageError(
                    f"Another data folder has taken rows of the outbox in {self.reader.database}, and could not delete "
                    f"them yet. If they have been applied, run there: DELETE {self._own_rows} AND id <= {id_}; "
                    f"to have them delivered, remove {mark}."
                )

    def confirm(self, serial: int, taken: Taken) -> None:
        with self._mark() as mark:
            mark.write_text(" ".join(map(str, taken[-1])))

    def unread(self, serial: int, taken: Taken) -> str:
        if not (last := self.reader.run(last_read(self.table, taken))):
            return super().unread(serial, taken)
        if self.position() > serial:
            raise forked(self.reader)
        return f"id > {last[0][0]}"

    def tidy(self, serial: int, taken: Taken) -> bool:
        last = f"({last_read(self.table, taken)})"  # NULL if the database has been replaced meanwhile
        read = f"{self._own_rows} AND id <= {last}"
        while sizes := self.reader.run(f"SELECT id, length(body) {read} ORDER BY id LIMIT {_ROWS_A_DELETE}"):
            end, _ = sizes[min(bisect(list(accumulate(size for _, size in sizes)), _BYTES_A_DELETE), len(sizes) - 1)]
            statements = [
                f"REPLACE INTO {self.positions} SELECT {_text(self.name)}, {serial} WHERE {last} IS NOT NULL",
                f"DELETE FROM {self.positions} WHERE value IN (SELECT nonce {read} AND id <= {end} AND nonce < 0)",
                f"DELETE {read} AND id <= {end}",
            ]
            if not self.reader.write_when_idle(statements, _ATTEMPT_SECONDS):
                return False
        with self._mark() as mark:
            mark.unlink(missing_ok=True)
        return True

    @property
    def _own_rows(self) -> str:
        return f"FROM {self.table} WHERE reader = {_text(self.owner)}"

    @contextmanager
    def _mark(self) -> Iterator[Path]:
        mark = Path(f"{os.path.realpath(self.reader.database.location)}-restante-{tag(self.owner)}")
        try:
            yield mark
        except OSError as error:
            raise UsageError(f"{mark}: {error.strerror}. Let the cluster write to that folder.") from None


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
