"""What one processing worker has for all its batches."""

import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from restante.runtime.faults import calling
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.ledger.batches import Report
from restante.runtime.messages.drafts import Drafter
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.processing.patience import Patience
from restante.runtime.store.local_pool import CRASH_REPORTS, META
from restante.runtime.store.node import RESTORED
from restante.topology.errors import Unavailable
from restante.topology.receivers import Receiver

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal


def timed_out(timeout: float) -> TimeoutError:
    return TimeoutError(f"The call took more than {timeout:g} s, and was cancelled.")


class WorkerContext:
    def __init__(self, context: NodeContext, receiver: Receiver, heartbeat: Heartbeat) -> None:
        self.context = context
        self.receiver = receiver
        self.heartbeat = heartbeat
        self.target = context.open_target(receiver, context) if receiver.database else None
        self.drafter = Drafter(context.codecs, receiver.name)
        self.patience = Patience()
        self.resource: Any = None
        self._is_open = receiver.opener is None
        self._closing = ExitStack()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that is not this worker's fault, so that the supervisor does not take it for a hang."""
        self.heartbeat.beat(math.inf)
        try:
            yield
        finally:
            self.heartbeat.beat()

    def leave_crash_reports(self, *crash_reports: Report) -> None:
        """Stores the reports that stand if this worker dies."""
        with self.context.report_store(self.receiver.name).write() as txn:
            CRASH_REPORTS.put_all(txn, ((report.batch_id, report) for report in crash_reports))

    @cached_property
    def restored(self) -> int:
        """The last number that a message may have had which was applied before the data folder was restored."""
        with self.context.pool(self.receiver.name).read() as txn:
            return int(META.get(txn, RESTORED, 0))

    @cached_property
    def portal(self) -> "BlockingPortal":
        """The way to the thread that runs async code. A blocking call in the actor's own would stop its transport."""
        from anyio.from_thread import start_blocking_portal

        return self._closing.enter_context(start_blocking_portal())

    def wait_for(self, function: Callable[..., Awaitable[Any]], *arguments: Any, timeout: float) -> Any:
        import anyio

        async def call() -> tuple[Any, BaseException | None]:
            try:
                with anyio.move_on_after(timeout):
                    return await calling.call_async(function, *arguments), None
                raise timed_out(timeout)
            except BaseException as error:  # any but an Exception would end the portal, and every later call with it
                return None, error

        self.heartbeat.extend(timeout + 1)  # cancelling it is better than killing the worker
        result, error = self.portal.call(call)
        if error is not None:
            raise error
        return result

    def run_callbacks(self, timeout: float) -> None:
        """After a commit. Its messages are applied, so a callback that raises is only logged."""
        for callback in self.target.take_callbacks() if self.target else ():
            self.heartbeat.beat(timeout)
            try:
                calling.call(callback)
            except BaseException as raised:
                self.context.on_error(error := calling.failure(raised))
                log.error(
                    "A callback at %r raised after the commit:\n%s", self.receiver.name, error_trace(error).rstrip()
                )
            finally:
                self.heartbeat.beat()

    def open_resource(self) -> None:
        """Runs the lifespan up to its `yield`. One that raises is an outage: no message is to blame."""
        if self._is_open or not (opener := self.receiver.opener):
            return
        self.heartbeat.beat(self.receiver.policy.timeout)
        try:
            if inspect.isasyncgenfunction(opener):
                opener = contextlib.asynccontextmanager(opener)
            elif inspect.isgeneratorfunction(opener):
                opener = contextmanager(opener)
            manager: Any = opener()
            if hasattr(manager, "__aenter__"):
                manager = self.portal.wrap_async_context_manager(manager)
            self.resource, self._is_open = calling.confined(self._closing.enter_context, manager), True
        except BaseException as raised:
            if isinstance(error := calling.failure(raised), Unavailable):
                raise error from None
            self.context.on_error(error)
            log.error("The lifespan of %r raised:\n%s", self.receiver.name, error_trace(error).rstrip())
            raise Unavailable(f"its lifespan raised {error_line(error)}") from None
        finally:
            self.heartbeat.beat()

    def close(self) -> None:
        try:
            calling.confined(self._closing.close)
        except BaseException as raised:
            error = calling.failure(raised)
            log.error("The lifespan of %r raised as it ended:\n%s", self.receiver.name, error_trace(error).rstrip())
        if self.target:
            self.target.close()
