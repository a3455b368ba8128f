"""Times a feed's full checks. A feed polls its log often, which is cheap, and checks the schema only now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 0.5
_PAUSE_FACTOR = 20  # the pause is at least so many times as long as the last check took


class FullChecks:
    def __init__(self) -> None:
        self._next = 0.0
        self.is_hurried = False  # a drain waits, so nothing is put off
        self._has_checked = False  # since `has_caught_up` was last called

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def ask(self) -> None:
        self._next = 0.0

    @contextmanager
    def taking(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + max(_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
        self._has_checked = True

    def has_caught_up(self, *, is_busy: bool = False) -> bool:
        """True only if a full check has run since the last call. Otherwise it asks for one."""
        is_done = self.is_hurried and self._has_checked and not is_busy
        self.is_hurried, self._has_checked = not is_done, False
        if not is_done:
            self.ask()
        return is_done
