"""Shares a look at the stores among all who ask, and keeps a slow one from holding up an answer or filling a core."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
_PATIENCE = 0.25  # seconds; after that an answer has the last result, or what there is so far
_REST = 4  # times as long as the last look took
_KEPT_SECONDS = 60.0


class Aged(NamedTuple, Generic[T]):
    value: T
    began: float  # its look, by the monotonic clock

    @property
    def age(self) -> float:
        return time.monotonic() - self.began


class Latest(Generic[T]):
    def __init__(self, look: Callable[[], Iterator[T]]) -> None:
        """`look` yields ever more complete results, and at least one."""
        self._look = look
        self._changed = threading.Condition()
        self._whole: Aged[T] | Exception | None = None
        self._partial: Aged[T] | None = None
        self._began: float | None = None  # the look that is under way
        self._next_at = 0.0

    def get(self) -> Aged[T]:
        with self._changed:
            self.expire()
            if self._began is None and (self._whole is None or time.monotonic() >= self._next_at):
                self._start()
            if self._began is not None:
                self._changed.wait_for(lambda: self._began is None, self._began + _PATIENCE - time.monotonic())
            while not (found := self._whole or self._partial):
                self._changed.wait()
        if isinstance(found, Exception):
            raise found.with_traceback(None)
        return found

    def wait(self) -> None:
        """Returns when no look is under way."""
        with self._changed:
            self._changed.wait_for(lambda: self._began is None)

    def renew(self) -> None:
        """After an action: returns when the result shows it. Nothing is looked at that nobody has asked for."""
        with self._changed:
            self.wait()
            if self._whole is not None:
                self._start()
                self.wait()

    def expire(self) -> None:
        """Frees a result that nobody has wanted for a while."""
        with self._changed:
            if self._began is None and time.monotonic() > self._next_at + _KEPT_SECONDS:
                self._whole = None

    def _start(self) -> None:
        self._began = time.monotonic()
        threading.Thread(target=self._run, args=(self._began,), name="restante console", daemon=True).start()

    def _run(self, began: float) -> None:
        error = None
        try:
            for value in self._look():
                with self._changed:
                    self._partial = Aged(value, began)
                    self._changed.notify_all()
        except Exception as raised:
            error = raised
        with self._changed:
            self._whole, self._partial, self._began = error or self._partial, None, None
            self._next_at = (now := time.monotonic()) + _REST * (now - began)
            self._changed.notify_all()
