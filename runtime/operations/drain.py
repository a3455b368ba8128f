"""Decides when a running exchange has settled, by watching its stores."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from restante.runtime.ledger import commands
from restante.runtime.ledger.queues import TimerKind
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node
from restante.topology.app import Topology
from restante.topology.errors import RestanteError
from restante.topology.policies import Retry

PATIENCE = 30.0  # seconds without a target, or with a store that fails
_REST_SECONDS = 1.0
_MOST_ECHOES = 10  # or beside an application that keeps writing a drain would never end


class _Progress(NamedTuple):
    settled: int
    waiting: int


def _has_any_to_look_at(status: Status, receiver: str) -> bool:
    timers = status.receivers[receiver].summary.timers
    return bool(status.counts(receiver)["waiting"]) or any(queue.kind is TimerKind.POLL for queue in timers)


def _has_echo(app: Topology) -> bool:
    """Whether a handler writes to a source's database, and so may publish after that source's feeds have caught up."""
    read = {source.database.location for source in app.sources.values() if source.database}
    return any(each.handlers and each.database and each.database.location in read for each in app.receivers.values())


class Audits:
    """Has each target's receipts read. A restore shows in nothing else while there is nothing to apply."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._receivers = [name for name, receiver in context.app.receivers.items() if receiver.keeps_receipts]
        for name in self._receivers:
            with context.pool(name).write() as txn:
                local_pool.META.put(txn, local_pool.AUDIT_WANTED, True)
            context.folder.ring(context.layout.processing(name).workers[0])

    def are_done(self) -> bool:
        self._receivers = list(filter(self._is_wanted, self._receivers))
        return not self._receivers

    def _is_wanted(self, receiver: str) -> bool:
        with self._context.pool(receiver).read() as txn:
            return bool(local_pool.META.get(txn, local_pool.AUDIT_WANTED))


