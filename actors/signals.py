"""The signals that ask for a stop. A service manager sends them to every process; the launcher alone acts on them."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.5  # a second signal within this time is a copy of the first


class StopRequests:
    """A signal handler that calls `stop` for the first signal, and `force` when the sender insists.

    One request often arrives twice: systemd may add SIGHUP, a closing terminal sends two, and a wrapper such as
    `uv run` passes on the one that it got.
    """

    def __init__(self, stop: Callable[[int], None], force: Callable[[int], None]) -> None:
        self._stop = stop
        self._force = force
        self._first_at: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            self._stop(number)
        elif number != signal.SIGHUP and time.monotonic() - self._first_at > ECHO_SECONDS:
            self._force(number)


def disregard(number: int, frame: FrameType | None) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not inherited by the programs that a process starts."""


def leave_stops_to_launcher() -> None:
    for number in STOPS:
        signal.signal(number, disregard)


@cache
def restore_defaults_in_children() -> None:
    """Makes each later fork drop this module's handlers, so that `terminate()` ends the child."""
    forking = threading.local()

    def block() -> None:
        # A signal that came before the child had changed its handlers would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number in STOPS:
            if (handler := signal.getsignal(number)) is disregard or isinstance(
                handler, StopRequests | GracefulShutdown
            ):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


class GracefulShutdown:
    """Puts off a program's death by SIGTERM or SIGHUP until its clusters have stopped.

    It takes only signals that the program has left at their default, and the program still dies by the signal.
    """

    def __init__(self) -> None:
        self._stops: set[Callable[[], None]] = set()
        self._received = 0
        self._requests = StopRequests(self._stop, _die)
        os.register_at_fork(after_in_child=self._stops.clear)

    def hold(self, stop: Callable[[], None]) -> None:
        """Registers a running cluster. `stop` must not block, and the cluster calls `release` once it has stopped."""
        self._stops.add(stop)
        restore_defaults_in_children()
        _replace_handler(signal.SIG_DFL, self)

    def release(self, stop: Callable[[], None]) -> None:
        """May be called from any thread. After the last cluster, a signal that was put off is sent again."""
        self._stops.discard(stop)
        if self._received and not self._stops:
            signal.pthread_kill(threading.main_thread().ident or 0, self._received)

    def uninstall_if_idle(self) -> None:
        if not self._stops:
            _replace_handler(self, signal.SIG_DFL)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number
        if not self._stops:
            _die(self._received)
        self._requests(number, frame)

    def _stop(self, number: int) -> None:
        for stop in list(self._stops):
            stop()


def _replace_handler(old: GracefulShutdown | signal.Handlers, new: GracefulShutdown | signal.Handlers) -> None:
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


graceful_shutdown = GracefulShutdown()
