"""What actors say to each other. None of it holds a message's data, and losing any of it costs only time."""

from dataclasses import dataclass
from typing import Any

from restante.runtime.rules.pool import Worker


@dataclass
class Hint:
    """There is work for you in the store."""

    sender: Worker


@dataclass
class Refill:
    """Your hints have been seen; send more."""

    sender: Worker


@dataclass
class Assignment:
    """From the supervisor to a new process: who it is."""

    worker: Worker


@dataclass
class Started:
    """From a worker to the supervisor, which learns the worker's address from it."""

    worker: Worker


@dataclass
class Directory:
    """From the supervisor: the addresses of workers that this one talks to, because they are new or it is."""

    addresses: dict[Worker, Any]


@dataclass
class Start:
    """From the keeper to the supervisor."""


@dataclass
class Stop:
    """From the keeper to the supervisor, and from there to each worker."""
