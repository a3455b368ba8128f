"""The outbox in SQLite, where a delete could fail a transaction of the application. So rows stay until a lull.

Writers take turns there, so a row that commits later has a greater id than any that is still in the table.
"""

from bisect import bisect
from itertools import accumulate

from restante.connectors.change_log import Taken, forked
from restante.connectors.outbox_log import OutboxLog
from restante.connectors.sqlite.reader import SqliteReader
from restante.runtime.sql_outbox import last_read

_ATTEMPT_SECONDS = 0.05
_ROWS_A_DELETE, _BYTES_A_DELETE = 10_000, 16 << 20  # the application waits for each


class SqliteOutboxLog(OutboxLog):
    reader: SqliteReader

    def confirm(self, serial: int, taken: Taken) -> None:
        pass

    def unread(self, serial: int, taken: Taken) -> str:
        if not (last := self.reader.run(last_read(self.table, taken))):
            return super().unread(serial, taken)
        if self.position() > serial:
            raise forked(self.reader)
        return f"id > {last[0][0]}"

    def tidy(self, serial: int, taken: Taken) -> None:
        is_there = f"({last_read(self.table, taken)})"  # NULL if the file has been replaced meanwhile
        read = f"FROM {self.table} WHERE reader = {_text(self.owner)} AND id <= {is_there}"
        while sizes := self.reader.run(f"SELECT id, length(body) {read} ORDER BY id LIMIT {_ROWS_A_DELETE}"):
            last = min(bisect(list(accumulate(size for _, size in sizes)), _BYTES_A_DELETE), len(sizes) - 1)
            oldest = f"{read} AND id <= {sizes[last][0]}"
            statements = [
                f"REPLACE INTO {self.positions} SELECT {_text(self.name)}, {serial} WHERE {is_there} IS NOT NULL",
                f"DELETE FROM {self.positions} WHERE value IN (SELECT nonce {oldest} AND nonce < 0)",
                f"DELETE {oldest}",
            ]
            if not self.reader.write_in_a_lull(statements, _ATTEMPT_SECONDS):
                return


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
