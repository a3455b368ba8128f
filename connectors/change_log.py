"""Takes rows out of a log table in a source's database: the capture log, or the outbox.

The reader always takes the oldest rows that are there, and deletes exactly those that it has stored. So a transaction
that commits late is never skipped, and a gap in the ids blocks nothing. A position in the same database counts these
rounds. If it is not where the cursor says, the database was restored or has another reader.
"""

from collections.abc import Sequence
from typing import Any

from restante.connectors.sql_reader import SqlReader
from restante.runtime.source import Forked

Taken = Sequence[Sequence[int]]  # ids, each with its nonce: a restored database gives the same ids to other rows


class ChangeLog:
    def __init__(self, reader: SqlReader, table: str, name: str) -> None:
        self.reader = reader
        self._table = table
        self._name = name

    def position(self) -> int:
        return self.reader.position(self._name) or 0

    def check(self, serial: int) -> None:
        if self.position() != serial:
            raise self.forked()

    def confirm(self, serial: int, taken: Taken) -> None:
        """Deletes the rows of round `serial`, unless that is done."""
        reader = self.reader
        if self.position() == serial:
            return
        with reader.writing():
            self.check(serial - 1)
            if sorted(map(tuple, self.delete(taken))) != sorted(map(tuple, taken)):
                raise self.forked()
            reader.set_position(self._name, serial)

    def delete(self, taken: Taken) -> list[Any]:
        """Returns the id and nonce of each row that was there."""
        gone: list[Any] = []
        for start in range(0, len(taken), 900):
            ids = ", ".join(str(int(id_)) for id_, _ in taken[start : start + 900])
            gone += self.reader.run(f"DELETE FROM {self._table} WHERE id IN ({ids}) RETURNING id, nonce")
        return gone

    def forked(self) -> Forked:
        return Forked(
            f"{self.reader.database} has forgotten changes that were read from it: it or the data folder was "
            "restored from a backup, or another data folder reads it too. To go on from its present state, run "
            "`restante resume APP --accept`; then `restante verify --repair` removes the rows that it no longer has."
        )
