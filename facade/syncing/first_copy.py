"""The first copy of a sync: it fills empty tables straight from the source, before any cluster starts.

It only ever saves work. A table that it leaves out or is unsure of is compared afterwards, which sends the rest as
messages. So a part is simply given up when anything is wrong with it.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from restante.actors.forks import forked
from restante.actors.launcher import lock_folder
from restante.actors.wiring import context_of
from restante.connectors.opening import connector
from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk import planning
from restante.connectors.sql.bulk.base import BulkWriter
from restante.connectors.sql.bulk.copier import Copier, Ends
from restante.connectors.sql.bulk.journal import Journal, journals_about
from restante.connectors.sql.bulk.restoring import Restorer
from restante.runtime.faults.logs import log
from restante.runtime.operations.drain import PATIENCE
from restante.runtime.store.node import CopyState, TableCopy
from restante.syncing import mirror
from restante.syncing.filling import Crew, Filling, Tally, Work, restore
from restante.syncing.handover import Handover, Outcome
from restante.syncing.mirror import Spec
from restante.syncing.pair import Pair
from restante.syncing.survey import Survey
from restante.topology.app import Topology
from restante.topology.errors import Unavailable, UsageError
from restante.topology.tables import Extra

_WORKERS = max(2, min(4, os.cpu_count() or 1))  # more than there are cores only queue up to extend the same table
_PAUSE_SECONDS = 1.0  # before another attempt
_STATUS_SECONDS = 0.25
Show = Callable[[int, int], None]  # takes the rows done, and the rows in all


class Copied(NamedTuple):
    rows: int = 0
    tables: int = 0  # that it has taken on
    is_complete: bool = False  # the target has all tables as of one instant


@contextmanager
def _writer_of(survey: Survey) -> Iterator[BulkWriter]:
    writer = connector(survey.target.database).bulk_writer(survey.target.database)
    with writer.db:
        yield writer


def is_unfinished(survey: Survey) -> bool:
    """Whether a first copy of any chosen table is under way, or was cut short."""
    with _writer_of(survey) as writer:
        return bool(journals_about(writer, list(survey.twins.values())))


class FirstCopy:
    def __init__(self, pair: Pair, workers: int | None) -> None:
        self._pair = pair
        self._workers = 1 if connector(pair.target).has_one_writer else workers or _WORKERS
        self._tally = Tally()

    def recover(self, survey: Survey) -> Survey:
        """Makes the indexes and keys that an earlier copy has left out. Nothing else can be done without them."""
        with _writer_of(survey) as writer:
            journals = self._take_over(survey, writer)
        return survey.again(survey.earlier) if journals else survey

    def _take_over(self, survey: Survey, writer: BulkWriter) -> list[Journal]:
        twins = list(survey.twins.values())
        for journal in (journals := journals_about(writer, twins)):
            with writer.db.writing():
                journal.take_over({twin.sql for twin in twins})
            if journal.postponed():
                self._disconnect(survey, writer)
                with forked(Restorer(journal), self._workers) as forks:
                    restore(Crew(forks, lambda: None), journal)
        return journals

    @staticmethod
    def _disconnect(survey: Survey, writer: BulkWriter) -> None:
        """Before a fork. Each connects again on its next use."""
        for each in (survey.source, survey.target, writer.db):
            each.close()

    def run(
        self,
        survey: Survey,
        spec: Spec,
        app: Topology,
        made: Collection[str],
        showing: Callable[[], AbstractContextManager[Show]],
    ) -> Copied:
        """`made` are the tables that `--create` has just made. After an outage it goes on as after a kill."""
        lock, failing_since, told = lock_folder(self._pair.folder), time.monotonic(), ""
        try:
            while True:
                before = self._tally.copied.total()
                try:
                    with _writer_of(survey) as writer:
                        return self._attempt(survey, spec, app, writer, made, showing)
                except Unavailable as error:
                    if not told or self._tally.copied.total() > before:
                        failing_since = time.monotonic()
                    if not spec.follows and time.monotonic() > failing_since + PATIENCE:
                        raise
                    if told != (told := str(error)):
                        log.warning("The first copy will go on: %s", told)
                made = ()
                time.sleep(_PAUSE_SECONDS)
        finally:
            os.close(lock)

    def _attempt(
        self,
        survey: Survey,
        spec: Spec,
        app: Topology,
        writer: BulkWriter,
        made: Collection[str],
        showing: Callable[[], AbstractContextManager[Show]],
    ) -> Copied:
        journals = self._take_over(survey, writer)
        journal = journals[0] if journals else Journal(writer, writer.db.home())
        begun = self._begun(survey, journals)
        source, target = (connector(end.database).bulk_reader(end) for end in (survey.source, survey.target))
        handover, names = Handover(context_of(app), survey.source), list[str]()
        if self._pair.feed()[0].cursor is None and writer.can_take_from(source):
            names = _eligible(survey, spec, begun, handover)
        self._release(journal, [survey.twins[name].sql for name in begun if name not in names])
        if not (names and self._claim(journal, survey, [name for name in names if name not in begun])):
            self._release(journal, [survey.twins[name].sql for name in begun if name in names])
            return Copied(self._tally.copied.total())
        mappings = {mapping.table: mapping for mapping in app.sources[mirror.SOURCE].tables.values()}
        tables = {
            name: Ends(
                BoundTable(mappings[name], {name: survey.ours[name]}, survey.source),
                BoundTable(mappings[name], {survey.twins[name].name: survey.twins[name]}, survey.target),
            )
            for name in names
        }
        shares_snapshot, tally = source.can_share_snapshots(), self._tally
        copier = Copier((source, target), journal, tables, survey.ours, is_followed=spec.follows)
        self._disconnect(survey, writer)
        with forked(copier, self._workers) as forks, showing() as show:
            classes = {name: mapping.message_class.name for name, mapping in mappings.items()}
            crew = Crew(forks, _Ticker(tally, show, handover, classes))
            work = Work(tables, [name for name in made if name in tables], begun & tables.keys())
            Filling(crew, journal, work, tally).run(shares_snapshot=shares_snapshot)
        if spec.follows or tally.unsure:
            self._hand_over(journal, work, handover, is_followed=spec.follows)
        self._release(journal, [survey.twins[name].sql for name in names])
        return Copied(tally.copied.total(), len(names), not (spec.follows or tally.unsure))

    def _begun(self, survey: Survey, journals: list[Journal]) -> set[str]:
        """The tables whose copy can go on. The claims on the others are released."""
        names, begun = {twin.sql: name for name, twin in survey.twins.items()}, set[str]()
        for journal in journals:
            claims = journal.claims()
            own = [sql for sql, pair in claims.items() if pair == self._pair.name and sql in names]
            kept = [sql for sql in own if journal is journals[0] and not _is_empty(survey, names[sql])]
            self._release(journal, claims.keys() - kept)
            begun.update(names[sql] for sql in kept)
        return begun

    def _claim(self, journal: Journal, survey: Survey, names: list[str]) -> bool:
        try:
            with journal.writer.db.writing():
                journal.claim([survey.twins[name] for name in names], self._pair.name)
        except UsageError:  # a table has rows after all, or the role may not make a journal
            return False
        return True

    @staticmethod
    def _release(journal: Journal, tables: Collection[str]) -> None:
        if tables:
            with journal.writer.db.writing():
                journal.release(tables)

    def _hand_over(self, journal: Journal, work: Work, handover: Handover, *, is_followed: bool) -> None:
        with journal.writer.db.writing():  # the parts have to be on the target's disk before the cursor tells of them
            journal.hold(*(ends.twin.table.sql for ends in work.tables.values()))
        if is_followed:
            handover.count_as_cut()
        else:
            handover.mark(is_followed=False)
        outcomes = {}
        for name, ends in work.tables.items():
            is_equal = name not in self._tally.unsure
            # As for the feed, a table that was found empty stays the sync's own, unless others are known to have
            # written there. A one-off sync presumes that only within one run.
            is_presumed = is_followed or name not in work.resumed
            is_owned = is_equal or journal.has_only_own_rows(ends.twin.table, may_count=is_presumed)
            outcomes[name] = Outcome(is_equal, is_owned, self._tally.copied[name])
        handover.store(outcomes)


class _Ticker:
    def __init__(self, tally: Tally, show: Show, handover: Handover, classes: Mapping[str, str]) -> None:
        """`classes` are by table."""
        self._tally, self._show, self._handover, self._classes = tally, show, handover, classes
        self._stored, self._next_at = CopyState(), 0.0

    def __call__(self) -> None:
        tally = self._tally
        done, in_all = tally.done.total(), tally.done.total() + tally.left.total()
        if not in_all:  # the tables are still being measured
            return
        self._show(done, in_all)
        if (now := time.monotonic()) < self._next_at:
            return
        tables = {
            self._classes[name]: TableCopy(
                rows, rows + tally.left[name] if tally.parts[name] or name in tally.unsure else None
            )
            for name, rows in tally.done.items()
        }
        if (state := CopyState(rows_done=done, rows_in_all=in_all, tables=tables)) != self._stored:
            self._handover.show(state)
            self._stored, self._next_at = state, now + _STATUS_SECONDS


def _is_empty(survey: Survey, name: str) -> bool:
    return survey.target.is_empty(survey.twins[name].own_rows)


def _eligible(survey: Survey, spec: Spec, begun: Collection[str], handover: Handover) -> list[str]:
    """The tables that can be filled here. For a follower, this marks the log."""
    if spec.follows and spec.extra is Extra.KEEP:  # the data folder has to record each row that is sent
        return []
    with survey.target.reading():
        fit = {
            name
            for name in spec.tables
            if not survey.twins[name].triggers and (name in begun or _is_empty(survey, name))
        }
    if not spec.follows:  # a second snapshot for the others would have every table compared, which saves nothing
        return list(spec.tables) if len(fit) == len(spec.tables) else []
    fit = fit.intersection(handover.mark(is_followed=True)) if fit else fit
    names = {survey.twins[name].name: name for name in spec.tables}
    parents = {
        name: [names[key.parent] for key in survey.twins[name].foreign_keys if key.parent in names]
        for name in spec.tables
    }
    return [name for name in spec.tables if name in fit and planning.ancestors(name, parents) <= fit]
