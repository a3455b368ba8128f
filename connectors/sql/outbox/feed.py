"""Moves committed rows of the SQL outbox into the exchange. A row that cannot be read is kept as failed."""

import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from restante.connectors.sql.change_log import forked
from restante.connectors.sql.full_checks import FullChecks
from restante.connectors.sql.outbox.log import OutboxLog
from restante.connectors.sql.reader import SqlReader
from restante.runtime.faults.logs import log
from restante.runtime.messages.drafts import regrouped
from restante.runtime.messages.frames import FULL_BYTES
from restante.runtime.ports.outbox import Taken
from restante.runtime.ports.source import Pulled, States, Undecodable
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.sql_outbox import OUTBOX, ROWS_A_ROUND, Contents, Cursor
from restante.runtime.store.folder import Folder
from restante.runtime.store.ids import own_id_seconds
from restante.topology.app import Topology
from restante.topology.errors import InvalidMessage, UsageError
from restante.topology.sources import OUTBOX_FEED

_SEARCH_SECONDS = 10.0  # between two searches for outboxes in other schemas
_UNTIDY_SECONDS = 600.0  # between two warnings
_TRUSTED_SHARE = 0.99  # of the time for which an id is kept; the rest allows for clocks that differ
_MAY_BE_A_REPEAT = (
    f"This row of {OUTBOX} came back with a restored database, and may have been applied too long ago to tell."
)


