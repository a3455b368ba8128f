"""What the consumers of all brokers share: a bound on what they hold, and a position stored with the messages.

A consumer runs in a background thread and fills an inbox. The formation worker empties that, stores the messages, and
then calls `stored`, which acknowledges them to the broker.

A message is in hand from its delivery until it is on disk, even if its connection ends meanwhile. The next connection
is made only when nothing is in hand. So it starts at the stored position, and no message overtakes another.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from restante.connectors.brokers.background import Background
from restante.runtime.messages.trace_marks import Mark
from restante.topology.brokers import Listener

PREFETCH = 1000  # messages that a broker may hand over before it is acknowledged
ROOM_BYTES = 16 * 2**20  # with this much in hand, a consumer asks for no more
_LOOK_SECONDS = 0.1

Position = Sequence[Any]
"""How far a broker has been read: the fields of its own record, which come back from the store as a list.
It is empty if the broker itself keeps track."""
ReceiptT = TypeVar("ReceiptT")


class Envelope(NamedTuple):
    """What a broker says of a message beside its body, as its client gave it."""

    headers: Iterable[tuple[Any, Any]] | None  # None if they cannot be read
    subject: str
    key: bytes | None = None


class Received(NamedTuple, Generic[ReceiptT]):
    body: bytes
    id: str | bytes | None  # the broker's id of the message, which a redelivery has too
    origin: Mark | None  # the trace that its headers continue
    receipt: ReceiptT  # what acknowledges it, and moves the position past it
    is_tombstone: bool = False  # then the body is the key of an object to delete
    comes_once: bool = False  # the position alone keeps it from being read again, so it needs no id
    envelope: Envelope | None = None  # only for a decoder


class Cursor(NamedTuple):
    """What a listener's feed stores. One that is put into the inbox is stored, in order, with no message."""

    position: Position = ()
    loss: str = ""  # why the listener has halted
    stopped_at: Position = ()  # where it halted, kept until it has a new position


class Loss(Exception):
    """The broker no longer has messages that were never read."""


class MadeAnew(Loss):
    """A loss after which the stored position means nothing, as when a topic was deleted and made again."""


class Consumer(Background[Received[ReceiptT] | Cursor], Generic[ReceiptT]):
    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener.broker)
        self.queue = listener.queue
        self.group = group
        self.has_decoder = not listener.name
        self.cursor: Cursor | None = None  # as it is on disk
        self.is_stalled = False  # the store has refused what is in hand
        # Each count has one thread that writes it.
        self._count_in = self._count_out = self._bytes_in = self._bytes_out = 0
        self._changed = anyio.Event()

    async def consume(self, position: Position | None) -> None:
        """Connects and delivers, until it is to be called again. Raises Loss rather than deliver past a gap.

        There is no position at first, or after an operator has accepted a loss. It then takes whatever the broker has,
        but skips nothing after `stopped_at`: a restored data folder is behind what the broker has on record.
        """
        raise NotImplementedError

    def advance(self, position: Position, received: Sequence[Received[ReceiptT]]) -> Position:
        """The position after these messages."""
        raise NotImplementedError

    async def acknowledge(self, received: Sequence[Received[ReceiptT]]) -> None:
        raise NotImplementedError

    async def is_empty(self) -> bool:
        """Whether the broker is known to have nothing more to deliver."""
        raise NotImplementedError

    async def serve(self) -> None:
        await self.wait_until(lambda: not self.in_hand and not (self.cursor and self.cursor.loss))
        try:
            await self.consume(self.cursor.position if self.cursor and not self.stopped_at else None)
        except Loss as loss:
            await self.wait_stored()
            position = self.cursor.position if self.cursor and not isinstance(loss, MadeAnew) else ()
            self.mark(Cursor(loss=str(loss), stopped_at=position))

    @property
    def stopped_at(self) -> Position:
        return self.cursor.stopped_at if self.cursor else ()

    @property
    def in_hand(self) -> int:
        return self._count_in - self._count_out

    @property
    def bytes_in_hand(self) -> int:
        return self._bytes_in - self._bytes_out

    def hand_over(self, received: Received[ReceiptT]) -> None:
        self._count_in += 1
        self._bytes_in += len(received.body)
        self.deliver(received)

    def mark(self, cursor: Cursor) -> None:
        """Has a cursor stored after the messages that were handed over before it."""
        self._count_in += 1
        self.deliver(cursor)

    def stored(self, cursor: Cursor, received: Sequence[Received[ReceiptT]]) -> None:
        """Called by the worker when these messages, or else a mark, are on disk."""
        self.cursor, self.is_stalled = cursor, False
        self.attempt(self._release, received)

    async def _release(self, received: Sequence[Received[ReceiptT]]) -> None:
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
        """Tests the condition at each `notify`, and now and then for other threads' changes. False on a timeout."""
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
            self.start().call(anyio.sleep, 0.05)  # a drain asks again at once, and must not spin
        return False
