"""What the keeper sets up before it forks, and every actor therefore has."""

import os
import signal
from dataclasses import dataclass
from typing import NoReturn

from restante.topology.app import Topology

STARTED, STOPPED = b"started\n", b"stopped\n"  # lines on the pipe to the launcher; any other is a reason for failing


@dataclass
class Inheritance:
    app: Topology
    lifeline: int  # a pipe that only the launcher can write to, and that therefore ends with it
    answers: int  # a pipe to the launcher

    def answer(self, line: bytes) -> None:
        try:
            os.write(self.answers, line)
        except BrokenPipeError:
            end_cluster()

    def fail(self, reason: str) -> NoReturn:
        self.answer(" ".join(reason.split()).encode()[:2000] + b"\n")
        end_cluster()


current: Inheritance


def end_cluster() -> NoReturn:
    """All of a cluster's processes share the keeper's process group, and nothing else is in it."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)
