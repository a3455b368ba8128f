"""The last resort: notices messages that are ready and do not move, whatever the cause, and tells `status`.

It is a thread of the launcher, so no worker can hold it up. It counts time on the monotonic clock, and leaves its
findings in a heartbeat of its own. Between two looks it advances the daily cleaning, so the time for which that holds
writers up is never counted as a stall.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from restante.runtime.operations import stalls
from restante.runtime.operations.daily_cleaning import DailyCleaning
from restante.runtime.operations.stalls import Location, Ready
from restante.runtime.operations.status import WATCHDOG
from restante.runtime.processes.heartbeat import PATIENCE, Heartbeat, ThreadState
from restante.runtime.scheduling.pool import PROCESSING, Worker
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.damage import naming_damage
from restante.runtime.store.file_locks import is_suspended
from restante.topology.errors import StoreError

STALL_SECONDS = 60.0
LOOK_SECONDS = 5.0
_GLANCE_SECONDS = 0.25  # a call that lasts through it is a long one
_SILENT_SECONDS = 60.0  # after which `status` reports the watchdog itself
_CLEANING_SECONDS = 900.0  # the same, while it may be rewriting a large store
_MOST_SHOWN = 5


class _Standstill(NamedTuple):
    mark: Any
    seconds: float


class Watchdog:
    def __init__(
        self, context: NodeContext, heartbeat_of: Callable[[Worker], Heartbeat], glance: Callable[[], object]
    ) -> None:
        """`glance` lets a moment pass."""
        self._context = context
        self._heartbeat_of = heartbeat_of
        self._glance = glance
        self._lookers: list[Callable[[], Iterator[tuple[Location, Ready]]]] = [partial(stalls.upstream, context)]
        self._lookers += [stalls.AtReceiver(context, receiver) for receiver in context.app.receivers]
        self._still: dict[Location, _Standstill] = {}

    def look(self, seconds: float) -> list[str]:
        """`seconds` have passed since the last look. Returns a sentence for each location that has stalled."""
        locations: dict[Location, Ready] = {}
        for looker in self._lookers:
            with suppress(StoreError), naming_damage(self._context.folder.store):  # `status` names that by itself
                locations.update(looker())
        unmoved = {
            location: ready
            for location, ready in locations.items()
            if location in self._still and self._still[location].mark == ready.mark
        }
        excused = self._excused({worker for ready in unmoved.values() for worker in ready.workers})
        before, found = self._still, []
        self._still = {location: _Standstill(ready.mark, 0.0) for location, ready in locations.items()}
        for location, ready in unmoved.items():
            has_reason = ready.is_paced or excused.issuperset(ready.workers)
            stood = before[location].seconds + (0 if has_reason else seconds)
            with suppress(StoreError):
                if stood < STALL_SECONDS or ready.confirm():
                    self._still[location] = _Standstill(ready.mark, stood)
                    if stood >= STALL_SECONDS:
                        found.append(f"Stalled at {location.stage}, with no move for over a minute: {location.what}.")
        return list(dict.fromkeys(found))

    def _excused(self, workers: set[Worker]) -> set[Worker]:
        """Those in a long call, or behind one on a one-writer database, and those whose problem `status` shows."""
        if not workers:
            return set()
        heartbeats = {worker: self._heartbeat_of(worker) for worker in self._context.layout.workers}
        earlier = {worker: heartbeat.threads() for worker, heartbeat in heartbeats.items()}
        self._glance()
        busy = {worker for worker, heartbeat in heartbeats.items() if _is_at_work(heartbeat, earlier[worker])}
        taken = set(map(self._one_writer_database, busy)) - {None}
        return {
            each
            for each in workers
            if each in busy or self._one_writer_database(each) in taken or heartbeats[each].problem.text
        }

    def _one_writer_database(self, worker: Worker) -> str | None:
        database = self._context.app.receivers[worker.owner].database if worker.stage == PROCESSING else None
        return database.location if database and database.has_one_writer else None


def _is_at_work(heartbeat: Heartbeat, earlier: list[ThreadState]) -> bool:
    """In the same call as a moment ago, or further on in the same batch, and within its timeout."""
    now = time.monotonic()
    for call, before in zip(heartbeat.threads(), earlier):
        # A lifespan is a call too, but has no batch.
        is_in_call = now < call.deadline < math.inf and (call.batch or call.deadline > now + PATIENCE)
        if is_in_call and (call == before or (call.batch == before.batch and call.first > before.first)):
            return not is_suspended(heartbeat.pid)
    return False


def start(context: NodeContext, started: threading.Event, ended: threading.Event) -> None:
    """Watches from when the cluster has started until it has ended."""
    own = Heartbeat(context.folder.heartbeat(WATCHDOG))
    own.claim()
    own.beat(_SILENT_SECONDS)
    thread = threading.Thread(target=_watch, args=(replace(context, files={}), own, started, ended), daemon=True)
    thread.name = "restante watchdog"
    thread.start()


def _watch(context: NodeContext, own: Heartbeat, started: threading.Event, ended: threading.Event) -> None:
    watchdog = Watchdog(
        context, cache(lambda worker: Heartbeat(context.folder.heartbeat(worker))), partial(ended.wait, _GLANCE_SECONDS)
    )
    then, cleaning = time.monotonic(), DailyCleaning(context)
    while not ended.wait(LOOK_SECONDS):
        now = time.monotonic()
        # If this thread was held up, then perhaps all were.
        found, then = watchdog.look(min(now - then, 2 * LOOK_SECONDS)) if started.is_set() else [], now
        if len(found) > _MOST_SHOWN:
            found[_MOST_SHOWN:] = [f"{len(found) - _MOST_SHOWN:,} more places have stalled."]
        own.set_problem("\n".join(found))
        if started.is_set():
            own.beat(_CLEANING_SECONDS)
            cleaning.advance()
        own.beat(_SILENT_SECONDS)
