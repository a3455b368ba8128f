"""The state that the root process sets up and every actor inherits by fork, and the ways to end the cluster."""

import os
import select
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from restante.runtime.scheduling.pool import SUPERVISOR, Worker
from restante.topology.app import Topology

STARTED, STOPPED = b"started\n", b"stopped\n"  # lines on the pipe to the launcher; any other is a reason for failing
DIED = b"died "  # begins one more such line, which goes on with the exit code of a supervising process
START_SECONDS = 120  # for which a start may make no progress
_CHILD_CHECK_SECONDS = 1.0


@dataclass
class ForkState:
    app: Topology
    lifeline: int  # a pipe that only the launcher can write to; once it is readable, the cluster has to end
    status_pipe: int  # a pipe to the launcher
    # The worker that this process runs. The supervisor sets it before each fork, because a message that said so
    # could arrive late, at another process.
    worker: Worker = SUPERVISOR

    def tell_launcher(self, line: bytes) -> None:
        try:
            os.write(self.status_pipe, line)
        except BrokenPipeError:
            end_cluster()

    def fail(self, reason: str) -> NoReturn:
        """Ends the cluster for good: the launcher raises the reason, and does not restart it."""
        self.tell_launcher(" ".join(reason.split()).encode()[:2000] + b"\n")
        end_cluster()


current: ForkState


def end_cluster() -> NoReturn:
    """Kills the process group, which holds the root process, Thespian's processes and all actors."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


def end_cluster_after_death(status_pipe: int, exit_code: int) -> NoReturn:
    """Tells the launcher first, which would otherwise see only the SIGKILL that ends the group."""
    with suppress(OSError):
        os.write(status_pipe, b"%b%d\n" % (DIED, exit_code))
    end_cluster()


def cause_of_death(exit_code: int) -> str:
    """To follow "It". A negative code is a signal's number."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = {each.value: each.name for each in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    usual = ", whose usual sender is the kernel's out-of-memory killer or a container's memory limit"
    return f"was killed by {name}{usual * (-exit_code == signal.SIGKILL)}"


def end_cluster_when_a_child_dies(status_pipe: int) -> None:
    """For the root process and Thespian's admin, which restart no child. The launcher then restarts everything."""

    def check(number: int, frame: object) -> None:
        with suppress(ChildProcessError):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid:
                end_cluster_after_death(status_pipe, os.waitstatus_to_exitcode(status))

    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, check)
    # Python handles a signal that comes just before a blocking call only when that returns, so a timer checks too.
    signal.setitimer(signal.ITIMER_REAL, _CHILD_CHECK_SECONDS, _CHILD_CHECK_SECONDS)


def wait_readable(*descriptors: int) -> list[int]:
    """Blocks until some are readable, and returns those. It reads nothing, so every process sees the lifeline."""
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
