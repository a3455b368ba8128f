"""Publishes tables: first the rows that are there, and then each change.

A table whose changes may have gone unseen is reconciled: compared, and the differences sent.

One worker does all that, and always reads a row as it is at that moment. So whichever read of a row comes last is the
newest, and an old page of the first copy cannot overtake a change. A sync's changes go as cuts whenever they can.
"""

import select
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.capture.consistent_copy import ConsistentCopy
from restante.connectors.sql.capture.freshness import Freshness
from restante.connectors.sql.capture.lookups import RowLookups
from restante.connectors.sql.capture.progress import Cursor, Progress
from restante.connectors.sql.capture.reconciler import Reconciler
from restante.connectors.sql.capture.reconciliation import FeedContext, Mark, Steps
from restante.connectors.sql.capture.rounds import Round, Rounds
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.staleness import StalenessChecks
from restante.connectors.sql.capture.steering import Steering
from restante.connectors.sql.capture.strays import Strays
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.capture.ways import Way
from restante.connectors.sql.full_checks import FullChecks
from restante.connectors.sql.reader import Altered, Locked, SqlReader
from restante.connectors.sql.target import SyncTarget
from restante.runtime.messages.codec import Codecs
from restante.runtime.ports.source import Forked, PublishedRows, Pulled
from restante.runtime.store.node import CopyState
from restante.topology.errors import TopologyError, UsageError
from restante.topology.tables import TableMapping

Pairs = Iterator[tuple[Pulled, Any]]
_POLL_SECONDS = 0.01
_LISTENING_SECONDS = 0.5  # between two pulls, if the capture announces its news


