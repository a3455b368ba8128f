"""What the launcher, the root process, the supervisor and the workers tell each other. None holds a user's message."""

from dataclasses import dataclass
from typing import NamedTuple

from restante.runtime.processes.loading import Recipe
from restante.runtime.scheduling.pool import Worker


class Launch(NamedTuple):
    """From the launcher to the root process, on its standard input. The other messages travel through Thespian."""

    recipe: Recipe
    node: str
    data_dir: str
    path: list[str]  # the program's sys.path and sys.argv, so that the topology's file is imported as it was there
    argv: list[str]
    databases: list[str]  # as a framework's settings describe them in the program, which may have changed those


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
