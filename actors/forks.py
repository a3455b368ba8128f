"""A few forks of this process, which call functions for it. They share its imports, so they start in milliseconds.

Nothing restarts one. They end with the block that made them, or with this process, however that ends.
"""

import fcntl
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from restante.actors.signals import STOPS, leave_stops_to_launcher
from restante.topology.errors import RestanteError, Unavailable

State = TypeVar("State")


class Died(Unavailable):
    """A fork has ended in a call."""


class Answer(NamedTuple):
    fork: int
    value: Any


def tie_to_lifeline(owner: int, lifeline: int) -> None:
    """Has the kernel kill a process, or with a minus sign a group, when the pipe's other end is closed."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, owner)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


class _Fork(NamedTuple):
    pid: int
    pipe: Connection
    lifeline: int


class Forks(Generic[State]):
    """Each fork has its own copy of the state, and takes one call at a time."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._forks: list[_Fork] = []

    def __len__(self) -> int:
        return len(self._forks)

    def add(self) -> None:
        (ours, theirs), (their_lifeline, lifeline) = Pipe(), os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # until the fork has left them to this process
        self._forks.append(_Fork(pid := os.fork(), ours, lifeline))
        if not pid:
            self._serve(theirs, their_lifeline)
        theirs.close()
        os.close(their_lifeline)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _serve(self, pipe: Connection, lifeline: int) -> NoReturn:
        try:
            leave_stops_to_launcher()
            tie_to_lifeline(os.getpid(), lifeline)
            self._close_ends()
            gc.freeze()
            while True:
                function, arguments = pipe.recv()
                try:
                    pipe.send((function(self._state, *arguments), None))
                except (RestanteError, Unavailable) as error:
                    pipe.send((None, (type(error), str(error))))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _close_ends(self) -> None:
        for fork in self._forks:
            fork.pipe.close()
            os.close(fork.lifeline)

    def start(self, fork: int, function: Callable[..., object], *arguments: object) -> None:
        """The fork calls `function(state, *arguments)`."""
        with suppress(ConnectionError):  # `answers` tells of its death
            self._forks[fork].pipe.send((function, arguments))

    def answers(self, busy: list[int], seconds: float) -> Iterator[Answer]:
        """Those that come in time. Raises what a call has raised, if that is one of Restante's errors, or Died."""
        ready = wait([self._forks[at].pipe for at in busy], seconds)
        for at in [at for at in busy if self._forks[at].pipe in ready]:
            try:
                value, failure = self._forks[at].pipe.recv()
            except (EOFError, ConnectionError):
                raise Died(f"Process {self._forks[at].pid} of the copy has died.") from None
            if failure:
                kind, text = failure
                error: Exception = Exception.__new__(kind, text)  # its constructor may take other arguments
                raise error
            yield Answer(at, value)

    def end(self) -> None:
        for fork in self._forks:
            os.kill(fork.pid, signal.SIGKILL)
        for fork in self._forks:
            os.waitpid(fork.pid, 0)
        self._close_ends()


@contextmanager
def forked(state: State, count: int) -> Iterator[Forks[State]]:
    """This process must have no other thread, and no connection that the forks will use."""
    forks = Forks(state)
    try:
        for _ in range(count):
            forks.add()
        yield forks
    finally:
        forks.end()
