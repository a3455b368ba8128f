"""Turns other people's JSON into messages. The broker hears of nothing until it is on disk here."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import anyio

from restante.connectors.brokers.background import Background
from restante.runtime.drafts import Draft, Drafter
from restante.runtime.frames import FULL_BYTES
from restante.runtime.json_messages import JsonReader
from restante.runtime.source import Pulled, States, Undecodable, id_of
from restante.runtime.trace_marks import origin_of
from restante.topology.brokers import Listener
from restante.topology.errors import InvalidMessage, Unavailable

PREFETCH = 1000  # messages that a broker may hand over before it is acknowledged
_NO_ID = (
    "The message has no message_id, so a redelivery could not be recognised. "
    "Give listen() id='FIELD' or at_least_once=True, and retry."
)


class Received(NamedTuple):
    body: bytes
    id: str | None  # the broker's, which a redelivery has too
    traceparent: Any
    receipt: Any  # what acknowledges it


class Consumer(Background):
    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener.broker)
        self.queue = listener.queue
        self.group = group

    async def acknowledge(self, received: Sequence[Received]) -> None:
        raise NotImplementedError

    async def is_empty(self) -> bool:
        raise NotImplementedError

    def has_caught_up(self) -> bool:
        if not self.trouble and self.attempt(self.is_empty) and not self.inbox:
            return True
        if not self.inbox:
            self.start().call(anyio.sleep, 0.05)  # a drain asks again at once
        return False


class Listening:
    def __init__(self, consumer: Consumer, name: str, listener: Listener, drafter: Drafter) -> None:
        self._consumer = consumer
        self._name = name
        self._listener = listener
        self._drafter = drafter
        self._reader = JsonReader(drafter.codec(listener.name), ignore_unknown=listener.ignore_unknown)
        self._held: list[Received] = []  # until it is stored, however often that fails

    def pull(self, cursor: object) -> Iterator[tuple[Pulled, int]]:
        consumer = self._consumer
        consumer.start()
        while held := self._held or self._take():
            self._held, failed = held, {}  # type: ignore[var-annotated]
            drafts = self._drafts(held, failed)
            yield Pulled([(self._listener.name, failed)] if failed else (), drafts), 0
            self._held = []
            consumer.attempt(consumer.acknowledge, held)  # if this is lost they come again, and are recognised
        if consumer.has_failed:
            raise Unavailable(consumer.trouble, retry_after=0.5)

    def _take(self) -> list[Received]:
        inbox, taken, room = self._consumer.inbox, [], FULL_BYTES  # type: ignore[var-annotated]
        while inbox and room > 0 and len(taken) < PREFETCH:
            taken.append(inbox.popleft())
            room -= len(taken[-1].body)
        return taken

    def _drafts(self, received: Sequence[Received], failed: States) -> list[Draft]:
        """One that is no message fails alone."""
        try:
            messages = self._reader.messages([one.body for one in received])
            drafts = self._drafter.drafts(messages, list(map(self._id, received, messages)))
        except InvalidMessage as error:
            if len(received) > 1:
                half = len(received) // 2
                return self._drafts(received[:half], failed) + self._drafts(received[half:], failed)
            body, id_ = received[0][:2]
            key = f"{self._listener.queue}/{id_ or secrets.token_hex(8)}"
            failed[key] = Undecodable(str(error), self._name, body, id_ and (self._name, id_))
            return []
        origins = ((at, origin_of(one.traceparent)) for at, one in enumerate(received) if one.traceparent)
        drafts[0].frame.traces = {at: origin for at, origin in origins if origin}
        return drafts

    def _id(self, received: Received, message: Any) -> Any:
        listener = self._listener
        if listener.id_field:
            return id_of(listener.name, getattr(message, listener.id_field))
        if not (received.id or listener.at_least_once or self._drafter.codec(listener.name).declared.once):
            raise InvalidMessage(_NO_ID)
        return (self._name, received.id) if received.id else None
