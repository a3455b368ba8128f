"""Takes rows out of a log table in a source's database: the outbox, or a capture log whose rows are deleted.

In each round the reader takes the oldest rows that are there, stores them, and deletes exactly those. So a transaction
that commits late is never skipped, and a gap in the ids blocks nothing. A position in the same database counts the
rounds. If it is not where the cursor says, the database was restored or has another reader.
"""

from typing import Any

from restante.connectors.sql.reader import SqlReader, prefix_of
from restante.runtime.ports.outbox import Taken
from restante.runtime.ports.source import Forked
from restante.runtime.publishing.sql_outbox import POSITIONS


class ChangeLog:
    """A database without ON CONFLICT or RETURNING overrides `store_position` or `delete`."""

    def __init__(self, reader: SqlReader, schema: str, table: str, name: str) -> None:
        self.reader = reader
        self.table = prefix_of(schema) + table
        self.positions = prefix_of(schema) + POSITIONS
        self.name = name

    def position(self) -> int:
        rows = self.reader.run(f"SELECT value FROM {self.positions} WHERE name = $1", [self.name])
        return int(rows[0][0]) if rows else 0

    def check(self, serial: int) -> None:
        if self.position() != serial:
            raise forked(self.reader)

    def confirm(self, serial: int, taken: Taken) -> None:
        """Deletes the rows of round `serial`, unless that is done."""
        with self.reader.writing():
            if (position := self.position()) == serial:
                return
            if position != serial - 1 or sorted(map(tuple, self.delete(taken))) != sorted(map(tuple, taken)):
                raise forked(self.reader)
            self.store_position(serial)

    def store_position(self, serial: int) -> None:
        upsert = f"INSERT INTO {self.positions} VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2"
        self.reader.run(upsert, [self.name, serial])

    def delete(self, taken: Taken) -> list[Any]:
        """Returns the id and nonce of each row that was there."""
        ids = ", ".join(str(int(id_)) for id_, _ in taken) or "NULL"
        nonces = ", ".join(str(int(nonce)) for _, nonce in taken) or "NULL"
        # The + 0 keeps the planner from searching an index for every pair of an id and a nonce.
        query = f"DELETE FROM {self.table} WHERE id IN ({ids}) AND nonce + 0 IN ({nonces}) RETURNING id, nonce"
        return self.reader.run(query)


def forked(reader: SqlReader) -> Forked:
    return Forked(
        f"{reader.database} has forgotten changes that were read from it: it or the data folder was restored from a "
        "backup, or another data folder reads it too. To go on from its present state, run "
        "`restante resume APP --accept`."
    )