class OutboxFeed:
    def __init__(
        self, reader: SqlReader, open_log: Callable[[SqlReader, str, str], OutboxLog], app: Topology, source: str
    ) -> None:
        self._reader = reader
        self._app = app
        self._folder = Folder(app.data_dir)
        self._name = sql_outbox.reader_name(app.name, source)
        self._open_log = open_log
        self._log = open_log(reader, "", self._name)
        self._schema, self._has_table = "", False
        self._next_search, self._tidy_at = 0.0, time.monotonic()
        self.full_checks = FullChecks()

    def pull(self, stored: Sequence[Any] | None) -> Iterator[tuple[Pulled, Cursor]]:
        cursor = Cursor(*stored or ())
        has_news = self.full_checks.is_due() or self._has_news()
        try:
            yield from self._pull(cursor) if has_news else ()
        except BaseException:
            self.full_checks.ask()
            raise

    def _has_news(self) -> bool:
        if not self._has_table:
            return self._reader.has_table(OUTBOX)
        try:
            return bool(self._reader.peek(f"SELECT 1 FROM {self._log.table} LIMIT 1"))
        except UsageError:  # it has moved
            self.full_checks.ask()
            return True

    def _find_table(self, cursor: Cursor) -> str:
        """Returns the outbox's schema. A new schema or a new search_path can lead the same URL elsewhere."""
        reader = self._reader
        with self.full_checks.taking(), reader.reading():
            schema, homes = reader.home(), reader.homes_of(OUTBOX)
        self._log = self._open_log(reader, schema, self._name)
        self._has_table = schema in homes
        if cursor.schema not in ("", schema) and cursor.schema in homes and not reader.database.schema:
            raise UsageError(
                f"{reader.database} now leads to the schema {schema!r}, and its outbox was in {cursor.schema!r}. "
                f"Add ?schema={cursor.schema} to the URL, for the cluster and for every publisher."
            )
        if cursor.schema and homes and not self._has_table:
            raise UsageError(
                f"The outbox of {reader.database} is no longer in the schema {cursor.schema!r}. If it is the one in "
                f"{homes[0]!r}, put ?schema={homes[0]} in the URL, for the cluster and for every publisher."
            )
        return schema

    def _pull(self, cursor: Cursor) -> Iterator[tuple[Pulled, Cursor]]:
        is_thorough = self.full_checks.is_due() or not self._has_table
        if is_thorough:
            self._schema = self._find_table(cursor)
        if self._has_table:  # the first publisher makes it
            serial = self._log.position() if cursor.serial is None else cursor.serial
            if cursor.serial is None and not cursor.is_restored:
                self._log.check_untouched()
            elif is_thorough and self._log.position() != serial:
                self._log.confirm(serial, cursor.taken)
            has_more = True
            while has_more:  # rows that have come meanwhile wait for the next pull, which makes fewer, larger rounds
                rows, has_more = self._oldest(serial, cursor.taken)
                if not rows:
                    break
                pulled, count = self._read(rows, cursor.is_restored)
                serial, has_more = serial + 1, has_more or count < len(rows)
                taken = [(id_, nonce) for id_, nonce, _ in rows[:count]]
                cursor = cursor._replace(serial=serial, schema=self._schema, taken=taken)
                yield pulled, cursor
                self._log.confirm(serial, cursor.taken)
            if is_thorough:
                self._tidy(serial, cursor.taken)
        elif cursor.serial is not None:
            raise forked(self._reader)
        if (ended := cursor._replace(read_into=sql_outbox.identity_of(self._folder), is_restored=False)) != cursor:
            yield Pulled(), ended
        if time.monotonic() >= self._next_search:
            self._reader.check_other_outboxes(self._name, self._log.name)
            self._next_search = time.monotonic() + _SEARCH_SECONDS

    def _tidy(self, serial: int, taken: Taken) -> None:
        now = time.monotonic()
        if self._log.tidy(serial, taken):
            self._tidy_at = now
        elif now > self._tidy_at + _UNTIDY_SECONDS:
            log.warning("The outbox of %s grows, since a transaction is always open there.", self._reader.database)
            self._tidy_at = now

    def _read(self, rows: Sequence[Any], is_restored: bool) -> tuple[Pulled, int]:
        """Decodes the first rows, and says how many.

        Failed rows get their numbers after good ones, so it stops at a good row that follows a failed one.
        Webhooks' requests get theirs last of all, so they share a round with no other row.
        """
        good: list[Contents] = []
        failed: States = {}
        for id_, nonce, stored in rows:
            body = stored if isinstance(stored, bytes) else str(stored).encode(errors="surrogateescape")
            contents = self._contents(body, is_restored)
            if (good or failed) and _is_request(contents) != bool(good and _is_request(good[0])):
                break
            if isinstance(contents, Undecodable):
                failed[f"{id_}/{nonce}"] = contents
            elif failed:
                break
            else:
                good.append(contents)
        drafts = regrouped([draft for contents in good for draft in contents.drafts])
        registered = [pair for contents in good for pair in contents.registered]
        undecoded = [contents.undecoded for contents in good if contents.undecoded]
        states = [(OUTBOX, failed)] if failed else ()
        return Pulled(states, drafts, registered, undecoded=undecoded), len(good) + len(failed)

    def _contents(self, body: bytes, is_restored: bool) -> Contents | Undecodable:
        try:
            contents = sql_outbox.decode(body, self._app.classes)
        except InvalidMessage as error:
            return Undecodable(str(error), OUTBOX_FEED, body, None, doubt=_MAY_BE_A_REPEAT if is_restored else "")
        if is_restored and contents.written_before(time.time() - _TRUSTED_SHARE * own_id_seconds(self._app.retention)):
            return Undecodable(_MAY_BE_A_REPEAT, OUTBOX_FEED, body, None, doubt=_MAY_BE_A_REPEAT)
        return contents

    def _oldest(self, serial: int, taken: Taken) -> tuple[list[Any], bool]:
        """About a frame's worth of the oldest rows, and whether more may be waiting."""
        with (reader := self._reader).reading():
            own = f"FROM {self._log.table} WHERE reader = $1 AND {self._log.unread(serial, taken)}"
            sizes = reader.run(f"SELECT id, length(body) {own} ORDER BY id LIMIT {ROWS_A_ROUND}", [self._name])
            if not sizes:
                return [], False
            last = min(bisect(list(accumulate(size for _, size in sizes)), FULL_BYTES), len(sizes) - 1)
            rows = reader.run(f"SELECT id, nonce, body {own} AND id <= $2 ORDER BY id", [self._name, sizes[last][0]])
        return rows, len(rows) < len(sizes) or len(sizes) == ROWS_A_ROUND


def _is_request(contents: Contents | Undecodable) -> bool:
    return isinstance(contents, Contents) and contents.undecoded is not None
