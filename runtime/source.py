"""What formation needs of a source's database. Connectors implement it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from restante.runtime.drafts import Draft
from restante.runtime.frames import Key
from restante.topology.endpoints import Feed
from restante.topology.errors import RestanteError

States = dict[Key, Any]
"""For each key of a class: its message, a Deletion, or the exception that says why it has neither."""


class Pulled(NamedTuple):
    """What one of Restante's own feeds yields in place of a list of messages."""

    states: Sequence[tuple[str, States]] = ()
    drafts: Sequence[Draft] = ()
    registered: Sequence[tuple[str, Sequence[Key]]] = ()


class Forked(RestanteError):
    """The source's database no longer has the past that was read from it."""


class SourceDriver(Protocol):
    feeds: dict[str, Feed]
    formers: dict[str, Callable[[Any], Any]]

    def watched(self) -> list[int]:
        """Descriptors that become readable when the database announces a commit."""

    def has_news(self) -> bool:
        """Takes in those announcements."""

    def close(self) -> None: ...
