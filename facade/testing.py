"""Runs a topology inside a test: one process, no waiting, and the product's own rules, encoding and stores."""

import tempfile
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from restante.actors.driven import DrivenExchange
from restante.connectors.opening import release_logs
from restante.runtime.faults.calling import Abort
from restante.runtime.faults.text import error_line, safe
from restante.runtime.ledger.records import Head
from restante.runtime.ledger.transitions import APPLIED, FILTERED_OUT, State
from restante.runtime.messages.frames import FILTERED, PUT, FrameView
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.drain import Drain
from restante.runtime.operations.failures import Failure, Selection
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.why import Why
from restante.runtime.publishing import webhooks
from restante.runtime.publishing.decoding import fields_of
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.scheduling.pool import PROCESSING, RECEIVING, Worker
from restante.runtime.stages import receiving
from restante.runtime.stages.base import StepResult
from restante.runtime.stages.sending import Sending
from restante.runtime.store import node, schedule
from restante.runtime.store.node import FEEDS, FeedState
from restante.runtime.store.unformed import Received
from restante.topology.app import Topology
from restante.topology.calendars import CALENDAR_FEED
from restante.topology.errors import UsageError, choices

__all__ = ["Harness"]

_POLLING_SECONDS = 0.5  # after the last work; until the next, nothing can write to a source's database


class _Crash(Abort):
    pass


