"""What formation needs of a source's database and brokers. Connectors implement it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.topology.endpoints import Feed
from restante.topology.errors import InvalidMessage, RestanteError

States = dict[Key, Any]
"""For each key of a class: its message, a Deletion, the exception that says why it has neither, or None if it has
ceased to be a failure."""


class Pulled(NamedTuple):
    """What one of Restante's own feeds yields in place of a list of messages. `states` count as after `drafts`."""

    states: Sequence[tuple[str, States]] = ()
    drafts: Sequence[Draft] = ()
    registered: Sequence[tuple[str, Sequence[Key]]] = ()
    sent: Sequence[tuple[str, Mapping[str, Any]]] = ()  # by class and row: what `Recall.sent` is to give, or None


class Recall(Protocol):
    """What the data folder knows of the messages of a source's tables."""

    def sent(self, name: str) -> Iterator[list[tuple[str, Any]]]:
        """Pages of what has been stored with `Pulled.sent`."""

    def unsettled(self, name: str) -> dict[Key, bool]:
        """The keys that have a message somewhere on this node, and whether it is moving."""

    def accepts(self) -> int:
        """How often an operator has accepted a restore or a loss."""


class Forked(RestanteError):
    """The source's database no longer has the past that was read from it."""

    cursor: Any = None  # from which the feed goes on once an operator has accepted that


class Undecodable(InvalidMessage):
    """What a listener or the SQL outbox gave is no message. It is kept as failed, with its bytes.

    With a `doubt`, which says why it may be unsafe to apply, a retry has to be forced.
    """

    def __init__(self, text: str, listener: str, body: bytes, id_: Any, *, doubt: str = "") -> None:
        super().__init__(text)
        self.received = {"listener": listener, "body": body, "id": id_, "doubt": doubt}


def id_of(name: str, value: Any) -> Any:
    """The id of a message that a listener recognises by a field."""
    if value is None:
        raise InvalidMessage(f"The field that identifies this {name} is null; give it a value.")
    return name, "id", str(value)


class SourceDriver(Protocol):
    feeds: dict[str, Feed]
    formers: dict[str, Callable[[Any], Any]]
    snapshots: dict[str, Callable[[], Iterable[Any]]]

    def watched(self) -> list[int]:
        """Descriptors that become readable when a broker announces a message."""

    def news(self) -> list[str]:
        """Takes in those announcements, and names the feeds that they are for."""

    def close(self) -> None: ...
