"""Decoders: users' functions that turn what a broker or a webhook delivers into messages."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from restante.topology.errors import InvalidMessage, TopologyError, brief

SERVED_PATHS = ("api", "sources", "openapi.json", "health", "ready")
"""The first parts of the paths that the console and the HTTP API have."""
_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.~-]+)+/?", re.ASCII)


class Headers(Mapping[str, str]):
    """The headers of a delivery. Their names may be asked for in any case.

    `key` is a Kafka record's key. `subject` is the NATS subject, RabbitMQ routing key, Kafka topic or webhook's path.
    """

    def __init__(self, fields: Mapping[str, str | None], key: bytes | None = None, subject: str = "") -> None:
        self._fields = {name.lower(): value for name, value in fields.items()}  # None stands for a secret
        self.key = key
        self.subject = subject

    def __getitem__(self, name: str) -> str:
        if (value := self._fields[name.lower()]) is None:
            raise InvalidMessage(f"The header {brief(name)} may hold a secret, so it was not kept; decode without it.")
        return value

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.lower() in self._fields

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._fields.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Headers {', '.join(self._fields)}>"  # no values, since an error's text may quote this


OfDelivery = Callable[[Any, Headers], Any]
"""A function of a delivery's body and headers."""


@dataclass(frozen=True)
class Decoder:
    """How the deliveries of one listener or webhook become messages."""

    origin: str  # the queue or the path
    function: OfDelivery
    identify: OfDelivery | None
    at_least_once: bool
    timeout: float
    verify: OfDelivery | None = None  # only a webhook has one


def checked_path(role: str, path: object) -> str:
    if not isinstance(path, str) or not _PATH.fullmatch(path):
        raise TopologyError(f"{role} has no usable path; write one like '/stripe', of letters, digits and '/-_.~'.")
    if path.split("/")[1] in SERVED_PATHS:
        raise TopologyError(f"{role} would clash with the console or the HTTP API; choose another, as '/hooks{path}'.")
    return path
