"""Keeps a sync's target consistent, by writing each cut of the source straight to it in one transaction.

A cut is written only while the exchange holds no message, so the two ways never race. It may be written twice, since it
says how rows are and not how they change. So the log is passed only after the commit, and a kill loses nothing.
"""

import enum
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import TypeVar, cast

from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.capture.cut import Cut, Refused
from restante.connectors.sql.capture.cut_writer import CutWriter
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.reconciliation import FeedContext
from restante.connectors.sql.capture.row_counts import RowCounts
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.reader import Altered, CastFailed, Locked
from restante.connectors.sql.target import SyncTarget
from restante.runtime.faults.text import error_line
from restante.runtime.ports.source import Applied, Forked, Pulled
from restante.runtime.ports.target import Fault
from restante.topology.errors import RestanteError, Unavailable

T = TypeVar("T")
CUTS = "cuts"  # stands for the ledger in the receipt that counts them; the topology's name stands for the receiver
_STORE = Pulled()  # a step that has only the cursor to store
_STEP_SECONDS = 0.1  # a longer cut lets the worker do other things in between
_HOLDING_SECONDS = 0.25  # for which a read may keep the source's writers waiting
_AUDIT_SECONDS = 5.0
_LOCK_SECONDS = 2.0
_PAUSE_FACTOR = 4  # between two reconciliations lies so many times as long as the first took
# Each cut costs both servers a few milliseconds, so under heavy writing more changes are left to gather for one.
_GATHERING_SECONDS_A_CHANGE, _LONGEST_GATHERING_SECONDS = 0.0005, 1.0


class Ending(enum.Enum):
    APPLIED = enum.auto()
    OVERTAKEN = enum.auto()  # by a migration, or by a lock at either end; the next cut may do
    POSTPONED = enum.auto()  # it has a table to reconcile, and that is not due yet
    REFUSED = enum.auto()


class _HoldsUpWriters(Exception):
    pass


class _NotDue(Exception):
    pass


