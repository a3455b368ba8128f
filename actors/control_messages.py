"""What the root process, the supervisor and the workers say to each other. None of it holds a message's data."""

from dataclasses import dataclass

from restante.runtime.scheduling.pool import Worker


@dataclass
class Start:
    """From the root process to the supervisor, and from there to each new worker."""


@dataclass
class Started:
    """From a worker to the supervisor."""

    worker: Worker
    pid: int


@dataclass
class Stop:
    """From the root process to the supervisor, and from there to each worker."""
