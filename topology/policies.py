"""What a receiver promises, and how long it keeps trying."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from restante.topology.errors import TopologyError, brief


class Delivery(enum.Enum):
    """The instant at which a message is acknowledged, which decides what a crash can do to it."""

    UNACKNOWLEDGED = "unacknowledged"
    AT_MOST_ONCE = "at most once"
    AT_LEAST_ONCE = "at least once"
    EFFECTIVELY_ONCE = "effectively once"

    @property
    def may_lose(self) -> bool:
        return self in (Delivery.UNACKNOWLEDGED, Delivery.AT_MOST_ONCE)


def whole_number(what: str, value: Any, low: int, high: float = math.inf) -> int:
    if type(value) is not int or not low <= value <= high:
        wanted = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise TopologyError(f"{what} is {brief(value)}; give a whole number {wanted}.")
    return value


def seconds(what: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise TopologyError(f"{what} is {brief(value)}; give a number of seconds, 0 or more.")
    return float(value)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    """For an option that takes one value or several. The values are not checked yet."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def _checked_pauses(policy: str, pauses: Any) -> tuple[float, ...]:
    if not isinstance(pauses, tuple | list) or not pauses:
        raise TopologyError(f"{policy}(pauses=) is {brief(pauses)}; give a tuple of seconds, such as (1, 5).")
    return tuple(seconds(f"A pause of {policy}", pause) for pause in pauses)


@dataclass(frozen=True)
class Retry:
    """How often a handler that raises `on` is called in all. The last pause repeats. Then the message is failed."""

    attempts: int = 5
    pauses: tuple[float, ...] = (0.1, 0.25, 1, 5)
    on: type[Exception] | tuple[type[Exception], ...] = Exception

    def __post_init__(self) -> None:
        whole_number("Retry(attempts=)", self.attempts, 1)
        object.__setattr__(self, "pauses", _checked_pauses("Retry", self.pauses))
        for kind in self.on if isinstance(self.on, tuple) else (self.on,):
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TopologyError(f"Retry(on=) is {brief(kind)}; give an exception class or a tuple of them.")


@dataclass(frozen=True)
class Defer:
    """How often a missing parent is looked for. The last pause repeats. Then the message is failed until it comes.

    With `ask`, a parent that a look does not find is fetched from a source that has a former or a table for its class.
    """

    attempts: int = 10
    pauses: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 300)
    ask: bool = True

    def __post_init__(self) -> None:
        if type(self.ask) is not bool:
            raise TopologyError(f"Defer(ask=) is {brief(self.ask)}; give True or False.")
        whole_number("Defer(attempts=)", self.attempts, 1)
        object.__setattr__(self, "pauses", _checked_pauses("Defer", self.pauses))


@dataclass(frozen=True)
class Policy:
    """The policies in force for a receiver, or for one of its handlers."""

    delivery: Delivery | None = None
    retry: tuple[Retry, ...] = (Retry(),)
    defer: Defer = field(default_factory=Defer)
    timeout: float = 300.0

    def overridden(
        self,
        owner: str,
        delivery: Delivery | None,
        retry: Retry | Sequence[Retry] | None,
        defer: Defer | None,
        timeout: float | None,
    ) -> "Policy":
        """A copy with each option that is not None. `owner` is what an error calls the receiver or handler."""
        retries = self.retry if retry is None else _as_tuple(retry)
        given: list[tuple[str, object, type]] = [("delivery", delivery, Delivery), ("defer", defer, Defer)]
        for option, value, kind in given + [("retry", each, Retry) for each in retries]:
            if value is not None and not isinstance(value, kind):
                raise TopologyError(f"{option}= of {owner} is {brief(value)}; give a restante.{kind.__name__}.")
        if timeout is not None and seconds(f"timeout= of {owner}", timeout) == 0:
            raise TopologyError(f"timeout= of {owner} is 0; give the seconds that one call may take.")
        return replace(
            self,
            delivery=delivery or self.delivery,
            retry=retries,
            defer=defer or self.defer,
            timeout=timeout or self.timeout,
        )

    def retry_for(self, error: BaseException) -> Retry | None:
        """The first `Retry` that covers the error, unless the promise forbids a second call."""
        if self.delivery and self.delivery.may_lose:
            return None
        return next((retry for retry in self.retry if isinstance(error, retry.on)), None)
