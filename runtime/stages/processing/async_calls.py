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

from restante.runtime.faults import calling
from restante.runtime.ledger.batches import Report
from restante.runtime.scheduling.mailbox import Mailbox
from restante.runtime.stages.processing.handlers import HandlerJob
from restante.runtime.stages.processing.progress import DROPPED, MAYBE, BatchProgress
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.topology.errors import StoreError, Unavailable
from restante.topology.policies import Policy

INTERIM_SECONDS = 0.05


class AsyncCall(BatchProgress):
    job: HandlerJob

    def __init__(self, job: HandlerJob, policy: Policy) -> None:
        super().__init__(job, policy)
        self.open: set[int] = set()
        self.reported = 0  # calls that had ended by the last report
        self.reported_at = self.began

    @property
    def has_finished(self) -> bool:
        return self.started == len(self.todo) and not self.open


class AsyncCalls:
    def __init__(self, place: WorkerContext, most: int, wake: Callable[[], None]) -> None:
        self._place = place
        self._wake = wake
        self._most = most
        self._heartbeat = place.heartbeat.beside()
        self._changed = threading.Condition()
        self._mailbox: Mailbox[int] = Mailbox()
        self._waiting: dict[int, deque[AsyncCall]] = {}  # by priority: those with calls to start
        self._runners = 0
        self._abort: BaseException | None = None  # for the actor's thread to raise
        self.async_calls: dict[int, AsyncCall] = {}

    def start(self, job: HandlerJob, policy: Policy) -> None:
        call = AsyncCall(job, policy)
        if not call.acknowledges_each:
            self._place.leave_crash_reports(call.first_crash_report())
        with self._changed:
            self.async_calls[call.batch.id] = call
            if call.todo:
                self._waiting.setdefault(call.batch.priority, deque()).append(call)
            more = min(self._most - self._runners, len(call.todo))
            self._runners += more
        with self._place.waiting():  # a handler may be blocking the loop, and then its own timeout decides
            self._place.portal.start_task_soon(self._crew, more)

    def reports(self) -> list[tuple[Report, BaseException | None]]:
        """What there is to file, each with the error that asks for a pause. Landed flights are forgotten."""
        now, due = time.perf_counter(), []
        with self._changed:
            if self._abort:
                raise self._abort
            for call in list(self.async_calls.values()):
                ended = call.started - len(call.open)
                is_slow = ended > call.reported and now > call.reported_at + INTERIM_SECONDS
                if call.has_finished or call.pause or is_slow:
                    report = call.report(call.todo, [*call.open, *call.todo[call.started :]])
                    due.append((report, call.pause))
                    call.measure(report)
                    call.reported, call.reported_at, call.pause = ended, now, None
                if call.has_finished:
                    del self.async_calls[call.batch.id]
        return due

    def cancel(self) -> None:
        """Gives back the calls that have not started."""
        with self._changed:
            for call in self.async_calls.values():
                call.todo = call.todo[: call.started]
            self._waiting.clear()

    def wait_until_finished(self) -> None:
        with self._place.waiting(), self._changed:
            self._changed.wait_for(lambda: all(call.has_finished for call in self.async_calls.values()))

    async def _crew(self, runners: int) -> None:
        async with anyio.create_task_group() as group:
            for _ in range(runners):
                group.start_soon(self._runner)

    async def _runner(self) -> None:
        while taken := self._next():
            call, at = taken
            try:
                await self._call(call, at)
            except BaseException as error:  # even a cancellation is the handler's own: nobody cancels a runner
                self._raised(call, at, error)
            with self._changed:
                call.open.remove(at)
                if call.has_finished or call.pause:
                    self._changed.notify_all()
                    self._wake()

    def _next(self) -> tuple[AsyncCall, int] | None:
        with self._changed:
            if not self._waiting:
                self._runners -= 1
                return None
            priority = self._mailbox.choose({level: (level, 0) for level in self._waiting})
            call = (queue := self._waiting[priority])[0]
            call.open.add(at := call.todo[call.started])
            call.started += 1
            if call.started == len(call.todo):
                queue.popleft()
                if not queue:
                    del self._waiting[priority]
            return call, at

    async def _call(self, call: AsyncCall, at: int) -> None:
        if call.acknowledges_each:
            with self._changed:  # the others' too, so that a call that has ended since is not counted as lost
                async_calls = [each for each in self.async_calls.values() if each.acknowledges_each and each.started]
                crash_reports = [each.report(each.todo[: each.started], each.open, DROPPED) for each in async_calls]
            try:
                self._place.leave_crash_reports(*crash_reports)
            except StoreError as error:
                raise Unavailable(str(error)) from None
        timeout = call.policy.timeout
        with call.job.tracing((at,)):
            with anyio.move_on_after(timeout) as scope:
                await self._watched(call.job.call_concurrently(at), call.batch.id, call.batch.message_ids[at], timeout)
            if scope.cancelled_caught:
                raise TimeoutError(f"The call took more than {timeout:g} s, and was cancelled.")

    @types.coroutine
    def _watched(
        self, call: Coroutine[Any, Any, None], batch: int, message_id: int, timeout: float
    ) -> Generator[Any, Any, None]:
        """Marks the slot between two awaits, so that a call that kills or blocks the process is told from the rest."""
        resume: Any = call.send
        value, context = None, copy_context()  # a runner's calls would share its variables
        while True:
            self._heartbeat.enter(batch, message_id, message_id, timeout)
            try:
                awaited = calling.confined(context.run, resume, value)
            except StopIteration:
                return
            finally:
                self._heartbeat.beat(math.inf)
            try:
                resume, value = call.send, (yield awaited)
            except BaseException as error:
                resume, value = call.throw, error

    def _raised(self, call: AsyncCall, at: int, raised: BaseException) -> None:
        try:
            error = calling.failure(raised)
        except BaseException as abort:
            self._abort = abort
            self.cancel()
            return
        if isinstance(error, Unavailable):
            self.cancel()
        trouble = MAYBE if isinstance(error, Unavailable) else call.job.explain(error, at) or call.error(error, at)
        with self._changed:
            call.troubles[at] = trouble
            call.pause = error if isinstance(error, Unavailable) else call.pause
