"""Hands out what a slot's stream has, as far as the reader's snapshot sees it, and moves the position past that.

The position never passes a page that is still in the backlog. So after a crash nothing is missing, and only what
`take_all` has given from behind a transaction that it could not see comes again.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import (
    ANY_ROW,
    LABEL_LENGTH,
    ROWS_A_PAGE,
    ROWS_A_ROUND,
    Entry,
    LogBatch,
    LogPosition,
    label_of,
)
from restante.connectors.sql.postgres.backlog import Backlog, Kept, batches
from restante.connectors.sql.postgres.pgoutput import NOTE, Keys, Page
from restante.connectors.sql.postgres.receiver import Goal, Receiver
from restante.connectors.sql.postgres.slot import Slot
from restante.connectors.sql.postgres.visibility import Snapshot

# The snapshot is older than the LSNs, since a statement has its snapshot before it runs.
_GOAL = "SELECT pg_current_snapshot()::text, pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0'"
_TAKE_SECONDS = 0.5
_QUICK_LOOKS = 3  # at a transaction that is not visible yet
_LOOK_SECONDS = 0.01  # between the later ones
_MOST_NOISE, _NOISE_SECONDS = 8, 0.03  # polls in a row that find only keepalives, and the time between two
_NOTHING = Entry(0, 0, "")  # of no table: it has the position advanced, and the feed come back


class LogReading:
    """One run over a stream, from a stored position."""

    def __init__(self, slot: Slot, position: LogPosition) -> None:
        self._slot = slot
        self.receiver = Receiver(slot, position.stream, position.mark)
        self.stream, self.passed = position.stream, position.mark
        self._backlog = Backlog()
        self._aside = Backlog()  # keys of locked tables, which the position has passed; a page has one table
        for label in position.owed:
            self._aside.add(Page({label + ANY_ROW: []}, position.mark, None, 1, 0))
        self._given: list[Kept] = []
        self._given_aside: list[Kept] = []
        self._offered: set[str] = set()  # the tables of the last `take`, also the skipped ones
        self._keyless: set[str] = set()
        self._goal: Goal | None = None
        self._may_repeat = True
        self._noise, self._polled_at = 0, 0.0
        self._looks, self._looked_at = 0, 0.0  # in a row that have found only what was not visible

    def follow(self, bounds: Mapping[int, BoundTable]) -> None:
        self.receiver.follow(bounds)
        self._keyless = {label_of(bound) for bound in bounds.values() if bound.mapping.is_keyless}

    def poll(self) -> None:
        if self._backlog.pages:
            return
        before, now = self.receiver.mark, time.monotonic()
        if page := self.receiver.poll(ROWS_A_ROUND):
            self._backlog.add(page)
        is_noise = not page and self.receiver.mark != before and now < self._polled_at + _NOISE_SECONDS
        self._noise, self._polled_at = self._noise + 1 if is_noise else 0, now

    def has_news(self) -> bool:
        if self._backlog.pages and self._looks > _QUICK_LOOKS:
            return time.monotonic() > self._looked_at + _LOOK_SECONDS
        self.poll()
        return bool(self._backlog.pages) or not self.receiver.is_drained

    def has_commits(self) -> bool:
        """Whether any transaction has ended since the last read. The stream tells that only a moment later."""
        return not self._goal or self._slot.reader.peek(_GOAL)[0][0] != self._goal.snapshot.text

    def watched(self) -> list[int]:
        """None while news are at hand, which the socket would not show. And none on a server that is busy with other
        tables, since it sends a keepalive after each of their commits."""
        if not self.receiver.is_drained:
            self.poll()
        is_quiet = self.receiver.is_drained and not self._backlog.pages and self._noise < _MOST_NOISE
        return self.receiver.descriptors if is_quiet else []

    def _look(self) -> Goal:
        ((text, inserted, flushed),) = self._slot.reader.run(_GOAL)
        if not self._goal or self._goal.snapshot.text != text:  # else nothing has committed, whatever was written
            self._goal = Goal(Snapshot(text), int(inserted), flushed >= inserted)
        self._given, self._given_aside = [], []
        self._looks, self._looked_at = self._looks + 1 if self._backlog.pages else 0, time.monotonic()
        return self._goal

    def _visible(self, goal: Goal) -> list[Kept]:
        return [page for page in self._backlog.pages if _is_seen(page, goal)]

    def take(self, skipping: Collection[str]) -> LogBatch:
        goal, deadline = self._look(), time.monotonic() + _TAKE_SECONDS
        free = (page for page in self._aside.pages if page.labels[0][:LABEL_LENGTH] not in skipping)
        self._given_aside = next(batches(free, ROWS_A_ROUND), [])
        if self._given_aside:
            keys, has_more = self._aside.keys(self._given_aside), True
        else:
            room = ROWS_A_ROUND - sum(page.rows for page in self._visible(goal))
            while room > 0 and not self.receiver.has_reached(goal) and time.monotonic() < deadline:
                if (page := self.receiver.read(goal, room)) and _is_seen(self._backlog.add(page), goal):
                    break
            ready = takewhile(lambda page: _is_seen(page, goal), self._backlog.pages)
            self._given = next(batches(ready, ROWS_A_ROUND), [])
            is_blocked = len(self._visible(goal)) > len(self._given)
            if is_blocked and not self._given:
                time.sleep(_LOOK_SECONDS)  # nothing announces that a transaction has become visible
            keys, has_more = self._backlog.keys(self._given), is_blocked or not self.receiver.has_reached(goal)
        entries = self._entries(keys)
        self._offered = {entry.label[:LABEL_LENGTH] for entry in entries}
        entries = [entry for entry in entries if entry.label[:LABEL_LENGTH] not in skipping]
        return LogBatch(entries or [_NOTHING] * bool(keys or has_more), has_more=has_more)

    def take_all(self) -> Iterator[LogBatch]:
        goal, backlog = self._look(), self._backlog
        for pages in batches(self._aside.pages, ROWS_A_PAGE):
            self._given_aside += pages
            yield self._batch(self._aside.keys(pages))
        ready = self._visible(goal)
        while True:
            room = ROWS_A_PAGE - sum(page.rows for page in ready)
            if room > 0 and not self.receiver.has_reached(goal):
                page = self.receiver.read(goal, room)
                ready += [kept] if page and _is_seen(kept := backlog.add(page), goal) else []
            is_done = self.receiver.has_reached(goal)
            for pages in list(batches(ready, ROWS_A_PAGE)) or [[]] * (not is_done):
                self._given += pages
                yield self._batch(backlog.keys(pages))
            if is_done:
                return
            ready = []

    def _batch(self, keys: Keys) -> LogBatch:
        return LogBatch(self._entries(keys), may_repeat=self._may_repeat)

    def _entries(self, keys: Keys) -> list[Entry]:
        entries = [
            Entry(0, 0, label, own if label[:LABEL_LENGTH] in self._keyless else list(dict.fromkeys(own)))
            for label, own in keys.items()
            if label != NOTE
        ]
        if NOTE in keys:  # any role can emit a message, but only the publication's owner can vouch for it
            notes = self._slot.publication.remarks().notes
            entries += [Entry(0, 0, label) for label, lsn in notes.items() if lsn in keys[NOTE]]
        return entries

    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None:
        if skipped := self._offered - {entry.label[:LABEL_LENGTH] for entry in entries}:
            size = sum(page.size for page in (*self._given, *self._given_aside))
            for entry in self._entries(self._backlog.keys(self._given) | self._aside.keys(self._given_aside)):
                if entry.label[:LABEL_LENGTH] in skipped:
                    self._aside.add(Page({entry.label: list(entry.keys)}, position.mark, None, entry.rows, size))
        self._pass(position)

    def pass_all(self, position: LogPosition) -> bool:
        self._may_repeat = False
        return self._pass(position)

    def _pass(self, position: LogPosition) -> bool:
        if self._given:
            self._looks = 0
        self._backlog.remove(self._given)
        self._aside.remove(self._given_aside)
        self._given, self._given_aside, self._offered = [], [], set()
        return self.move(position)

    def move(self, position: LogPosition) -> bool:
        """Moves the position up to the first page that is still wanted. Returns whether it has changed."""
        before, pages = (position.mark, position.owed), self._backlog.pages
        self.passed = position.mark = pages[0].start if pages else self.receiver.mark
        position.owed = sorted({page.labels[0][:LABEL_LENGTH] for page in self._aside.pages})
        return (position.mark, position.owed) != before

    def close(self) -> None:
        self.receiver.close()
        for backlog in (self._backlog, self._aside):
            backlog.remove(backlog.pages)


def _is_seen(page: Kept, goal: Goal) -> bool:
    return page.xid is None or goal.snapshot.sees(page.xid)
