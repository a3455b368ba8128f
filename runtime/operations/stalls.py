"""The locations where messages are ready to move, each with a mark that changes whenever they do.

What has a reason to stand still is left out: a pause, a halt, an outage, a class with no route, a wait for a parent.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from restante.runtime.ledger.causes import Tracer
from restante.runtime.ledger.queues import TimerQueue
from restante.runtime.ledger.summary import Summary
from restante.runtime.ledger.transitions import BEHIND, GROUPED, READY, WAITING
from restante.runtime.messages.frames import DELETE
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.schedule_status import is_routed
from restante.runtime.scheduling.pool import DEFERRAL, FORMATION, PROCESSING, Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, registered_keys, schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import Arrived
from restante.runtime.store.records import Lanes

_LATE_SECONDS = 30.0  # of a timer


class Location(NamedTuple):
    stage: str
    what: str  # names the messages, and where they are
    lane: Any = None  # tells locations apart that have one name


class Ready(NamedTuple):
    mark: Any
    workers: list[Worker]  # any of them could move it
    is_paced: bool = False  # by a rate, at this moment
    confirm: Callable[[], bool] = lambda: True  # a costly look, for what the mark alone cannot tell


def _head(txn: Txn, table: Lanes, lane: Any) -> int:
    return table.head(txn, lane).number


def upstream(context: NodeContext) -> Iterator[tuple[Location, Ready]]:
    layout, sources = context.layout, context.app.sources
    with context.node.read() as txn:
        for lane in registered_keys.lanes(txn):
            if lane.source in sources and lane.name in sources[lane.source].formed:
                location = Location(FORMATION, f"the registered keys of {lane.name} at {lane.source!r}", lane)
                yield location, Ready(_head(txn, node.REGISTERED, lane), [layout.former(lane)])
        for source, name in filter(partial(is_routed, layout), schedule.totals(txn)):
            for first in schedule.page(txn, [(source, name)], most=1):
                if first.due <= context.clock():
                    worker = schedule.worker_for(layout, source)
                    yield Location(worker.stage, f"the overdue {name} of {source!r}"), Ready(first.slot, [worker])
        for table, pool, where in (
            (node.OUTBOX, layout.sending, "in the outbox"),
            (node.BUS, layout.routing, "on the bus"),
        ):
            for source, name in table.totals(txn).keys() & layout.routes.keys():
                ready = Ready(_head(txn, table, (source, name)), [pool.worker_for((source, name))])
                yield Location(pool.stage, f"{name} of {source!r} {where}"), ready
        for queue in filter(layout.is_carried, node.QUEUES.totals(txn)):
            receiver, source, name = queue
            location = Location(layout.taker(receiver).stage, f"{name} of {source!r} in the queue of {receiver!r}")
            yield location, Ready(_head(txn, node.QUEUES, queue), [layout.taker(receiver)])


class AtReceiver:
    def __init__(self, context: NodeContext, receiver: str) -> None:
        self._context = context
        self._name = receiver
        self._classes = context.layout.plan(context.app.receivers[receiver]).classes
        self._pool = context.layout.processing(receiver)
        self._explained: dict[str, Any] = {}  # by class: the counts at which all its deletes had a reason to wait

    def __call__(self) -> Iterator[tuple[Location, Ready]]:
        context, at = self._context, self._name
        with context.pool(at).read() as txn:
            if (
                local_pool.FOLLOW_UPS.totals(txn)
                and at in context.app.sources
                and context.app.sources[at].has_follow_ups
            ):
                ready = Ready(_head(txn, local_pool.FOLLOW_UPS, ""), [Worker(FORMATION, at, 0)])
                yield Location(FORMATION, f"the follow-ups of {at!r}"), ready
            if local_pool.COMMANDS.totals(txn):
                ready = Ready(_head(txn, local_pool.COMMANDS, ""), [context.layout.deferral(at)])
                yield Location(DEFERRAL, f"an operator's order to {at!r}"), ready
            summary = local_pool.read_summary(txn)
            if summary.halt or summary.outage:
                return
            for key in local_pool.open_batches(txn):
                location = Location(PROCESSING, f"a batch of {local_pool.open_batch(txn, key).name} at {at!r}", key)
                yield location, Ready(key, [self._pool.worker_for(key.worker_index)])
            is_paced = summary.rate_pause.holds(context.clock())
            for location, ready in [*self._arrivals(txn, summary), *self._ledger(summary)]:
                yield location, ready._replace(is_paced=is_paced)

    def _is_active(self, summary: Summary, name: str) -> bool:
        return name in self._classes and not summary.is_paused(name)

    def _arrivals(self, txn: Txn, summary: Summary) -> Iterator[tuple[Location, Ready]]:
        heads = {stream: local_pool.ARRIVALS.head(txn, stream) for stream in local_pool.ARRIVALS.totals(txn)}
        arrived = {stream: Arrived(*entry.value) for stream, entry in heads.items()}
        for (source, name), entry in heads.items():
            if self._is_active(summary, name) and arrived[source, name].revision <= self._classes[name].revision:
                counts = [summary.counts.get(other) for _, other in _awaited(arrived, (source, name))]
                location = Location(DEFERRAL, f"{name} of {source!r} in the local pool of {self._name!r}")
                yield location, Ready((entry.number, counts), self._pool.workers)

    def _ledger(self, summary: Summary) -> Iterator[tuple[Location, Ready]]:
        at, workers = self._name, self._pool.workers
        for name, counts in summary.counts.items():
            if not self._is_active(summary, name):
                continue
            mark = [count for state, count in enumerate(counts) if state not in (READY, GROUPED, BEHIND)]
            if counts[READY] or counts[GROUPED]:
                # Deletes first let in the backlog of their children, which may take long.
                has_deletes = any(lane.name == name and lane.op == DELETE for lane in summary.ready)
                children = [summary.counts.get(child) for child in self._classes[name].holding_children * has_deletes]
                yield Location(PROCESSING, f"the queued {name} at {at!r}"), Ready((mark, children), workers)
            if counts[WAITING] and name in summary.counted:
                ready = Ready(mark, workers, confirm=partial(self._has_free_delete, name, summary.counts))
                yield Location(DEFERRAL, f"a delete of {name} at {at!r} that waits for nothing"), ready
            for queue, ends in summary.timers.items():
                if queue.name == name:
                    ready = Ready((mark, ends.first), workers, confirm=partial(self._is_late, queue))
                    yield Location(DEFERRAL, f"an overdue retry of {name} at {at!r}", queue), ready

    def _is_late(self, queue: TimerQueue) -> bool:
        """A timer that is further off than its pause allows was set before the clock went back, and is due too."""
        with view(self._context, self._name) as seen:
            if queue not in seen.ledger.timers.ends:
                return False
            left = seen.ledger.timers.peek(queue).due - self._context.clock()
        return not -_LATE_SECONDS < left < 2 * queue.pause + _LATE_SECONDS

    def _has_free_delete(self, name: str, counts: Any) -> bool:
        if self._explained.get(name) == counts:
            return False
        with view(self._context, self._name) as seen:
            ledger, tracer = seen.ledger, Tracer(seen.ledger)
            for object_id, _ in ledger.pending_deletes.items():
                head = ledger.heads.get(object_id)
                if object_id.name == name and head and (head.op, head.state) == (DELETE, WAITING):
                    if object_id not in ledger.running and head.note.due is None and not tracer.blocker(object_id):
                        return True
        self._explained[name] = counts
        return False


def _awaited(arrived: Mapping[Stream, Arrived], stream: Stream) -> list[Stream]:
    """A stream, and all whose frames may have to be admitted before its first."""
    found = [stream]
    for each in found:
        found += [other for other in (arrived[each].after if each in arrived else ()) if other not in found]
    return found
