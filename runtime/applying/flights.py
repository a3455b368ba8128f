"""Runs the calls of `async def` handlers side by side, on anyio, in a thread beside the actor's.

A batch holds at most one message of each object, and none whose parent is unsettled, so its calls need no order.
Several batches are in the air at once. One with a slow call reports the others as they finish.
"""

import math
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any

import anyio

from restante.runtime import calling
from restante.runtime.applying.handlers import HandlerJob
from restante.runtime.applying.tally import DROPPED, MAYBE, Tally
from restante.runtime.applying.workplace import Workplace
from restante.runtime.rules.batches import Report
from restante.runtime.rules.mailbox import Mailbox
from restante.topology.errors import StoreError, Unavailable
from restante.topology.policies import Policy

INTERIM_SECONDS = 0.05


class Flight(Tally):
    job: HandlerJob

    def __init__(self, job: HandlerJob, policy: Policy) -> None:
        super().__init__(job, policy)
        self.open: set[int] = set()
        self.reported = 0  # calls that had ended by the last report
        self.reported_at = self.began

    @property
    def has_landed(self) -> bool:
        return self.started == len(self.todo) and not self.open


class Flights:
    def __init__(self, place: Workplace, most: int, wake: Callable[[], None]) -> None:
        self._place = place
        self._wake = wake
        self._most = most
        self._slot = place.slot.beside()
        self._changed = threading.Condition()
        self._mailbox: Mailbox[int] = Mailbox()
        self._waiting: dict[int, deque[Flight]] = {}  # by priority: those with calls to start
        self._runners = 0
        self._abort: BaseException | None = None  # for the actor's thread to raise
        self.flights: dict[int, Flight] = {}

    def start(self, job: HandlerJob, policy: Policy) -> None:
        flight = Flight(job, policy)
        if not flight.acknowledges_each:
            self._place.leave_wills(flight.first_will())
        with self._changed:
            self.flights[flight.batch.id] = flight
            if flight.todo:
                self._waiting.setdefault(flight.batch.priority, deque()).append(flight)
            more = min(self._most - self._runners, len(flight.todo))
            self._runners += more
        with self._place.waiting():  # a handler may be blocking the loop, and then its own timeout decides
            self._place.portal.start_task_soon(self._crew, more)

    def reports(self) -> list[tuple[Report, BaseException | None]]:
        """What there is to file, each with the error that asks for a pause. Landed flights are forgotten."""
        now, due = time.perf_counter(), []
        with self._changed:
            if self._abort:
                raise self._abort
            for flight in list(self.flights.values()):
                ended = flight.started - len(flight.open)
                is_slow = ended > flight.reported and now > flight.reported_at + INTERIM_SECONDS
                if flight.has_landed or flight.pause or is_slow:
                    report = flight.report(flight.todo, [*flight.open, *flight.todo[flight.started :]])
                    due.append((report, flight.pause))
                    flight.measure(report)
                    flight.reported, flight.reported_at, flight.pause = ended, now, None
                if flight.has_landed:
                    del self.flights[flight.batch.id]
        return due

    def ground(self) -> None:
        """Gives back the calls that have not started."""
        with self._changed:
            for flight in self.flights.values():
                flight.todo = flight.todo[: flight.started]
            self._waiting.clear()

    def wait_until_landed(self) -> None:
        with self._place.waiting(), self._changed:
            self._changed.wait_for(lambda: all(flight.has_landed for flight in self.flights.values()))

    async def _crew(self, runners: int) -> None:
        async with anyio.create_task_group() as group:
            for _ in range(runners):
                group.start_soon(self._runner)

    async def _runner(self) -> None:
        while call := self._next():
            flight, at = call
            try:
                await self._call(flight, at)
            except BaseException as error:  # even a cancellation is the handler's own: nobody cancels a runner
                self._raised(flight, at, error)
            with self._changed:
                flight.open.remove(at)
                if flight.has_landed or flight.pause:
                    self._changed.notify_all()
                    self._wake()

    def _next(self) -> tuple[Flight, int] | None:
        with self._changed:
            if not self._waiting:
                self._runners -= 1
                return None
            priority = self._mailbox.choose({level: (level, 0) for level in self._waiting})
            flight = (queue := self._waiting[priority])[0]
            flight.open.add(at := flight.todo[flight.started])
            flight.started += 1
            if flight.started == len(flight.todo):
                queue.popleft()
                if not queue:
                    del self._waiting[priority]
            return flight, at

    async def _call(self, flight: Flight, at: int) -> None:
        if flight.acknowledges_each:
            with self._changed:  # the others' too, so that a call that has ended since is not counted as lost
                flights = [each for each in self.flights.values() if each.acknowledges_each and each.started]
                wills = [each.report(each.todo[: each.started], each.open, DROPPED) for each in flights]
            try:
                self._place.leave_wills(*wills)
            except StoreError as error:
                raise Unavailable(str(error)) from None
        timeout = flight.policy.timeout
        with flight.job.tracing((at,)):
            with anyio.move_on_after(timeout) as scope:
                await self._watched(flight.job.call_concurrently(at), flight.batch.id, flight.batch.mids[at], timeout)
            if scope.cancelled_caught:
                raise TimeoutError(f"The call took more than {timeout:g} s, and was cancelled.")

    @types.coroutine
    def _watched(
        self, call: Coroutine[Any, Any, None], batch: int, mid: int, timeout: float
    ) -> Generator[Any, Any, None]:
        """Marks the slot between two awaits, so that a call that kills or blocks the process is told from the rest."""
        resume: Any = call.send
        value, context = None, copy_context()  # a runner's calls would share its variables
        while True:
            self._slot.enter(batch, mid, mid, timeout)
            try:
                awaited = calling.confined(context.run, resume, value)
            except StopIteration:
                return
            finally:
                self._slot.beat(math.inf)
            try:
                resume, value = call.send, (yield awaited)
            except BaseException as error:
                resume, value = call.throw, error

    def _raised(self, flight: Flight, at: int, raised: BaseException) -> None:
        try:
            error = calling.failure(raised)
        except BaseException as abort:
            self._abort = abort
            self.ground()
            return
        if isinstance(error, Unavailable):
            self.ground()
        trouble = MAYBE if isinstance(error, Unavailable) else flight.job.explain(error, at) or flight.error(error, at)
        with self._changed:
            flight.troubles[at] = trouble
            flight.pause = error if isinstance(error, Unavailable) else flight.pause
