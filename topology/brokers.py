"""Brokers' URLs, and the queues that a source listens to. Only `location` holds a password, and it is never shown."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from restante.topology.errors import TopologyError, brief

NATS, RABBITMQ, KAFKA = "nats", "rabbitmq", "kafka"
_KINDS = {"nats": NATS, "tls": NATS, "amqp": RABBITMQ, "amqps": RABBITMQ, "kafka": KAFKA}
_NEXT_SERVER = re.compile(r",(?=\w+://)")
DEFAULT_NODE = "main"


@dataclass(frozen=True)
class Broker:
    kind: str  # also the name of the extra that it needs
    location: str = field(repr=False)
    shown: str  # the URL without credentials or query

    @property
    def servers(self) -> list[str]:
        """Each server's URL. Kafka's servers share one URL, since its query string holds for them all."""
        return [self.location] if self.kind == KAFKA else _NEXT_SERVER.split(self.location)

    def __str__(self) -> str:
        return self.shown


@dataclass(frozen=True)
class Listener:
    """A queue or topic from which a source consumes."""

    broker: Broker
    queue: str
    name: str  # of the message class; empty if a decoder makes the messages
    id_field: str | None
    at_least_once: bool
    ignore_unknown: bool


def parse_broker(what: str, url: object, *kinds: str) -> Broker:
    """Parses the URL of a broker of one of `kinds`. It may list several servers, with commas between them."""
    text = url if isinstance(url, str) else ""
    scheme, _, rest = text.partition("://")
    if _KINDS.get(scheme) not in kinds or not rest:
        forms = " or ".join(f"{name}://HOST:PORT" for name in ("nats", "amqp", "kafka") if _KINDS[name] in kinds)
        raise TopologyError(f"{what} is not a broker's URL; write {forms}.")
    servers = _NEXT_SERVER.split(text.partition("?")[0] if _KINDS[scheme] == KAFKA else text)
    if any(_KINDS.get(server.partition("://")[0]) != _KINDS[scheme] for server in servers):
        raise TopologyError(f"{what} names servers of different kinds; begin each with {scheme}://.")
    if _KINDS[scheme] == RABBITMQ and not all(map(_is_one_server, servers)):
        raise TopologyError(
            f"{what} has a host or port that cannot be read; write {scheme}://USER:PASSWORD@HOST:PORT/VHOST, "
            "in full for each server, with commas between them."
        )
    shown = ",".join(re.sub(r"://.*@", "://", server).partition("?")[0] for server in servers)
    return Broker(_KINDS[scheme], text, shown)


def _is_one_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.port != 0 and bool(parts.hostname) and "," not in str(parts.hostname)
    except ValueError:
        return False


def checked_node(owner: str, node: object) -> str:
    """A node's name is also that of a folder, and part of subjects on the bus."""
    if not isinstance(node, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", node):
        raise TopologyError(f"node= of {owner} is {brief(node)}; give up to 60 small letters, digits, '-' and '_'.")
    return node
