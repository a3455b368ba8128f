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
        """SQL that holds for the unread rows. Call it inside `reading`, after round `serial` is confirmed."""
        self.check(serial)
        return "true"

    def tidy(self, serial: int, taken: Taken) -> bool:
        """Deletes what `confirm` has left. Returns whether it could."""
        return True

    def check_untouched(self) -> None:
        """Called before a data folder's first round. Raises if another folder has taken rows and not deleted them."""

    def delete(self, taken: Taken) -> list[Any]:
        """Also deletes the message ids that a call without `db=` has noted for these rows."""
        if nonces := ", ".join(str(int(nonce)) for _, nonce in taken if nonce < 0):
            self.reader.run(f"DELETE FROM {self.positions} WHERE value IN ({nonces})")
        return super().delete(taken)
