"""What the keeper, the supervisor and the workers say to each other. None of it holds a message's data."""

from dataclasses import dataclass

from restante.runtime.rules.pool import Worker


@dataclass
class Start:
    """From the keeper to the supervisor."""


@dataclass
class Assignment:
    """From the supervisor to a new process: who it is."""

    worker: Worker


@dataclass
class Started:
    """From a worker to the supervisor."""

    worker: Worker


@dataclass
class Stop:
    """From the keeper to the supervisor, and from there to each worker."""
