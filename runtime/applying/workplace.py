"""What one processing worker has for all its batches."""

import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from restante.runtime import calling
from restante.runtime.applying.patience import Patience
from restante.runtime.drafts import Drafter
from restante.runtime.logs import log
from restante.runtime.rules.batches import Report
from restante.runtime.site import Site
from restante.runtime.slot import Slot
from restante.runtime.store.local_pool import WILLS
from restante.runtime.text import error_line, error_trace
from restante.topology.endpoints import Receiver
from restante.topology.errors import Unavailable

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal


class Workplace:
    def __init__(self, site: Site, receiver: Receiver, slot: Slot) -> None:
        self.site = site
        self.receiver = receiver
        self.slot = slot
        self.target = site.open_target(receiver, site) if receiver.database else None
        self.drafter = Drafter(site.codecs, receiver.name)
        self.patience = Patience()
        self.resource: Any = None
        self._is_open = receiver.opener is None
        self._closing = ExitStack()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that is not this worker's fault, so that the supervisor does not take it for a hang."""
        self.slot.beat(math.inf)
        try:
            yield
        finally:
            self.slot.beat()

    def leave_wills(self, *wills: Report) -> None:
        """The reports that stand if this worker dies."""
        with self.site.desk(self.receiver.name).write() as txn:
            WILLS.put_all(txn, ((will.batch, will) for will in wills))

    @cached_property
    def portal(self) -> "BlockingPortal":
        """The way to the thread that runs async code. A blocking call in the actor's own would stop its transport."""
        from anyio.from_thread import start_blocking_portal

        return self._closing.enter_context(start_blocking_portal())

    def wait_for(self, function: Callable[..., Awaitable[Any]], *arguments: Any, timeout: float) -> Any:
        import anyio

        async def call() -> tuple[Any, BaseException | None]:
            try:
                with anyio.fail_after(timeout):
                    return await calling.call_async(function, *arguments), None
            except BaseException as error:  # any but an Exception would end the portal, and every later call with it
                return None, error

        self.slot.extend(timeout + 1)  # cancelling it is better than killing the worker
        result, error = self.portal.call(call)
        if error is not None:
            raise error
        return result

    def open_resource(self) -> None:
        """Runs the lifespan up to its `yield`. One that raises is an outage: no message is to blame."""
        if self._is_open or not (opener := self.receiver.opener):
            return
        self.slot.beat(self.receiver.policy.timeout)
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
            self.site.on_error(error)
            log.error("The lifespan of %r raised:\n%s", self.receiver.name, error_trace(error).rstrip())
            raise Unavailable(f"its lifespan raised {error_line(error)}") from None
        finally:
            self.slot.beat()

    def close(self) -> None:
        try:
            calling.confined(self._closing.close)
        except BaseException as raised:
            error = calling.failure(raised)
            log.error("The lifespan of %r raised as it ended:\n%s", self.receiver.name, error_trace(error).rstrip())
        if self.target:
            self.target.close()