class ConsistentCopy:
    def __init__(
        self,
        capture: Capture,
        tables: SourceTables,
        feed: FeedContext,
        open_target: Callable[[], SyncTarget],
        name: str,
    ) -> None:
        self._capture = capture
        self._tables = tables
        self._feed = replace(feed, is_log_read=lambda: lambda: True, relinked=lambda name, keys: Pulled(), is_cut=True)
        self._open_target = open_target
        self._target: SyncTarget | None = None
        self._receipt = (CUTS, name, 0)
        self._counts = RowCounts()
        self._audit_at = self._reconcile_at = 0.0
        self.follows_on = False  # the target has the last cut, and nothing else has been sent since
        self.gathering_seconds = 0.0  # before the next cut
        self.rest_seconds = 0.0  # until a postponed cut is due
        self.reconciling_seconds = 0.0  # the longest that any cut has spent on it
        self.trouble = ""  # why the last cut was not applied

    def close(self) -> None:
        if self._target:
            self._target.close()
        self._target = None

    def end_rest(self) -> None:
        self._reconcile_at = 0.0

    def steps(self, cursor: Cursor, *, is_hurried: bool) -> Generator[Pulled, None, Ending]:
        """One cut. The cursor may be stored at each step."""
        follows_on, self.follows_on = self.follows_on, False
        self.gathering_seconds, self.rest_seconds, self.trouble = 0.0, 0.0, ""
        try:
            try:
                applied = yield from _now_and_then(self._cut(cursor, follows_on, is_hurried, is_long=False))
            except _HoldsUpWriters:
                applied = yield from _now_and_then(self._cut(cursor, follows_on, is_hurried, is_long=True))
        except _NotDue:
            return Ending.POSTPONED
        except (Locked, Altered) as error:
            self.trouble = str(error) * isinstance(error, Locked)
            return Ending.OVERTAKEN
        except (Unavailable, Forked):
            raise
        except (Refused, RestanteError) as error:
            self.trouble = str(error)
            return Ending.REFUSED
        # An error from here on ends the pull, since only a new one confirms a stored position again.
        for _ in self._capture.pass_all(cursor):
            yield Pulled(applied=applied)
            self._capture.confirm(cursor)
            applied = None
        yield Pulled(applied=applied)
        self.follows_on = True
        return Ending.APPLIED

    def level(self, cursor: Cursor, names: Collection[str]) -> Generator[Pulled, None, bool]:
        """A cut of these tables alone, beside messages that are stuck. Returns whether the target has taken it.

        The log stays where it is. A stuck message may still apply, so the tables are then reconciled once more.
        """
        before, is_applied = {name: deepcopy(cursor.copied[name]) for name in names}, True
        try:
            yield from _now_and_then(self._level(cursor, names))
        except (Refused, RestanteError) as error:
            if isinstance(error, Unavailable | Forked) and not isinstance(error, Locked | Altered):
                raise
            cursor.copied.update(before)
            is_applied = False
        yield Pulled()
        return is_applied

    def _level(self, cursor: Cursor, names: Collection[str]) -> Generator[Pulled, None, None]:
        reader = self._capture.reader
        with closing(Cut(self._capture, self._tables, cursor, self._feed, follows_on=False)) as cut:
            with reader.snapshot():
                self._require_schema()
                cut.ask(names)
                yield from cut.read_rows()
            for name in names:
                cursor.copied[name].ask()
            yield _STORE  # before the commit, so that no kill comes between
            with self._writing(cursor) as target:
                yield from CutWriter(cut, target).steps()
            yield from cut.forgotten.pages()

    def _require_schema(self) -> None:
        if (reader := self._capture.reader).tables() is not self._tables.seen:
            raise Altered(f"{reader.database} is being altered.")

    def _cut(
        self, cursor: Cursor, follows_on: bool, is_hurried: bool, *, is_long: bool
    ) -> Generator[Pulled, None, Applied | None]:
        reader, began = self._capture.reader, time.time()
        with closing(Cut(self._capture, self._tables, cursor, self._feed, follows_on=follows_on)) as cut:
            with ExitStack() as writing, ExitStack() as snapshot:
                snapshot.enter_context(reader.snapshot() if is_long else reader.reading(is_patient=False))
                self._require_schema()
                writer = None
                for step in self._read(cut, is_hurried, is_long):
                    if cut.new_rows:
                        writer = writer or CutWriter(cut, writing.enter_context(self._writing(cursor)))
                        writer.write_ahead()
                    yield step
                is_counted = self._counts.count_source(cut)
                if not (writer or cut.new_rows):  # else rows are still to be read under it
                    snapshot.close()
                if writer or cut or is_counted:
                    writer = writer or CutWriter(cut, writing.enter_context(self._writing(cursor)))
                    yield from writer.steps()
                    self._counts.check_target(writer.target, cut.compared)
                elif is_hurried or time.monotonic() > self._audit_at:
                    self._audit(cursor)
            yield from cut.forgotten.pages()
            cursor.copied.update(cut.progress)
        cursor.is_consistent = not self._tables.held
        self.gathering_seconds = min(cut.changes * _GATHERING_SECONDS_A_CHANGE, _LONGEST_GATHERING_SECONDS)
        return Applied(+writer.written, began) if writer else None

    def _read(self, cut: Cut, is_hurried: bool, is_long: bool) -> Iterator[Pulled]:
        deadline = time.monotonic() + _HOLDING_SECONDS

        def watched(steps: Iterator[Pulled]) -> Iterator[Pulled]:
            for step in steps:
                if not is_long and time.monotonic() > deadline and self._capture.reader.holds_up_writers():
                    raise _HoldsUpWriters
                yield step

        yield from watched(cut.read_log())
        cut.recount(self._counts.suspects)
        if (is_reconciling := bool(cut.to_reconcile)) and time.monotonic() < self._reconcile_at and not is_hurried:
            self.rest_seconds = self._reconcile_at - time.monotonic()
            raise _NotDue
        began = time.monotonic()
        try:
            yield from watched(cut.read_rows())
        except CastFailed as error:
            raise Refused(str(error)) from None
        if is_reconciling:
            seconds = time.monotonic() - began
            self._reconcile_at = time.monotonic() + _PAUSE_FACTOR * seconds
            self.reconciling_seconds = max(self.reconciling_seconds, seconds)

    @contextmanager
    def _using_target(self) -> Iterator[SyncTarget]:
        """Turns the target's errors into what they mean for a cut."""
        target = self._target = self._target or self._open_target()
        try:
            yield target
        except (Unavailable, Forked, Refused, _NotDue):
            raise
        except Exception as error:
            fault, text = target.fault(error), f"{target.database}: {error_line(error)}"
            if fault in (Fault.LOCKED, Fault.CONFLICT):
                raise Locked(text) from None
            raise Unavailable(text) if fault is Fault.OUTAGE else Refused(text) from None
        finally:
            target.rollback()

    @contextmanager
    def _writing(self, cursor: Cursor) -> Iterator[SyncTarget]:
        """The receipt's lock waits for the commit of a worker that was killed."""
        with self._using_target() as target:
            target.begin(nullcontext)
            serial = _check_receipt(target, cursor, target.lock_receipt(self._receipt)[0]) + 1
            target.limit_waits(_LOCK_SECONDS)
            yield target
            target.write_receipt(self._receipt, serial, b"")
            target.commit()
        cursor.cuts, self._audit_at = serial, time.monotonic() + _AUDIT_SECONDS

    def _audit(self, cursor: Cursor) -> None:
        """A restore shows in nothing else while there is nothing to write."""
        if cursor.cuts is not None:
            with self._using_target() as target:
                target.begin_reading()
                _check_receipt(target, cursor, target.read_receipts(*self._receipt[:2]).get(0, (0, b""))[0])
        self._audit_at = time.monotonic() + _AUDIT_SECONDS


def _check_receipt(target: SyncTarget, cursor: Cursor, serial: int) -> int:
    """Returns how many cuts the cursor knows of. The target may have one more, whose commit was not noted here."""
    known = serial if cursor.cuts is None else cursor.cuts
    if not known <= serial <= known + 1:
        cause = (
            f"{known - serial} fewer commits than were made to it: it was restored or replaced"
            if serial < known
            else "commits that the data folder does not know: the folder was restored, or another one writes there too"
        )
        raise Forked(
            f"{target.database} has {cause}. To compare all tables and go on, run `restante resume APP --accept`."
        )
    return known


def _now_and_then(steps: Generator[Pulled, None, T]) -> Generator[Pulled, None, T]:
    """Passes on the steps that have something to store, and of the others enough to show that the worker lives."""
    due = time.monotonic() + _STEP_SECONDS
    with closing(steps):
        while True:
            try:
                step = next(steps)
            except StopIteration as end:
                return cast(T, end.value)
            if any(step) or step is _STORE or time.monotonic() > due:
                yield step
                due = time.monotonic() + _STEP_SECONDS
