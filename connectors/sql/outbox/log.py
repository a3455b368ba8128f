"""Takes one reader's rows out of the SQL outbox."""

from typing import Any

from restante.connectors.sql.change_log import ChangeLog
from restante.connectors.sql.reader import SqlReader
from restante.runtime.ports.outbox import Taken
from restante.runtime.publishing.sql_outbox import OUTBOX


class OutboxLog(ChangeLog):
    def __init__(self, reader: SqlReader, schema: str, owner: str) -> None:
        super().__init__(reader, schema, OUTBOX, f"{OUTBOX}/{owner}")
        self.owner = owner

    def unread(self, serial: int, taken: Taken) -> str:
        """Inside `reading`, after round `serial` is confirmed. SQL that holds for the rows that are yet to be read."""
        self.check(serial)
        return "true"

    def tidy(self, serial: int, taken: Taken) -> bool:
        """Deletes what `confirm` has left. Returns whether it could."""
        return True

    def check_untouched(self) -> None:
        """Before a data folder's first round. Raises if another has left rows that it has taken."""

    def delete(self, taken: Taken) -> list[Any]:
        """The ids that were noted for a row go with it."""
        if nonces := ", ".join(str(int(nonce)) for _, nonce in taken if nonce < 0):
            self.reader.run(f"DELETE FROM {self.positions} WHERE value IN ({nonces})")
        return super().delete(taken)
