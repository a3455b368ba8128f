"""Tells the feed of a sync's tables, through its stored state, what the first copy has done."""

from collections.abc import Collection, Mapping
from contextlib import closing, nullcontext
from typing import NamedTuple

from restante.connectors.opening import capture_of, open_target
from restante.connectors.sql.capture.consistent_copy import CUTS
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.connectors.sql.capture.staleness import StalenessChecks
from restante.connectors.sql.reader import SqlReader
from restante.runtime.faults.text import error_line
from restante.runtime.messages.packing import pack
from restante.runtime.operations.published_rows import StoredPublishedRows
from restante.runtime.ports.target import Fault
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.node import FEEDS, SETTLED, CopyState, FeedState
from restante.syncing.mirror import SOURCE, TARGET
from restante.topology.errors import Unavailable, UsageError
from restante.topology.sources import TABLES_FEED

_FEED = SOURCE, TABLES_FEED


class Outcome(NamedTuple):
    """Of one table."""

    is_equal: bool  # to the source's under the snapshot
    is_owned: bool  # it has no rows but the copy's
    rows: int  # that this command has brought


class Handover:
    def __init__(self, context: NodeContext, source: SqlReader) -> None:
        self._context, self._source = context, source
        self._mappings = context.app.sources[SOURCE].tables
        self._cursor = Cursor()

    def mark(self, *, is_followed: bool) -> Collection[str]:
        """Notes where the log is, and each table's version. Returns the tables that the feed can read.

        For a follower this has to come before the snapshot: the feed then finds whatever has happened since.
        """
        context, cursor = self._context, Cursor()
        kind = context.app.sources[SOURCE].capture
        capture = capture_of(self._source, context.app.name, SOURCE, kind) if is_followed else None
        tables = SourceTables(self._source, capture, self._mappings, context.codecs)
        checks = StalenessChecks(None, StoredPublishedRows(context, SOURCE))
        with closing(capture) if capture else nullcontext():
            tables.refresh()
            if capture:
                capture.start(cursor)
            for name, rows in tables.readable.items():
                cursor.copied[name] = progress = checks.first_progress(rows, tables.versions.get(name))
                if capture:
                    checks.check_count(capture, rows, progress, cursor)
        self._cursor = cursor
        return {self._mappings[name].table for name in cursor.copied}

    def show(self, state: CopyState) -> None:
        with self._context.node.write() as txn:
            FEEDS.put(txn, _FEED, FeedState(copy=state))

    def count_as_cut(self) -> None:
        """Gives a follower's copy a receipt, which shows it if the target is ever restored to a time before."""
        context = self._context
        receipt = CUTS, context.app.name, 0
        with closing(open_target(context.app.receivers[TARGET], context)) as target:
            try:
                target.begin(nullcontext)
                self._cursor.cuts = target.lock_receipt(receipt)[0] + 1
                target.write_receipt(receipt, self._cursor.cuts, b"")
                target.commit()
            except Exception as error:
                kind = UsageError if target.fault(error) in (Fault.REFUSED, Fault.OTHER) else Unavailable
                raise kind(f"{target.database}: {error_line(error)}") from None

    def store(self, outcomes: Mapping[str, Outcome]) -> None:
        """The feed takes a table with no outcome for one that it has not seen yet."""
        copied, applied = self._cursor.copied, {}
        for name, progress in list(copied.items()):
            if outcome := outcomes.get(self._mappings[name].table):
                progress.done, progress.is_owned = True, outcome.is_owned
                applied[SOURCE, name, "applied"] = outcome.rows
                if not outcome.is_equal:
                    progress.ask()
            else:
                del copied[name]
        with self._context.node.write() as txn:
            for key, rows in applied.items():
                SETTLED.put(txn, key, SETTLED.get(txn, key, 0) + rows)
            FEEDS.put(txn, _FEED, FeedState(pack(self._cursor.plain())))
