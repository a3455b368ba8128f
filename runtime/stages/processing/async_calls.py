"""Runs the calls of `async def` handlers side by side, on anyio, in a thread beside the actor's.

A batch holds at most one message of each object, and none whose parent is unsettled, so its calls need no order.
Several batches run at once. One with a slow call reports the others as they finish.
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
from restante.runtime.ledger.outcomes import LOST_IN_CALL, MAY_HAVE_RUN
from restante.runtime.scheduling.mailbox import Mailbox
from restante.runtime.stages.processing.handlers import HandlerJob
from restante.runtime.stages.processing.progress import BatchProgress
from restante.runtime.stages.processing.worker_context import WorkerContext, timed_out
from restante.topology.errors import StoreError, Unavailable
from restante.topology.policies import Policy

INTERIM_SECONDS = 0.05


class AsyncBatch(BatchProgress):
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
    def __init__(self, worker_context: WorkerContext, most: int, wake: Callable[[], None]) -> None:
        self._worker_context = worker_context
        self._wake = wake
        self._most = most
        self._heartbeat = worker_context.heartbeat.for_async_thread()
        self._changed = threading.Condition()
        self._mailbox: Mailbox[int] = Mailbox()
        self._waiting: dict[int, deque[AsyncBatch]] = {}  # by priority: those with calls to start
        self._runners = 0
        self._abort: BaseException | None = None  # for the actor's thread to raise
        self.batches: dict[int, AsyncBatch] = {}

    def start(self, job: HandlerJob, policy: Policy) -> None:
        running = AsyncBatch(job, policy)
        if not running.acknowledges_each:
            self._worker_context.leave_crash_reports(running.first_crash_report())
        with self._changed:
            self.batches[running.batch.id] = running
            if running.todo:
                self._waiting.setdefault(running.batch.priority, deque()).append(running)
            more = min(self._most - self._runners, len(running.todo))
            self._runners += more
        with self._worker_context.waiting():  # a handler may be blocking the loop, and then its own timeout decides
            self._worker_context.portal.start_task_soon(self._start_runners, more)

    def reports(self) -> list[tuple[Report, BaseException | None]]:
        """What there is to file, each with the error that asks for a pause. Finished batches are forgotten."""
        now, due = time.perf_counter(), []
        with self._changed:
            if self._abort:
                raise self._abort
            for running in list(self.batches.values()):
                ended = running.started - len(running.open)
                is_slow = ended > running.reported and now > running.reported_at + INTERIM_SECONDS
                if running.has_finished or running.pause or is_slow:
                    report = running.report(running.todo, [*running.open, *running.todo[running.started :]])
                    due.append((report, running.pause))
                    running.measure(report)
                    running.reported, running.reported_at, running.pause = ended, now, None
                if running.has_finished:
                    del self.batches[running.batch.id]
        return due

    def cancel(self) -> None:
        """Gives back the calls that have not started."""
        with self._changed:
            for running in self.batches.values():
                running.todo = running.todo[: running.started]
            self._waiting.clear()

    def wait_until_finished(self) -> None:
        with self._worker_context.waiting(), self._changed:
            self._changed.wait_for(lambda: all(running.has_finished for running in self.batches.values()))

    async def _start_runners(self, runners: int) -> None:
        async with anyio.create_task_group() as group:
            for _ in range(runners):
                group.start_soon(self._runner)

    async def _runner(self) -> None:
        while taken := self._next():
            running, at = taken
            try:
                await self._call(running, at)
            except BaseException as error:  # even a cancellation is the handler's own: nobody cancels a runner
                self._raised(running, at, error)
            with self._changed:
                running.open.remove(at)
                if running.has_finished or running.pause:
                    self._changed.notify_all()
                    self._wake()

    def _next(self) -> tuple[AsyncBatch, int] | None:
        with self._changed:
            if not self._waiting:
                self._runners -= 1
                return None
            priority = self._mailbox.choose({level: (level, 0) for level in self._waiting})
            running = (queue := self._waiting[priority])[0]
            running.open.add(at := running.todo[running.started])
            running.started += 1
            if running.started == len(running.todo):
                queue.popleft()
                if not queue:
                    del self._waiting[priority]
            return running, at

    async def _call(self, running: AsyncBatch, at: int) -> None:
        if running.acknowledges_each:
            with self._changed:  # the others' too, so that a call that has ended since is not counted as lost
                acknowledging = [each for each in self.batches.values() if each.acknowledges_each and each.started]
                crash_reports = [
                    each.report(each.todo[: each.started], each.open, LOST_IN_CALL) for each in acknowledging
                ]
            try:
                self._worker_context.leave_crash_reports(*crash_reports)
            except StoreError as error:
                raise Unavailable(str(error)) from None
        timeout = running.policy.timeout
        with running.job.tracing((at,)):
            with anyio.move_on_after(timeout) as scope:
                await self._watched(
                    running.job.call_concurrently(at), running.batch.id, running.batch.message_ids[at], timeout
                )
            if scope.cancelled_caught:
                raise timed_out(timeout)

    @types.coroutine
    def _watched(
        self, call: Coroutine[Any, Any, None], batch: int, message_id: int, timeout: float
    ) -> Generator[Any, Any, None]:
        """Marks the heartbeat between two awaits, so a call that kills or blocks the process is told from the rest."""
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

    def _raised(self, running: AsyncBatch, at: int, raised: BaseException) -> None:
        try:
            error = calling.failure(raised)
        except BaseException as abort:
            self._abort = abort
            self.cancel()
            return
        if isinstance(error, Unavailable):
            self.cancel()
        outcome = (
            MAY_HAVE_RUN
            if isinstance(error, Unavailable)
            else running.job.explain(error, at) or running.error(error, at)
        )
        with self._changed:
            running.outcomes[at] = outcome
            running.pause = error if isinstance(error, Unavailable) else running.pause
