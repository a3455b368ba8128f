"""`restante sync`."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from string import digits

from msgspec.structs import replace

from restante.actors import wiring
from restante.cli import foreground
from restante.cli.output import FAILURE, UNSETTLED, complain, say, say_list
from restante.connectors.opening import install_capture
from restante.connectors.sql.reader import Altered
from restante.runtime.faults.text import counted
from restante.runtime.ledger.records import Kind
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.time_text import duration
from restante.syncing import mirror, sequences
from restante.syncing.first_copy import Copied, FirstCopy, Show
from restante.syncing.mirror import Spec
from restante.syncing.pair import Pair, Plan, topology_of
from restante.syncing.retention import retained_bytes
from restante.syncing.survey import Survey
from restante.topology.app import Topology
from restante.topology.errors import RestanteError

_MOST_CAUSES = 10


class SyncRun:
    is_following = False

    def __init__(self, pair: Pair, workers: int | None = None, http: str | None = None) -> None:
        self._pair = pair
        self._workers = workers
        self._http = http
        self._first_copy = FirstCopy(pair, workers)
        self._began = time.monotonic()
        self._left_out: set[str] = set()  # as told so far
        self._folder = os.path.relpath(pair.folder.path)
        self.folder_name = shlex.quote(self._folder)

    def run(self, *, create: bool) -> int:
        pair, follow = self._pair, self.is_following
        follows = follow or bool(pair.followed())  # a plain sync of a followed pair catches up
        if pair.earlier() and pair.folder.is_running():
            raise RestanteError(f"This sync is already running; see `restante status {self.folder_name}`.")
        with pair.surveying(follows=follows, workers=self._workers) as survey:
            try:
                with foreground.interruptible():
                    plan = self._first_plan(self._first_copy.recover(survey), create=create)
                    self._tell_made(plan)
                    return self._go(plan, create=create)
            except foreground.Interrupted:
                rest = "The same command goes on from here" if follows else "The copy is incomplete; run it again"
                say(f"Stopped. {rest}.")
                if follows and retained_bytes(survey.source.database, pair.name, mirror.SOURCE) is not None:
                    say("Its replication slot keeps the source's log until it runs again, or `restante uninstall`.")
                return 0 if follow else FAILURE

    def _first_plan(self, survey: Survey, *, create: bool) -> Plan:
        while True:
            with suppress(Altered):  # by a migration that is going on
                if not self.is_following:
                    self._pair.require_followed_tables(survey)
                self._pair.check(survey, creates=create)
                return self._pair.plan(survey, creates=create)
            survey = survey.again(self._pair.followed())

    def _tell_made(self, plan: Plan) -> None:
        if tables := [each for each in plan.carried.done if each.additions and each.additions.tables]:
            say(f"Created {counted(len(tables), 'table')} in {self._pair.target}.")
        for each in plan.carried.done:
            if each not in tables:
                say(f"Carried over: {each.text}")

    def _tell_left_out(self, plan: Plan) -> None:
        say_list("Not created:", plan.carried.left_out)
        self._tell_new(plan.survey.left_out())

    def _tell_new(self, left_out: list[str]) -> None:
        subjects = {text.lstrip(digits): text for text in left_out}  # a count that grows is no news
        say_list("Left out:", [text for subject, text in subjects.items() if subject not in self._left_out])
        self._left_out.update(subjects)

    @staticmethod
    def _tell_missing(app: Topology) -> None:
        failures = Review(wiring.context_of(app)).failures(Selection([mirror.TARGET]))
        causes = Counter(each.error for each in failures if each.kind in (Kind.MISSING_ROW, Kind.MISSING_PARENT))
        shown = [f"{counted(count, 'row')}: {text}" for text, count in causes.most_common(_MOST_CAUSES)]
        more = [f"and {len(causes) - len(shown):,} more"] * (len(causes) > len(shown))
        say_list("Not copied, for want of a parent:", shown + more)

    def _begin(self, spec: Spec) -> tuple[Spec, Topology]:
        pair = self._pair
        if spec.tables:
            wiring.check(topology_of(spec, pair.folder))  # before anything is stored
        if not pair.followed():
            pair.forget()  # a one-off copy that did not finish is made anew, since the source may have changed
        spec = pair.switch_to(spec)
        return spec, topology_of(spec, pair.folder)

    def _install_capture(self, app: Topology) -> None:
        for text in install_capture(app, of_sync=True):
            complain(text, prefix="")

    @staticmethod
    def _retry_failed(app: Topology) -> None:
        """The target may have been altered to take them."""
        if StatusReader(app).read().counts(mirror.TARGET)["failed"]:
            Review(wiring.context_of(app), "the sync").retry(Selection([mirror.TARGET]))

    @staticmethod
    def _advance_sequences(survey: Survey, spec: Spec) -> None:
        sequences.advance(survey.target, sequences.paired(survey.source, survey.target, spec.tables, survey.choice))

    def _copy_first(self, plan: Plan, app: Topology) -> Copied:
        @contextmanager
        def showing() -> Iterator[Show]:
            with (
                foreground.serving(app, self._http, self._folder),
                foreground.meter("Copying") as show,
            ):
                yield show

        made = [table.name for each in plan.carried.done if each.additions for table in each.additions.tables]
        return self._first_copy.run(plan.survey, plan.spec, app, made, showing)

    def drain(self, survey: Survey, spec: Spec, label: str, total: Callable[[], int | None]) -> tuple[Status, int]:
        """Also returns how many messages it applied. A one-off run that leaves none removes its data folder."""
        spec, app = self._prepare(spec)
        return self._drain(survey, spec, app, label, total, is_needed=bool(spec.tables))

    def _prepare(self, spec: Spec) -> tuple[Spec, Topology]:
        spec, app = self._begin(replace(spec, catches_up=spec.follows))
        self._install_capture(app)
        return spec, app

    def _drain(
        self, survey: Survey, spec: Spec, app: Topology, label: str, total: Callable[[], int | None], *, is_needed: bool
    ) -> tuple[Status, int]:
        status = before = StatusReader(app).read()
        if is_needed:
            with (
                foreground.running(app, self._http, self._folder) as cluster,
                foreground.progress(label, total(), before.total(*foreground.SETTLED)) as show,
            ):
                self._retry_failed(app)
                status = cluster.drain(progress=show)
        self._advance_sequences(survey, spec)
        if not (status.unsettled or spec.follows):
            self._pair.forget()
        return status, status.total("applied") - before.total("applied")

    def _go(self, plan: Plan, *, create: bool) -> int:
        survey, (spec, app) = plan.survey, self._prepare(plan.spec)
        # Counted while the copy begins.
        total = cache(lambda: None if spec.follows else sum(map(survey.source.count, spec.tables.values())))
        # Equal rows of a table with no key are one message.
        is_miscounted = not (spec.follows or all(spec.keys.values())) and all(
            survey.target.is_empty(twin.own_rows) for twin in survey.twins.values()
        )
        first = self._copy_first(plan._replace(spec=spec), app) if spec.tables else Copied(is_complete=True)
        left = (lambda: None) if first.rows else total
        status, applied = self._drain(survey, spec, app, "Copying", left, is_needed=not first.is_complete)
        rows = counted(
            total() or 0 if is_miscounted and applied and not status.unsettled else first.rows + applied, "row"
        )
        tables, seconds = counted(len(spec.tables), "table"), time.monotonic() - self._began
        say(f"Copied {rows} of {tables} in {duration(seconds)}, with foreign keys enforced.")
        self._tell_left_out(plan)
        if status.total("failed"):
            self._tell_missing(app)
        for text in filter(None, [*status.problems, foreground.left_over(status, self.folder_name)]):
            say(text)
        if (spec.follows or status.problems) and survey.has_other_columns():
            say("A migration has overtaken this sync; run the same command again.")
            return UNSETTLED
        return UNSETTLED if status.unsettled or status.problems else 0
