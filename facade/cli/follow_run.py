"""`restante sync --follow`: watches both databases, and starts the cluster anew when a migration asks for that."""

import time
from collections.abc import Callable
from contextlib import suppress

from restante.actors.launcher import lock_folder
from restante.cli import foreground
from restante.cli.output import complain, say, say_list
from restante.cli.sync_run import SyncRun
from restante.runtime.faults.text import counted
from restante.runtime.operations.status import Status, StatusReader
from restante.syncing import mirror
from restante.syncing.mirror import Spec
from restante.syncing.pair import Pair, Plan, topology_of
from restante.topology.app import Topology
from restante.topology.errors import Unavailable, UsageError

_POLL_SECONDS = 0.5
_RECHECK_SECONDS = 5.0  # for a problem whose remedy may not show in the tables, such as a GRANT
_SEQUENCES_SECONDS = 10.0
_SETTLING_SECONDS = 2.0
Wait = Callable[[float], object]


class FollowRun(SyncRun):
    is_following = True

    def _go(self, plan: Plan, *, create: bool) -> int:
        is_first, is_filled, told = True, False, list[str]()
        while True:
            spec, app = self._begin(plan.spec)
            plan = plan._replace(spec=spec)
            for text in spec.problems:
                if text not in told:
                    complain(text, prefix="")
            told = spec.problems
            if not spec.tables:
                with open(lock_folder(self._pair.folder), "rb"):  # as a cluster would
                    plan = self._watch(plan, app, time.sleep, create=create)
                continue
            if not is_filled:
                self._install_capture(app)
                is_filled = True
                if self._copy_first(plan, app).tables:
                    plan = self._planned_again(plan, create=create)
                    continue
            try:
                with foreground.running(app, self._http, self._folder) as cluster:
                    self._tell_left_out(plan) if is_first else say_list("Not created:", plan.carried.left_out)
                    tables = counted(len(spec.tables), "table")
                    say(f"Following {tables}. See `restante status {self.folder_name}`; Ctrl-C stops.")
                    is_first = False
                    self._retry_failed(app)
                    plan = self._watch(plan, app, cluster.wait, create=create)
            finally:
                with suppress(Unavailable, UsageError):
                    self._advance_sequences(plan.survey, plan.spec)

    def _planned_again(self, plan: Plan, *, create: bool) -> Plan:
        """After the first copy, in which the target's keys may have been made anew, and the source migrated."""
        with suppress(Unavailable, UsageError):  # `_watch` tries again
            changed = self._pair.plan(plan.survey.again(self._pair.followed()), creates=create, is_first=False)
            self._tell_made(changed)
            return changed._replace(carried=plan.carried.then(changed.carried))
        return plan

    def _watch(self, plan: Plan, app: Topology, wait: Wait, *, create: bool) -> Plan:
        """Returns when either end has changed in a way that takes another topology."""
        reader, told = StatusReader(app), ""
        surveyed_at = advanced_at = time.monotonic()
        is_copying, advanced = True, None
        with foreground.progress("Copying", before=reader.read().total(*foreground.SETTLED)) as show:
            while True:
                began, status = time.monotonic(), reader.read()
                if is_copying := is_copying and not self._is_copied(app, status):
                    show(status)
                unformed = (counts["failed"] for counts in status.sources[mirror.SOURCE].classes.values())
                has_problems = plan.spec.problems or any(unformed)  # as when a row's key has become NULL
                try:
                    if plan.survey.is_outdated() or (has_problems and began > surveyed_at + _RECHECK_SECONDS):
                        survey, surveyed_at = plan.survey.again(self._pair.followed()), began
                        changed = self._pair.plan(survey, creates=create, is_first=False)
                        self._tell_made(changed)
                        if _outline(changed.spec, self._pair) != _outline(plan.spec, self._pair):
                            self._let_settle(plan.spec, changed.spec, wait)
                            return changed
                        self._pair.remember(changed.spec)
                        if changed.survey.theirs != plan.survey.theirs:
                            self._retry_failed(app)
                        plan = changed
                    if not is_copying and (advanced is None or began > advanced_at + _SEQUENCES_SECONDS):
                        if plan.spec.tables:
                            plan.survey.target.reserve_oids()
                        if (now := (status.total("applied"), plan.survey.source.counters())) != advanced:
                            self._advance_sequences(plan.survey, plan.spec)
                        advanced, advanced_at = now, began
                        self._tell_new(plan.survey.source.uncopied())
                except (Unavailable, UsageError) as error:
                    if told != (told := str(error)):
                        complain(told, prefix="Waiting: ")
                wait(min(max(_POLL_SECONDS, 10 * (time.monotonic() - began)), _RECHECK_SECONDS))

    def _let_settle(self, old: Spec, new: Spec, wait: Wait) -> None:
        """The feed has stopped reading a table that has changed. Its last messages are better applied than dropped."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while self._pair.outdated(old, new)[1] and time.monotonic() < deadline:
            wait(0.1)

    def _is_copied(self, app: Topology, status: Status) -> bool:
        copied = self._pair.feed()[1].copied
        is_read = all(name in copied and (copied[name].done or copied[name].is_held) for name in app.classes)
        return is_read and status.total("queued") < 1000


def _outline(spec: Spec, pair: Pair) -> object:
    """What a running cluster has taken from a spec."""
    app = topology_of(spec, pair.folder)
    mirrors = [mapping.mirror for mapping in app.sources[mirror.SOURCE].tables.values()]
    return mirror.shapes(app), mirrors, spec.target_rules, spec.problems, spec.workers
