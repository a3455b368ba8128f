"""A broker's client in a thread of its own, which hands what it gets to the worker and wakes it through a pipe."""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Generic, TypeVar, TypeVarTuple

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.text import error_line
from restante.topology.brokers import Broker

_PAUSES = (0.1, 0.25, 0.5, 1, 2)
CALL_SECONDS = 5.0

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Background(Generic[Item]):
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.problem = f"{broker} has not answered yet."
        self.has_failed = False
        self.inbox: deque[Item] = deque()
        self._portal: BlockingPortal | None = None
        self._closing = ExitStack()
        self._bell = self._ring = -1  # the ends of the pipe, for reading and for writing

    async def serve(self) -> None:
        """Connects, calls `connected`, and goes on until the connection is of no more use. It is then called again."""
        raise NotImplementedError

    def start(self) -> BlockingPortal:
        """Starts the thread, unless it runs."""
        if self._portal is None:
            self._bell, self._ring = os.pipe()
            for descriptor in (self._bell, self._ring):
                os.set_blocking(descriptor, False)
                self._closing.callback(os.close, descriptor)
            self._portal = self._closing.enter_context(start_blocking_portal())
            self._closing.callback(self._portal.call, self._portal.stop, True)
            self._portal.start_task_soon(self._keep_serving)
        return self._portal

    async def _keep_serving(self) -> None:
        failures = 0
        while True:
            try:
                await self.serve()
            except Exception as error:
                failures = failures + 1 if self.problem else 0
                self.problem, self.has_failed = f"{self.broker} cannot be used: {error_line(error)}", True
                self.wake()
            await anyio.sleep(backoff(_PAUSES, failures))

    def connected(self) -> None:
        self.problem, self.has_failed = "", False
        self.wake()

    def deliver(self, item: Item) -> None:
        self.inbox.append(item)
        if len(self.inbox) == 1:
            self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._ring, b"!")

    def attempt(self, function: Callable[[*Arguments], Awaitable[Result]], *arguments: *Arguments) -> Result | None:
        """Runs a coroutine function in the thread. Returns None if it fails; `serve` notices a broken connection."""

        async def call() -> Result | None:
            with suppress(Exception), anyio.move_on_after(CALL_SECONDS):
                return await function(*arguments)
            return None

        return self.start().call(call)

    def watched(self) -> list[int]:
        return [self._bell] if self._portal else []

    def has_news(self) -> bool:
        """Empties the pipe, and returns whether the inbox has anything."""
        with suppress(BlockingIOError):
            if self._portal:
                os.read(self._bell, 65536)
        return bool(self.inbox)

    def close(self) -> None:
        self._closing.close()
