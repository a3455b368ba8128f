"""What the consumers of all brokers share: a bound on what they hold, and a place that is stored with the messages.

A message is in hand from its delivery until it is on disk. It stays in hand when its connection ends, and the next
connection is made only when nothing is. So that one starts at the stored place, and nothing overtakes anything.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import anyio

from restante.connectors.brokers.background import Background
from restante.topology.brokers import Listener

PREFETCH = 1000  # messages that a broker may hand over before it is acknowledged
ROOM_BYTES = 16 * 2**20  # with this much in hand, a consumer asks for no more
_LOOK_SECONDS = 0.1

Place = Sequence[Any]
"""The fields of a broker's own record of how far it has been read. Empty if that is left to the broker."""


class Received(NamedTuple):
    body: bytes
    id: str | bytes | None  # the broker's, which a redelivery has too
    traceparent: Any
    receipt: Any  # what acknowledges it, and moves the place past it
    is_tombstone: bool = False  # then the body is the key of an object to delete
    comes_once: bool = False  # the place alone keeps it from being read again, so it needs no id


class Cursor(NamedTuple):
    """What a listener's feed stores. One in the inbox is stored in its turn, with no message."""

    place: Place = ()
    loss: str = ""  # why the listener has halted
    stopped_at: Place = ()  # the place that it had then, until it has a new one


class Loss(Exception):
    """The broker no longer has messages that were never read."""


class MadeAnew(Loss):
    """The place no longer means anything either."""


class Consumer(Background):
    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener.broker)
        self.queue = listener.queue
        self.group = group
        self.cursor: Cursor | None = None  # as it is on disk
        self.is_stalled = False  # the store has refused what is in hand
        # Each count has one thread that writes it.
        self._count_in = self._count_out = self._bytes_in = self._bytes_out = 0
        self._changed = anyio.Event()

    async def consume(self, place: Place | None) -> None:
        """Connects and delivers, until it is to be called again. Raises Loss rather than deliver past a gap.

        With no place, at first and after an operator has accepted a loss, it takes whatever the broker has. But it
        skips nothing that the broker has after `stopped_at`, which is behind the broker's record if it was restored.
        """
        raise NotImplementedError

    def advance(self, place: Place, received: Sequence[Received]) -> Place:
        """The place after these messages."""
        raise NotImplementedError

    async def acknowledge(self, received: Sequence[Received]) -> None:
        raise NotImplementedError

    async def is_empty(self) -> bool:
        raise NotImplementedError

    async def serve(self) -> None:
        await self.wait_until(lambda: not self.in_hand and not (self.cursor and self.cursor.loss))
        try:
            await self.consume(self.cursor.place if self.cursor and not self.stopped_at else None)
        except Loss as loss:
            await self.wait_stored()
            place = self.cursor.place if self.cursor and not isinstance(loss, MadeAnew) else ()
            self.mark(Cursor(loss=str(loss), stopped_at=place))

    @property
    def stopped_at(self) -> Place:
        return self.cursor.stopped_at if self.cursor else ()

    @property
    def in_hand(self) -> int:
        return self._count_in - self._count_out

    @property
    def bytes_in_hand(self) -> int:
        return self._bytes_in - self._bytes_out

    def hand_over(self, received: Received) -> None:
        self._count_in += 1
        self._bytes_in += len(received.body)
        self.deliver(received)

    def mark(self, cursor: Cursor) -> None:
        self._count_in += 1
        self.deliver(cursor)

    def stored(self, cursor: Cursor, received: Sequence[Received]) -> None:
        """Called by the actor when these messages, or else a mark, are on disk."""
        self.cursor, self.is_stalled = cursor, False
        self.attempt(self._release, received)

    async def _release(self, received: Sequence[Received]) -> None:
        try:
            if received:
                await self.acknowledge(received)  # if this is lost they come again, and are recognised
        finally:
            self._count_out += len(received) or 1
            self._bytes_out += sum(len(one.body) for one in received)
            self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Looks at each `notify`, and now and then for what other threads change. False if the time ran out."""
        with anyio.move_on_after(seconds):
            while not condition():
                with anyio.move_on_after(_LOOK_SECONDS):
                    await self._changed.wait()
        return bool(condition())

    async def wait_stored(self) -> None:
        await self.wait_until(lambda: not self.in_hand)

    def has_caught_up(self) -> bool:
        if not self.problem and not self.in_hand and self.attempt(self.is_empty) and not self.in_hand:
            return True
        if not self.inbox:
            self.start().call(anyio.sleep, 0.05)  # a drain asks again at once
        return False