class TableFeed:
    def __init__(
        self,
        reader: SqlReader,
        capture: Capture | None,
        target: SqlReader | None,
        mappings: Mapping[str, TableMapping],
        codecs: Codecs,
        recall: PublishedRows,
        open_target: Callable[[], SyncTarget] | None = None,
    ) -> None:
        """A sync gives its target twice: to read, and to write cuts to."""
        self._reader = reader
        self._capture = capture
        self._tables = SourceTables(reader, capture, mappings, codecs)
        self.lookups = RowLookups(reader, self._tables)
        self._full_checks = FullChecks()
        self._cursor = Cursor()
        self._is_stored = False  # all that was yielded has been stored, so the cursor in memory is still true
        self._has_started = False  # the capture has been started from the stored cursor
        self._is_overtaken = False  # a migration has cut short the last full check or round
        self._work: Steps[None] | None = None
        self._staleness = StalenessChecks(target, recall)
        self._errors: dict[str, str] = {}  # by class, why its last read failed
        self._recall = recall
        self._rounds = Rounds(self._tables, recall, self._errors, lambda *sent: self._reconciler.note_sent(*sent))
        feed = FeedContext(target, recall, not capture, self._log_mark, self._rounds.relinked)
        self._reconciler: Reconciler = Reconciler(feed, self._errors, self._full_checks)
        self._freshness = Freshness(capture)
        self._strays = Strays(self._tables, is_followed=bool(capture))
        self._steering: Steering | None = None  # of a sync that follows
        if capture and open_target:
            copier = ConsistentCopy(capture, self._tables, feed, open_target, codecs.app.name)
            self._steering = Steering(copier, capture, self._tables, feed, self._strays, self._full_checks)
        self._joining: tuple[Mark, list[Progress]] | None = None
        self._is_listening = False
        self._pause: float | None = None
        self._pull: Generator[Pulled, None, None] | None = None
        self._owed: dict[str, int] | None = None  # during a drain: each class's `asked` when that began

    def problems(self) -> list[str]:
        extra = [
            f"The target's table {self._tables.mappings[name].table!r} has {progress.extra:,} "
            f"row{'s' * (progress.extra > 1)} that the source lacks. Run the sync with --delete, or with --keep-extra."
            for name, progress in self._cursor.copied.items()
            if progress.extra and name in self._tables.mappings
        ]
        unlike = [
            f"The table {mapping.table!r} differs in {progress.unlike:,} of its rows, whose changes release 0.1 has "
            "missed. Run `restante verify --repair`."
            for name, mapping in self._tables.mappings.items()
            if (progress := self._cursor.copied.get(name)) and progress.unlike
        ]
        own = [text for each in (self._capture, self._steering) if each for text in each.problems()]
        return [*(self._errors | self._tables.held).values(), *extra, *unlike, *own]

    def state(self, stored: Sequence[Any], is_stored_anyway: bool) -> CopyState:
        inconsistency = self._steering.inconsistency(self._cursor) if self._steering else None
        return self._freshness.state(CopyState(*stored), self._cursor, inconsistency, is_stored_anyway=is_stored_anyway)

    def pause(self) -> float:
        """The seconds until the next pull."""
        if self._pause is not None:
            return self._pause
        return 3600 if not self._capture else _LISTENING_SECONDS if self.watched() else _POLL_SECONDS

    def watched(self) -> list[int]:
        return self._capture.watched() if self._capture and self._is_listening else []

    def has_news(self) -> bool:
        """Whether the capture has announced any. It is not listened to again until they have been pulled."""
        has_news = bool((watched := self.watched()) and select.select(watched, [], [], 0)[0])
        self._is_listening &= not has_news
        return has_news

    def close(self) -> None:
        if self._pull:
            self._pull.close()
        for each in (self._capture, self._steering and self._steering.copier):
            if each:
                each.close()

    def has_caught_up(self) -> bool:
        if not self._capture or (self._steering and self._steering.lets_drain_go()):
            return True
        if is_owed := bool(self._steering and self._steering.tangles.holds_drain()) or self._strays.is_owed:
            self._owed = None
        is_behind = is_owed or bool(self._steering and self._steering.is_behind)
        is_blind = is_behind or self._is_overtaken or bool(self._rounds.locked)
        if self._full_checks.is_hurried and self._owed is None and not is_blind:
            self._owed = {name: progress.asked for name, progress in self._cursor.copied.items()}
        is_busy = is_blind or self._owed is None or any(map(self._is_owed, [*self._reconciler.running, *self._due()]))
        if is_done := self._full_checks.has_caught_up(is_busy=is_busy):
            self._owed = None
        return is_done

    def _is_owed(self, name: str) -> bool:
        """Whether a drain waits for the table. It ignores later requests, or beside busy writers it might never end."""
        progress = self._cursor.copied[name]
        return self._owed is not None and (not progress.done or progress.reconciled < self._owed.get(name, 0))

    def pull(self, stored: Any) -> Pairs:
        is_new, self._is_stored, self._is_listening, self._pause = not self._is_stored, False, False, None
        if self._pull:
            self._pull.close()  # one that was left off may be inside a transaction
        if is_new:
            self._cursor, self._work, self._owed = Cursor.of(stored), None, None
            self._has_started, self._staleness.writes = False, {}
            self._joining = None
            self._full_checks.ask()
            self._reconciler.give_up_all()
            if self._steering:
                self._steering.start()
        self._pull = self._follow(self._capture) if self._capture else self._copy()
        try:
            for pulled in self._pull:
                self._strays.note_sent([name for name, _ in pulled.states], self._cursor.copied)
                yield pulled, self._cursor.plain()
        except Exception as error:
            if isinstance(error, Forked):
                error.cursor = self._after_restore().plain()
            if self._capture:
                self._capture.close()
            raise
        self._is_stored, self._is_listening = True, self._pause is None

    def _after_restore(self) -> Cursor:
        """The cursor to go on from once an operator has accepted a restore.

        If the data folder was restored, its record of sent rows is behind the receivers, so the table is copied again.
        """
        for name, progress in self._cursor.copied.items():
            progress.ask()
            progress.count, progress.is_joining = None, False
            if (rows := self._tables.readable.get(name)) and not rows.mapping.mirror:
                progress.done, progress.after = False, None
        return Cursor(copied=self._cursor.copied)

    def _copy(self) -> Generator[Pulled, None, None]:
        """Copies the tables as of one instant. If the snapshot is lost, they are reconciled under a new one."""
        copied = self._cursor.copied
        while not all(name in copied and copied[name].is_reconciled for name in self._tables.mappings):
            with suppress(Altered), self._reader.snapshot():
                self._tables.refresh()
                for text in self._tables.held.values():
                    raise TopologyError(f"{text} Run it again.")
                for name, rows in self._tables.readable.items():
                    if name not in copied:
                        copied[name] = self._staleness.first_progress(rows)
                    elif rows.mapping.is_copied:
                        copied[name].done = True
                        copied[name].ask()
                self._freshness.measure(self._tables.readable, self._cursor)
                yield Pulled()
                yield from (pulled or Pulled() for pulled in self._reconcile(self._due()))
                while self._strays.is_owed:
                    self._strays.check(self._recall.backlog(), copied)
                    yield Pulled()
                yield from (pulled or Pulled() for pulled in self._reconcile(self._due()))

    def _follow(self, capture: Capture) -> Generator[Pulled, None, None]:
        steering = self._steering
        while True:
            if has_checked := self._full_checks.is_due():
                self._is_overtaken = not self._check_tables(capture)
                has_moved = self._has_started and capture.skip_idle(self._cursor)
                yield Pulled()
                if has_moved:
                    capture.confirm(self._cursor)
            if not self._has_started:
                return
            began = time.time()
            has_news = bool(steering and steering.is_behind) or self._has_news(capture)
            self._freshness.fell_behind() if has_news else self._freshness.reached(began)
            if not (has_news or has_checked or self._work or self._due()):
                return
            if steering:
                way = yield from steering.step(
                    self._cursor, has_news=has_news, is_sending=bool(self._work), has_errors=bool(self._errors)
                )
                if way is Way.CUT:
                    self._freshness.reached(began)
                if way is not Way.MESSAGES:
                    self._pause = steering.pause
                    return
            if not (yield from self._send(capture, reads_log=has_news or has_checked)):
                return

    def _send(self, capture: Capture, *, reads_log: bool) -> Generator[Pulled, None, bool]:
        """One round of the log, and one step of a reconciliation. Returns whether there may be more to do at once."""
        began, (changes, is_busy) = time.time(), self._round(capture) if reads_log else Round(None, False)
        if reads_log and not (is_busy or self._is_overtaken or self._rounds.locked):
            self._freshness.reached(began)
        if changes is not None:
            yield changes
            capture.confirm(self._cursor)
        if not self._work and (due := self._due()):
            self._work = self._reconcile(due)
        if (step := self._next_step()) is not None:
            yield step
        return is_busy or step is not None

    def _round(self, capture: Capture) -> Round:
        try:
            return self._rounds.next(capture, self._cursor)
        except (Locked, Altered):
            self._is_overtaken = True
            self._full_checks.ask()
            return Round(None, False)

    def _next_step(self) -> Pulled | None:
        """Takes one step of the reconciliation that is under way. None if there is none, or it has to wait."""
        try:
            return next(self._work) if self._work else None
        except StopIteration:
            self._work = None
            return None

    def _has_news(self, capture: Capture) -> bool:
        try:
            return capture.has_news(self._cursor)
        except UsageError:  # the log has moved
            self._full_checks.ask()
            return False

    def _check_tables(self, capture: Capture) -> bool:
        """The full check, which notices changes that fire no trigger. Returns False if a migration was in the way."""
        tables, copied, is_new = self._tables, self._cursor.copied, not self._has_started
        with self._full_checks.taking():
            self._rounds.locked.clear()
            try:
                has_changed = tables.refresh()
            except (Locked, Altered):  # by a migration that is still going on
                return False
            if is_new:
                capture.start(self._cursor)
                self._rounds.uncounted = set(tables.mappings)
            if has_changed or is_new:
                for name in copied.keys() - tables.readable.keys():  # its rows in the log are passed over
                    copied[name].ask()
                    self._reconciler.give_up(name)
                for name, rows in tables.readable.items():
                    self._check(capture, name, rows, is_new=is_new)
            for name, progress in copied.items():
                progress.is_held = name not in tables.readable or name in self._errors
            self._staleness.check_accepts(self._cursor)
            for name in self._rounds.uncounted & tables.readable.keys():
                self._staleness.check_count(capture, tables.readable[name], copied[name], self._cursor)
                self._rounds.uncounted.remove(name)
            readable = {name: copied[name] for name in tables.readable}
            seconds = max(
                self._reconciler.seconds_for_all, self._steering.copier.reconciling_seconds if self._steering else 0
            )
            self._staleness.check_writes(capture, readable, seconds, is_hurried=self._full_checks.is_hurried)
            self._freshness.measure(tables.readable, self._cursor)
            self._check_joining()
        self._has_started = True
        return True

    def _check_joining(self) -> None:
        """A table has joined the log when that has been read to where it was after the table's first copy."""
        if not self._joining and (
            done := [each for each in self._cursor.copied.values() if each.is_joining and each.done]
        ):
            self._joining = self._log_mark(), done
        if self._joining and self._joining[0]():
            for progress in self._joining[1]:
                progress.is_joining = progress.has_early_rows = False
            self._joining = None

    def _check(self, capture: Capture, name: str, rows: TableRows, *, is_new: bool) -> None:
        version, copied = self._tables.versions[name], self._cursor.copied
        if name not in copied:
            copied[name] = self._staleness.first_progress(rows, version)
        elif self._staleness.check_version(capture, rows, copied[name], version):
            self._reconciler.end_pause(name)
            if self._steering:
                self._steering.copier.end_rest()
            self._rounds.uncounted.add(name)
            self._reconciler.give_up(name)
        elif is_new:
            self._staleness.check_target(rows, copied[name])
        if rows.record.is_kept:
            copied[name].editions[rows.record.edition] = rows.table.bound.key

    def _log_mark(self) -> Mark:
        capture = self._capture
        last = capture.last_id() if capture else 0
        return lambda: not capture or capture.is_read_up_to(self._cursor, last)

    def _due(self) -> list[str]:
        copied = self._cursor.copied
        due = [name for name in self._tables.readable if not copied[name].is_reconciled]
        hurried = {name for name in due if (not self._capture or self._is_owed(name)) and name not in self._errors}
        ready = [name for name in due if not self._reconciler.is_paused(name) or name in hurried]
        # A paused table goes along with its ancestor, or its deletes would come after the ancestor's.
        return [name for name in due if name in ready or self._tables.lineage.ancestors(name).intersection(ready)]

    def _reconcile(self, names: Sequence[str]) -> Steps[None]:
        return self._reconciler.steps([self._tables.readable[name] for name in names], self._cursor.copied)
