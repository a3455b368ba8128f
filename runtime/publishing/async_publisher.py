"""Publishing from async code. The event loop encodes single messages, and threads do all that waits or takes long."""

import contextvars
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import takewhile
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar
from uuid import UUID

import anyio
import anyio.lowlevel

from restante.runtime.messages.drafts import Accepted
from restante.runtime.processes import loading
from restante.runtime.publishing.calls import Call, Progress
from restante.runtime.publishing.commit_queue import CommitQueue
from restante.runtime.publishing.publisher import Publisher
from restante.topology.app import Topology
from restante.topology.classes import Deletion
from restante.topology.errors import UsageError

T = TypeVar("T")


class _Opened(NamedTuple):
    publisher: Publisher
    queue: CommitQueue
    process: int  # a fork has neither the queue's thread nor its callers


class AsyncPublisher:
    """A `Publisher` whose methods are awaited. Calls are committed in the order in which they began, many at a time.

    It opens nothing before its first call and belongs to no event loop, so it may be made when a module is imported.
    A cancelled call is withdrawn if it is still waiting. If its commit has begun, that goes on.
    """

    def __init__(
        self, app: Topology, source: str, *, url: str | None = None, token: str | None = None, timeout: float = 30
    ) -> None:
        self._new_publisher = partial(Publisher.unopened, app, source, url, token, timeout)
        self._state: _Opened | None = _with_queue(self._new_publisher())

    async def __aenter__(self) -> Self:
        """Opens a closed publisher again, since each of a service's tests may run its lifespan."""
        self._state = self._state or _with_queue(self._new_publisher())
        return self

    async def __aexit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        await self.close()

    async def close(self) -> None:
        """Refuses new calls, and waits for those that are queued."""
        if self._state:
            (publisher, queue, _), self._state = self._opened(), None

            def close() -> int:
                publisher.close()
                return 0

            await _outcome(queue.add_task(close))

    async def publish(
        self,
        message: Any,
        *,
        at: datetime | None = None,
        after: timedelta | None = None,
        id: str | int | UUID | None = None,
        db: Any = None,
    ) -> bool:
        """As `Publisher.publish`. `db` is an async connection or session."""
        publisher = self._opened().publisher
        return not (await self._deliver(publisher.call_for(message, id, publisher.due_time(at, after)), db)).duplicates

    async def delete(
        self,
        cls: type | str,
        key: Any,
        *,
        version: Any = None,
        at: datetime | None = None,
        after: timedelta | None = None,
        id: str | int | UUID | None = None,
        db: Any = None,
    ) -> bool:
        """As `Publisher.delete`."""
        return await self.publish(Deletion(cls, key, version), at=at, after=after, id=id, db=db)

    async def cancel(self, cls: type | str, key: Any, *, db: Any = None) -> int | None:
        """As `Publisher.cancel`."""
        return (await self._deliver(self._opened().publisher.call_to_cancel(cls, key), db)).cancelled.get(0)

    async def register(self, cls: type | str, *keys: Any, db: Any = None) -> None:
        """As `Publisher.register`."""
        await self._deliver(self._opened().publisher.call_for_keys(cls, keys), db)

    async def publish_many(
        self,
        messages: Iterable[Any] | AsyncIterable[Any],
        *,
        at: datetime | None = None,
        after: timedelta | None = None,
        db: Any = None,
    ) -> int:
        """As `Publisher.publish_many`. A list or tuple goes ahead of later calls; a stream takes turns with them."""
        publisher = self._opened().publisher
        due = publisher.due_time(at, after)
        if isinstance(messages, list | tuple):
            if publisher.chunker().is_small(messages):
                with Progress() as progress:
                    if count := len(messages):
                        accepted = await self._deliver(Call(publisher.drafter.drafts(messages, None, due)), db)
                        progress.add(count, len(accepted.duplicates))
                return progress.new
            if db is None:
                return await self._publish_in_turn(list(messages), due)
        with Progress() as progress:
            async with aclosing(_calls(publisher, messages, due)) as calls:
                async for call in calls:
                    progress.add(call.messages, len((await self._deliver(call, db)).duplicates))
        return progress.new

    async def _publish_in_turn(self, messages: Sequence[Any], due: float | None) -> int:
        publisher, queue, _ = self._opened()
        given_up, context = threading.Event(), contextvars.copy_context()
        wanted = takewhile(lambda _: not given_up.is_set(), messages)
        await anyio.lowlevel.checkpoint_if_cancelled()
        result = queue.add_task(lambda: context.run(publisher.publish_stream, wanted, due))
        try:
            return await _outcome(result)
        finally:
            given_up.set()
            queue.withdraw(result)

    async def _deliver(self, call: Call, db: Any) -> Accepted:
        """Nothing suspends before the call has its place in the queue."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        publisher, queue, _ = self._opened()
        if db is not None:
            await publisher.write_async(db, call)
            return Accepted([], {})
        result = queue.add(call)
        try:
            return await _outcome(result)
        finally:
            queue.withdraw(result)

    def _opened(self) -> _Opened:
        loading.refuse_while_importing("AsyncPublisher.publish")
        if (state := self._state) is None:
            raise UsageError("This AsyncPublisher is closed; enter it again with `async with`, or make a new one.")
        if state.process != os.getpid():
            self._state = state = _with_queue(state.publisher)
        return state


def _with_queue(publisher: Publisher) -> _Opened:
    return _Opened(publisher, CommitQueue(publisher.commit), os.getpid())


async def _outcome(result: Future[T]) -> T:
    done, loop = anyio.Event(), anyio.lowlevel.current_token()

    def wake(_: object) -> None:
        with suppress(anyio.RunFinishedError):
            loop.try_run_sync_soon(done.set)

    result.add_done_callback(wake)
    await done.wait()
    return result.result()


async def _calls(
    publisher: Publisher, messages: Iterable[Any] | AsyncIterable[Any], due: float | None
) -> AsyncGenerator[Call, None]:
    """The chunks of a stream, each encoded in a thread. A plain iterable may block, so it is read there too.

    It is one thread and one context throughout, since a generator may hold a connection or a span.
    """
    thread, context = ThreadPoolExecutor(1, "restante stream"), contextvars.copy_context()
    chunker, drafts = publisher.chunker(), partial(publisher.drafter.drafts, due=due)
    try:
        if isinstance(messages, AsyncIterable):
            async for message in messages:
                if chunk := chunker.add(message):
                    yield Call(await _outcome(thread.submit(context.run, drafts, chunk)))
            if chunk := chunker.rest():
                yield Call(await _outcome(thread.submit(context.run, drafts, chunk)))
        else:
            calls = (Call(drafts(chunk)) for chunk in chunker.cut(messages))
            while call := await _outcome(thread.submit(context.run, lambda: next(calls, None))):
                yield call
    finally:
        thread.shutdown(wait=False)
