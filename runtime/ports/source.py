"""What formation needs of a source's database and brokers. Connectors implement it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.runtime.store.unformed import Received
from restante.topology.errors import InvalidMessage, RestanteError
from restante.topology.sources import Feed

States = dict[Key, Any]
"""What is known of each key of a class: its message, a Deletion, or the exception that says why it has neither.
None sends nothing, and only clears an earlier failure of the key."""


class Applied(NamedTuple):
    """Rows that a feed has written to its sync's target itself."""

    counts: Mapping[str, int]  # by class
    read_at: float


class Backlog(NamedTuple):
    """What the exchange holds of a source's messages, and of any others at its receivers."""

    queued: int = 0
    waiting: int = 0
    needs_time: bool = False  # a message is failed or retrying, or its class is paused
    is_stopped: bool = False  # a receiver is paused or halted
    is_moving: bool = False  # a receiver has work, or a command that it has yet to see
    has_pause: bool = False  # of a class, or of a whole receiver


class Pulled(NamedTuple):
    """What a built-in feed yields in place of a list of messages. It is stored in one commit, with the cursor."""

    states: Sequence[tuple[str, States]] = ()  # by class; they are ordered after `drafts`
    drafts: Sequence[Draft] = ()
    registered: Sequence[tuple[str, Sequence[Key]]] = ()  # by class: keys for its former to build messages of
    sent: Sequence[tuple[str, Mapping[str, Any]]] = ()  # by class and row: a digest to remember, or None to forget it
    applied: Applied | None = None
    undecoded: Sequence[Received] = ()  # deliveries for the source's decoders; they are ordered last


class PublishedRows(Protocol):
    """Lets change capture ask the data folder what it has published of a source's tables."""

    def sent(self, name: str) -> Iterator[list[tuple[str, Any]]]:
        """Pages of what has been stored with `Pulled.sent`."""

    def look_up(self, name: str, rows: Sequence[str]) -> list[Any]:
        """What has been stored with `Pulled.sent` for each of these rows, or None."""

    def backlog(self) -> Backlog: ...

    def unsettled(self, name: str) -> dict[Key, bool]:
        """The keys that have a message somewhere on this node, each with whether that message is making progress."""

    def accepts(self) -> int:
        """How often an operator has accepted a restore or a loss."""


class Forked(RestanteError):
    """A source has lost the history that a feed had read, as after a restore. The feed halts for an operator."""

    cursor: Any = None  # where the feed goes on once the operator has accepted the loss


class Undecodable(InvalidMessage):
    """What a listener or the SQL outbox gave is no message. It is kept as failed, with its bytes.

    A `doubt` says why the message may be unsafe to apply. An operator then has to force its retry.
    """

    def __init__(self, text: str, listener: str, body: bytes, id_: Any, *, doubt: str = "") -> None:
        super().__init__(text)
        self.received = Received(listener, body, id_, doubt)


def id_of(name: str, value: Any) -> Any:
    """The id of a message that a listener recognises by a field."""
    if value is None:
        raise InvalidMessage(f"The field that identifies this {name} is null; give it a value.")
    return name, "id", str(value)


TableFormer = Callable[[Sequence[Any]], Sequence[Any]]
"""Reads the first of some keys, at least one. For each it returns a message, DELETED, or why its row is no message."""


class SourceDriver(Protocol):
    """A source's open connections, with the feeds, formers and snapshots that Restante itself provides for it."""

    feeds: dict[str, Feed]
    formers: dict[str, TableFormer]
    snapshots: dict[str, Callable[[], Iterable[Any]]]

    def watched(self) -> list[int]:
        """Descriptors that become readable when a broker announces a message."""

    def news(self) -> list[str]:
        """Takes in those announcements, and names the feeds that they are for."""

    def close(self) -> None: ...
