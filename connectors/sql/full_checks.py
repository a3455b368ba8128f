"""A feed asks its database often whether there is news, which is cheap, and now and then takes a thorough look."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 0.5
_REST = 20  # times as long as the last look took


class FullChecks:
    def __init__(self) -> None:
        self._next = 0.0
        self.is_hurried = False  # a drain waits, so nothing is put off
        self._has_checked = False  # since then

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def ask(self) -> None:
        self._next = 0.0

    @contextmanager
    def taking(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + max(_SECONDS, _REST * (time.monotonic() - began))
        self._has_checked = True

    def has_caught_up(self, *, is_busy: bool = False) -> bool:
        """Only if a look has been taken since the last time that this was asked."""
        is_done = self.is_hurried and self._has_checked and not is_busy
        self.is_hurried, self._has_checked = not is_done, False
        if not is_done:
            self.ask()
        return is_done
