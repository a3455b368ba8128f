"""Steers a following sync's changes: as a cut whenever that can be, else as messages, or not yet."""

import math
import time
from collections.abc import Generator

from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.capture.consistent_copy import ConsistentCopy, Ending
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.reconciliation import FeedContext, Mark
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.strays import Strays
from restante.connectors.sql.capture.tangles import Tangles
from restante.connectors.sql.capture.ways import Way, way_beside
from restante.connectors.sql.full_checks import FullChecks
from restante.runtime.faults.logs import log
from restante.runtime.ports.source import Backlog, Pulled

_WAITING_SECONDS = 0.05
_GRACE_SECONDS = 5.0  # in which a sync usually takes in a migration, and for which the other tables wait


class Steering:
    def __init__(
        self,
        copier: ConsistentCopy,
        capture: Capture,
        tables: SourceTables,
        feed: FeedContext,
        strays: Strays,
        full_checks: FullChecks,
    ) -> None:
        self.copier = copier
        self._capture = capture
        self._tables = tables
        self._feed = feed
        self._strays = strays
        self._full_checks = full_checks
        self.tangles = Tangles(tables, feed.recall)
        self._backlog = Backlog()
        self._sending_until: Mark | None = None  # messages are sent at least so far
        self._held_since: float | None = None
        self._schema, self._migrated_at = tables.seen, -math.inf
        self._has_let_drain_go = False
        self.is_behind = False  # the last step has left changes in the log
        self.pause = 0.0  # seconds until the next

    def start(self) -> None:
        self._sending_until, self.copier.follows_on = None, False

    def problems(self) -> list[str]:
        if self._has_let_drain_go:
            return ["The target is paused or halted, so changes are left at the source. Run `restante resume APP`."]
        trouble = self.copier.trouble if self.is_behind else ""
        return [f"The copy waits for a lock, so as to stay consistent. {trouble}"] * bool(trouble)

    def inconsistency(self, cursor: Cursor) -> str:
        if cursor.is_consistent:
            return ""
        held = (f"the table {self._tables.mappings[name].table!r} is not being read" for name in self._tables.held)
        return next(held, "rows are being sent one by one")

    def lets_drain_go(self) -> bool:
        """A drain cannot wait for an operator. It does wait for a command that one has given already."""
        self._has_let_drain_go = self._backlog.is_stopped and not self._backlog.is_moving
        return self._has_let_drain_go

    def step(
        self, cursor: Cursor, *, has_news: bool, is_sending: bool, has_errors: bool
    ) -> Generator[Pulled, None, Way]:
        """Returns the way that the changes have taken, or as messages are to take.

        `is_sending` says that the feed is busy with something that only messages can finish, and `has_errors` that it
        cannot read a table.
        """
        copier, ending = self.copier, None
        self._backlog = backlog = self._feed.recall.backlog()
        self._has_let_drain_go &= backlog.is_stopped
        self._strays.check(backlog, cursor.copied)
        is_fresh = has_news and not self.is_behind
        tangled = set() if has_errors else self.tangles.due(backlog, self._full_checks.is_hurried, has_news=is_fresh)
        if tangled and not is_sending:
            if backlog.queued:
                self.is_behind, self.pause = True, _WAITING_SECONDS
                return Way.NONE
            began = time.monotonic()
            is_applied = yield from copier.level(cursor, tangled)
            self.tangles.note_try(time.monotonic() - began, is_applied=is_applied)
        if not backlog.is_stopped and (self._has_to_send(cursor) or is_sending or has_errors):
            return self._as_messages(cursor)
        if (way := way_beside(backlog)) is Way.CUT and not self._waits_for_migration(cursor):
            ending = yield from copier.steps(cursor, is_hurried=self._full_checks.is_hurried)
        if self._tables.seen is not self._schema:
            is_migrated = self._schema is not None and self._schema != self._tables.seen
            self._schema, self._migrated_at = self._tables.seen, time.monotonic() if is_migrated else self._migrated_at
        if ending is Ending.REFUSED and cursor.is_consistent and time.monotonic() < self._migrated_at + _GRACE_SECONDS:
            ending, copier.trouble = None, ""  # the target may be about to get a partition, or a label, that it needs
        if ending is Ending.REFUSED:
            log.warning("Changes go row by row, since they cannot be applied as one: %s", copier.trouble)
        if way is Way.MESSAGES or ending is Ending.REFUSED:
            self._sending_until, copier.trouble = self._feed.is_log_read(), ""
            return self._as_messages(cursor)
        if ending is Ending.APPLIED:
            self.is_behind, self.pause = False, copier.gathering_seconds
            return Way.CUT
        if ending is Ending.OVERTAKEN:
            self._full_checks.ask()
        if backlog.is_stopped and has_news:
            self._capture.close()
        self.is_behind = has_news or backlog.is_moving or not backlog.is_stopped
        self.pause = max(_WAITING_SECONDS, copier.rest_seconds)
        return Way.NONE

    def _as_messages(self, cursor: Cursor) -> Way:
        self.is_behind = self.copier.follows_on = cursor.is_consistent = False
        return Way.MESSAGES

    def _has_to_send(self, cursor: Cursor) -> bool:
        """The first copy is not made in one transaction, since it has to resume."""
        if self._sending_until and self._sending_until():
            self._sending_until = None
        is_copying = not cursor.is_consistent and any(cursor.copied[name].is_first for name in self._tables.readable)
        return is_copying or bool(self._sending_until)

    def _waits_for_migration(self, cursor: Cursor) -> bool:
        if not (self._tables.held and cursor.is_consistent):
            self._held_since = None
            return False
        self._held_since = self._held_since or time.monotonic()
        return time.monotonic() < self._held_since + _GRACE_SECONDS
