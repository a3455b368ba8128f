"""Moves committed rows of the SQL outbox into the exchange."""

from collections.abc import Iterator, Sequence
from typing import Any

from restante.connectors.change_log import ChangeLog
from restante.connectors.sql_reader import SqlReader
from restante.runtime import sql_outbox
from restante.runtime.drafts import regrouped
from restante.runtime.frames import FULL_BYTES
from restante.runtime.source import Pulled
from restante.runtime.sql_outbox import OUTBOX

_ROWS_A_ROUND = 1024


class OutboxFeed:
    def __init__(self, reader: SqlReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._log = ChangeLog(reader, OUTBOX, f"{OUTBOX}/{name}")

    def pull(self, cursor: Sequence[Any] | None) -> Iterator[tuple[Pulled, Any]]:
        reader = self._reader
        reader.listen()
        if not reader.has_table(OUTBOX):  # the first publisher makes it
            if cursor:
                raise self._log.forked()
            return
        serial, taken = cursor or (self._log.position(), [])
        self._log.confirm(serial, taken)
        while True:
            with reader.reading():
                self._log.check(serial)
                rows = self._oldest()
            if not rows:
                return
            decoded = [sql_outbox.decode(body) for _, _, body in rows]
            drafts = regrouped([draft for drafts, _ in decoded for draft in drafts])
            serial, taken = serial + 1, [row[:2] for row in rows]
            yield Pulled(drafts=drafts, registered=[pair for _, pairs in decoded for pair in pairs]), (serial, taken)
            self._log.confirm(serial, taken)

    def _oldest(self) -> list[Any]:
        own = f"FROM {OUTBOX} WHERE reader = $1"
        last, room = 0, FULL_BYTES
        sizes = f"SELECT id, length(body) {own} ORDER BY id LIMIT {_ROWS_A_ROUND}"
        for id_, size in self._reader.run(sizes, [self._name]):
            last = id_
            if (room := room - size) < 0:
                break
        return (
            self._reader.run(f"SELECT id, nonce, body {own} AND id <= $2 ORDER BY id", [self._name, last])
            if last
            else []
        )
