"""What the root process sets up before it forks, and every actor therefore has."""

import os
import select
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from restante.runtime.scheduling.pool import SUPERVISOR, Worker
from restante.topology.app import Topology

STARTED, STOPPED = b"started\n", b"stopped\n"  # lines on the pipe to the launcher; any other is a reason for failing
START_SECONDS = 120  # for which a start may make no progress
_CHILD_LOOK_SECONDS = 1.0


@dataclass
class ForkState:
    app: Topology
    lifeline: int  # a pipe that only the launcher can write to, and that therefore ends with it
    answers: int  # a pipe to the launcher
    worker: Worker = SUPERVISOR  # set before each fork, so that no late message can give a process another's place

    def answer(self, line: bytes) -> None:
        try:
            os.write(self.answers, line)
        except BrokenPipeError:
            end_cluster()

    def fail(self, reason: str) -> NoReturn:
        self.answer(" ".join(reason.split()).encode()[:2000] + b"\n")
        end_cluster()


current: ForkState


def end_cluster() -> NoReturn:
    """The root process and the actors share one process group."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


def end_cluster_when_a_child_dies() -> None:
    """For the processes above the supervisor, whose children nobody starts again. It interrupts any wait."""

    def look(number: int, frame: object) -> None:
        with suppress(ChildProcessError):
            if os.waitpid(-1, os.WNOHANG)[0]:
                end_cluster()

    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, look)
    # Python does not act on a signal that comes just before a wait begins, until the wait ends.
    signal.setitimer(signal.ITIMER_REAL, _CHILD_LOOK_SECONDS, _CHILD_LOOK_SECONDS)


def wait_readable(*descriptors: int) -> list[int]:
    """The lifeline is never read, since every process must see it."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll()]


def open_signal_pipe() -> int:
    """A descriptor that gets the number of each signal that has a handler."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    return signals