class _Outcomes:
    """Hears what a ledger settles. The ledger itself keeps only the keys that a rule asks about."""

    def __init__(self) -> None:
        self.states: dict[ObjectId, str | None] = {}  # without their sources

    def admitted(self, first_id: int, object_ids: Sequence[ObjectId], frame: FrameView) -> None:
        pass

    def looked_at(self, object_ids: Sequence[ObjectId]) -> None:
        pass

    def settled(self, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None:
        for object_id, head in zip(object_ids, heads):
            unscoped = ObjectId.of(object_id.name, object_id.key)
            if state is APPLIED:
                self.states[unscoped] = {PUT: "applied", FILTERED: "filtered"}.get(head.op)
            elif state is FILTERED_OUT:
                self.states[unscoped] = self.states.get(unscoped) or "filtered"


class Harness:
    """The data folder is temporary. Databases are the topology's own, unless `databases` gives others by name.

    When a message fails for good, `drain` and `advance` raise what its handler raised. With `raises=False` they do not,
    and the message shows in `state` and `failures`. `advance` does the same for a calendar that is failing.
    """

    def __init__(self, app: Topology, *, databases: Mapping[str, str] | None = None, raises: bool = True) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="restante-")
        self._exchange = DrivenExchange(app, Path(self._folder.name), databases)
        self._context = self._exchange.context
        self._raises = raises
        self._errors: list[BaseException] = []
        self._context.on_error = self._errors.append
        self._outcomes = {name: _Outcomes() for name in app.whole.receivers}
        self._context.observers.update(self._outcomes)
        self._reported: set[tuple[Any, ...]] = set()
        self._routed: list[tuple[str, receiving.RoutedFrame]] = []
        self._crashes = 0
        self._active_at = 0.0  # when users' code may last have run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exchange.close()
        release_logs(self._context.app)
        self._folder.cleanup()

    @property
    def now(self) -> float:
        return self._exchange.now

    def publisher(self, source: str | None = None) -> Publisher:
        """For deletes, ids and registered keys. The name may be left out if there is one source."""
        sources = self._context.app.sources
        declared = {name: each for name, each in sources.items() if not each.has_follow_ups}
        return self._exchange.publishers[_one("source", source, sources if source else declared)]

    def publish(
        self,
        *messages: Any,
        source: str | None = None,
        at: datetime | None = None,
        after: timedelta | None = None,
        id: str | int | None = None,
    ) -> None:
        """Publishes each message on its own. Nothing moves until `drain` or `advance`.

        `at` and `after` schedule them by this harness's clock, which `now` gives in seconds since 1970.
        """
        if id is not None and len(messages) > 1:
            raise UsageError(
                "id= names one message, and the others would be its duplicates; publish each with its own."
            )
        for message in messages:
            self.publisher(source).publish(message, at=at, after=after, id=id)

    def cancel(self, cls: type | str, key: Any, *, source: str | None = None) -> int | None:
        """As `Publisher.cancel`."""
        return self.publisher(source).cancel(cls, key)

    def deliver(
        self,
        to: str,
        body: bytes | str | None,
        headers: Mapping[str, str] | None = None,
        *,
        id: str | None = None,
        key: bytes | None = None,
        subject: str | None = None,
        source: str | None = None,
    ) -> bool:
        """Gives a body to the decoder of a webhook's path or a listener's queue. False if `verify=` refuses it.

        `id`, `key` and `subject` are what a broker would say. With no `id`, each call stands for a new message.
        """
        sources = [each for each in self._context.app.sources.values() if source in (None, each.name)]
        known = [(each.name, name, decoder) for each in sources for name, decoder in each.decoders.items()]
        if len(found := [each for each in known if to in (each[1], each[2].origin)]) != 1:
            hint = choices(to, [name for _, name, _ in found or known])
            raise UsageError(f"{to!r} names {len(found)} webhooks or listeners; name one, with source= too. {hint}")
        ((source, name, decoder),) = found
        data, pairs = body.encode() if isinstance(body, str) else body or b"", (headers or {}).items()
        if decoder.verify:
            if (id, key, subject) != (None, None, None):
                raise UsageError("id=, key= and subject= are for a listener; a webhook has only a body and headers.")
            if not (received := webhooks.verified(name, decoder, data, pairs)):
                return False
        else:
            received = Received(
                name,
                data,
                None,
                headers=fields_of(pairs),
                key=key,
                subject=subject or decoder.origin,
                is_tombstone=body is None,
                sender_id=id or uuid.uuid4().hex,
            )
        if (error := self.publisher(source).accept_received(received)) is not None:
            self._errors.append(error)
        return True

    def drain(self) -> Status:
        """Like `Cluster.drain`. The clock moves as far as pending retries need.

        Scheduled messages are sent if they are due by then, and otherwise stay.
        """
        exchange = self._exchange
        heartbeats = exchange.heartbeats.values()
        drain = Drain(
            self._context,
            lambda worker: None,
            lambda: [heartbeat.problem for heartbeat in heartbeats if heartbeat.problem.text],
        )
        exchange.run(self._step)
        while not drain.is_done():
            if not drain.has_just_asked:
                exchange.now = max(exchange.now, self._next_for_a_drain())
            exchange.run(self._step)
        self._raise_failure()
        return drain.status

    def _next_for_a_drain(self) -> float:
        """The next timer, unless that is a scheduled message's, which a drain does not wait for."""
        exchange = self._exchange
        with self._context.node.read() as txn:
            scheduled = {schedule.next_due(txn, [stream]) for stream in schedule.totals(txn)}
        if (timer := exchange.next_timer()) is None:
            return exchange.now + 1
        return min(timer, exchange.now + 1) if timer in scheduled else timer

    def advance(self, seconds: float) -> None:
        """Moves the clock, and runs all that is due on the way. Each scheduled message is sent at its own time.

        Sending gathers a quick stream of single messages for 20 ms. The clock moves that much further if it must.
        """
        exchange, end = self._exchange, self.now + seconds
        context, self._active_at = self._context, self.now
        try:
            exchange.run(self._step)
            while exchange.now < end:
                exchange.now = max(exchange.now + 1e-6, min(end, exchange.next_timer() or end))
                if not context.polls_databases:  # so a timer has fired, which may have run users' code
                    self._active_at = self.now
                context.polls_databases = self.now < self._active_at + _POLLING_SECONDS
                exchange.run(self._step)
                if not context.polls_databases and self._active_at == self.now:
                    context.polls_databases = True
                    exchange.run(self._step)
        finally:
            context.polls_databases = True
        stages = exchange.stages.values()
        if rests := [each.gathers_until for each in stages if isinstance(each, Sending) and each.gathers_until]:
            exchange.now = max(rests)
            exchange.run(self._step)
        self._raise_failure()
        if self._raises and self._errors:
            self._raise_calendar_failure()

    def redeliver(self) -> None:
        """Has the bus deliver everything so far again. Receivers count those as duplicates."""
        for receiver, routed in self._routed:
            receiving.store(self._context, receiver, [routed])

    def crash_before_acknowledging(self) -> None:
        """Kills the worker after its next batch has run. What follows is up to the delivery promise."""
        self._crashes += 1

    def state(self, cls: type | str, key: Any, *, receiver: str | None = None) -> str | None:
        """That of the object's oldest unsettled message; else "applied" or "filtered"; None if it is not there."""
        codec, name = self._context.codecs[cls], _one("receiver", receiver, self._context.app.receivers)
        findings = Why(self._context).about(codec.name, keys := codec.keys([key]), [name])
        state = findings[0].state if findings else "unknown"
        if state == "unknown":
            return self._outcomes[name].states.get(ObjectId.of(codec.name, keys[0]))
        return None if state == "missing" else state

    def counts(self, receiver: str | None = None) -> dict[str, int]:
        """Messages by state, for the states that have any."""
        counts = StatusReader(self._context.app).read().counts(_one("receiver", receiver, self._context.app.receivers))
        return {state: count for state, count in counts.items() if count}

    def failures(self) -> list[Failure]:
        return list(Review(self._context).failures(self._everywhere(), payloads=True))

    def retry(self) -> int:
        """Retries every failed message, as `restante errors APP retry --all` does."""
        return Review(self._context).retry(self._everywhere())

    def _everywhere(self) -> Selection:
        return Selection(self._context.app.endpoint_names())

    def _step(self, worker: Worker) -> StepResult:
        stage = self._exchange.stages[worker]
        if worker.stage == RECEIVING:
            self._remember_routed_frames()
        if worker.stage == PROCESSING and self._crashes:
            vars(stage)["file_reports"] = _crash
        try:
            result = self._exchange.step(worker)
            if result.to_wake:
                self._active_at = self.now
            return result
        except _Crash:
            self._crashes -= 1
            self._exchange.restart(worker)
            return StepResult(again=True)
        finally:
            vars(stage).pop("file_reports", None)

    def _remember_routed_frames(self) -> None:
        known = {
            (receiver, routed.frame.label.stream, routed.frame.numbers[-1]) for receiver, routed in self._routed[-256:]
        }
        with self._context.node.read() as txn:
            for queue in node.queues(txn):
                for entry in node.QUEUES.entries(txn, queue):
                    data = node.FRAMES.get(txn, (*queue.stream, entry.number))
                    if (queue.receiver, FrameView(data).label.stream, entry.number) not in known:
                        self._routed.append((queue.receiver, receiving.routed_frame(data, node.Queued(*entry.value))))

    def _raise_failure(self) -> None:
        for failure in self.failures() if self._raises and self._errors else ():
            identity = (failure.place, failure.object_id, tuple(failure.history))
            raised = [error for error in self._errors if error_line(error) == failure.error]
            if raised and identity not in self._reported:
                self._reported.add(identity)
                raise raised[-1]

    def _raise_calendar_failure(self) -> None:
        with self._context.node.read() as txn:
            states = [FeedState(*state) for (_, name), state in FEEDS.items(txn) if name.startswith(CALENDAR_FEED)]
        for state in states:
            raised = [error for error in self._errors if state.error in (error_line(error), safe(str(error)))]
            if raised and state.failures and not state.is_away:
                raise raised[-1]


def _crash(*reports: object) -> None:
    raise _Crash


def _one(kind: str, given: str | None, known: Mapping[str, object]) -> str:
    if given is None and len(known) == 1:
        return next(iter(known))
    if given is None or given not in known:
        raise UsageError(f"{kind}= is {given!r}. {choices(given, known)}")
    return given
