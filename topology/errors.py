"""The exceptions that Restante raises, and those that a handler raises to steer it."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any


class RestanteError(Exception):
    """Something failed at run time. The text names the cause and the way out."""


class UsageError(RestanteError):
    """Restante was given something that it cannot use. Nothing was changed."""


class TopologyError(UsageError):
    """The topology is wrong. Raised before any process starts."""


class InvalidMessage(UsageError):
    """A message does not fit its class or a limit, and was not accepted."""

    def __init__(self, text: str, position: int = 0) -> None:
        super().__init__(text)
        self.position = position


class MessageTooLarge(InvalidMessage):
    """A message is over the limit on bytes or on values."""


class StoreError(RestanteError):
    """The data folder could not be read or written."""


class StoreFull(StoreError):
    """There is no room for new messages. Those accepted earlier are safe and keep moving."""


class WouldOvertake(StoreFull):
    """A request has to wait until the cluster has taken earlier messages from the source's SQL outbox."""


class CommitInDoubt(StoreError):
    """The disk failed during a commit. Readers can see the commit, but it may not survive a power cut."""


class DamagedRecord(StoreError):
    """Stored bytes do not match their checksum."""


class MissingParent(Exception):
    """Raised by a handler that did nothing because an object is not in the target yet.

    The message waits, and the handler runs again when that object is applied or the timer fires.
    """

    def __init__(self, cls: type | str, key: Any) -> None:
        super().__init__(cls, key)
        self.cls = cls
        self.key = key


class Reject(Exception):
    """Raised by a handler to fail its message at once, with no retry."""


class Unavailable(Exception):
    """Raised by a handler that did nothing because the target is down or asks for a pause.

    The whole receiver pauses, for `retry_after` seconds if given, and then probes. No attempt is used.
    """

    def __init__(self, reason: str = "the target is unavailable", *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = None if retry_after is None else float(retry_after)
        if self.retry_after is not None and not 0 <= self.retry_after < float("inf"):
            raise ValueError(f"retry_after= is {retry_after!r}; give a number of seconds, 0 or more.")


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def brief(value: object) -> str:
    """A value as an error shows it: quoted, escaped and cut short."""
    return _short.repr(value)


def choices(given: object, known: Iterable[str]) -> str:
    """A hint for an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    if near := difflib.get_close_matches(str(given), names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "None is declared."