class Drain:
    """Feeds catch up, retries run, and waiting messages get a last look, again and again while that moves any."""

    def __init__(
        self, context: NodeContext, ring: Callable[[Worker], None], problems: Callable[[], list[tuple[float, str]]]
    ) -> None:
        self._context = context
        self._ring = ring
        self._problems = problems
        self._reader = StatusReader(context.app, context.clock)
        self._began = context.clock()
        self._token = 0
        self._may_rest_at: float | None = None  # for feeds
        self._has_rested = False
        self._swept_at: _Progress | None = None
        self._asked_at: _Progress | None = None
        self._patience_with_sources = Pause()
        self._feed_well_at: dict[tuple[str, str], float] = {}
        self._failures_before = {
            (source, feed): state.failures
            for source, each in self._reader.read().sources.items()
            for feed, state in each.feeds.items()
        }
        self.status = self._reader.read()
        self.has_just_asked = False  # for a last look
        self._has_feeds = any(source.feed_names for source in context.app.sources.values())
        self._echoes_left = _MOST_ECHOES * _has_echo(context.app)
        self._ask_to_catch_up()

    def _ask_to_catch_up(self) -> None:
        self._applied_when_asked = self.status.total("applied")
        context, self._token = self._context, secrets.randbits(62) + 1
        self._may_rest_at, self._has_rested = None, False
        if context.layout.other_nodes or self._has_feeds:
            with context.node.write() as txn:
                node.META.put(txn, "drain", self._token)
            for pool in [context.layout.link, *map(context.layout.formation, context.app.sources)]:
                for worker in pool.workers:
                    self._ring(worker)

    def _rest_feeds(self) -> None:
        """Beside steady writers something is always on its way, so feeds that have caught up rest half of the time."""
        now = self._context.clock()
        if self._may_rest_at is None:
            self._may_rest_at = now + _REST_SECONDS
        elif self._has_feeds and now >= self._may_rest_at:
            with self._context.node.write() as txn:
                node.META.put(txn, "feeds rest", Pause.of(_REST_SECONDS, now))
            self._may_rest_at, self._has_rested = now + 2 * _REST_SECONDS, True

    def is_done(self) -> bool:
        """Looks once. Raises RestanteError if waiting longer is useless."""
        if not self._looks_done():
            return False
        if self._echoes_left and self.status.total("applied") != self._applied_when_asked:
            self._echoes_left, self.has_just_asked = self._echoes_left - 1, True
            self._ask_to_catch_up()
            return False
        # A follow-up moves against the order of reading, so one look may miss it.
        has_follow_ups = any(source.has_follow_ups for source in self._context.app.sources.values())
        if has_follow_ups and self._reader.read() != self.status:
            return False
        for name, source in self._context.app.sources.items():
            is_sync = any(mapping.mirror for mapping in source.tables.values())  # which reports its own
            for feed in () if is_sync else source.feed_names:
                if problems := self.status.sources[name].feeds[feed].problems:
                    raise RestanteError(" ".join(problems))
        return True

    def _is_link_behind(self) -> bool:
        with self._context.node.read() as txn:
            return bool(self._context.layout.other_nodes and node.META.get(txn, "link drained") != self._token)

    def _looks_done(self) -> bool:
        with self._context.node.read() as txn:
            self._token = node.META.get(txn, "drain", self._token)  # a drain that began later asks for both
        is_link_behind = self._is_link_behind()  # first, since the link is upstream of all that is read next
        status = self.status = self._reader.read()
        self.has_just_asked = False
        receivers = [status.receivers[name] for name in self._context.app.receivers]
        is_applying = any(each.is_moving and not each.summary.halt for each in receivers)
        is_behind = self._feeds_behind(status) or is_link_behind
        if is_behind or status.is_upstream_moving or is_applying:
            self._check_patience(status, is_quiet=False)
            if not is_behind:
                self._rest_feeds()
            return False
        self._check_patience(status, is_quiet=True)
        if self._awaits_parents(status):
            return False
        progress = _Progress(status.total("applied", "superseded", "filtered", "failed"), status.total("waiting"))
        looking = [name for name in self._context.app.receivers if _has_any_to_look_at(status, name)]
        if progress == self._swept_at or not looking:
            return True
        if self._has_rested:  # so messages may wait for what a feed has yet to read, and new ones may always come
            if self._swept_at and self._swept_at.waiting == progress.waiting:
                return True
            self._ask_to_catch_up()
        self._swept_at, self.has_just_asked = progress, True
        for name in looking:
            with self._context.pool(name).write() as txn:
                local_pool.post_command(txn, commands.Sweep())
            self._ring(self._context.layout.deferral(name))
        return False

    def _awaits_parents(self, status: Status) -> bool:
        """Whether a source has yet to answer. One on another node may be away, so the wait ends if nothing moves."""
        layout, now, unanswered = self._context.layout, self._context.clock(), 0
        for receiver in self._context.app.receivers:
            summary = status.receivers[receiver].summary
            for name, count in summary.unanswered.items():
                if not summary.is_paused(name):
                    sources = layout.sources_of(receiver, name)
                    unanswered += count * any(layout.is_supplied((receiver, source, name)) for source in sources)
        if (progress := _Progress(status.total("applied"), unanswered)) != self._asked_at:
            self._asked_at, self._patience_with_sources = progress, Pause.of(PATIENCE, now)
        return bool(unanswered) and self._patience_with_sources.holds(now)

    def _feeds_behind(self, status: Status) -> bool:
        behind = False
        for name, source in self._context.app.sources.items():
            for feed in source.feed_names:
                state = status.sources[name].feeds.get(feed, node.FeedState())
                failures = state.failures - self._failures_before.get((name, feed), 0)
                waited = abs(self._context.clock() - self._feed_well_at.setdefault((name, feed), self._context.clock()))
                if not state.failures:
                    self._feed_well_at[name, feed] = self._context.clock()
                    self._failures_before[name, feed] = 0
                elif failures and (
                    waited > PATIENCE if state.is_away else state.is_forked or failures >= Retry().attempts
                ):
                    calendars = (each.problem for each in status.calendars if (each.source, each.feed) == (name, feed))
                    raise RestanteError(
                        next(calendars, f"Feed {feed!r} of source {name!r} keeps failing: {state.error}")
                    )
                behind |= state.drained != self._token
        return behind

    def _check_patience(self, status: Status, *, is_quiet: bool) -> None:
        problems = self._problems()
        for name in self._context.app.receivers:
            summary = status.receivers[name].summary
            if summary.halt and is_quiet:
                raise RestanteError(f"Receiver {name!r} is halted. {summary.halt} {commands.HALT_ADVICE}")
            if summary.outage_since and status.receivers[name].is_moving:
                problems.append((summary.outage_since, f"Receiver {name!r} cannot reach its target: {summary.outage}."))
        now = self._context.clock()
        self._began = min(self._began, now)  # the clock may have been set back
        for since, text in problems:
            if is_quiet or now - max(since if since <= now + 1 else 0, self._began) > PATIENCE:
                raise RestanteError(f"{text} The drain gave up; nothing is lost, and the next run goes on from here.")
