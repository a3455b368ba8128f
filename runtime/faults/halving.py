"""Finds the items that make a bulk operation fail, by trying each half in turn."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Error = TypeVar("Error", bound=BaseException)


def halves(items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    middle = len(items) // 2
    return items[:middle], items[middle:]


def isolating(
    items: Sequence[Item],
    attempt: Callable[[Sequence[Item]], Result],
    errors: type[Error] | tuple[type[Error], ...],
    blame: Callable[[Item, Error], Result],
) -> Iterator[Result]:
    """Yields, in the items' order, what `attempt` makes of each part that works and `blame` of each culprit.

    A culprit is an item that raises one of `errors` when it is tried alone. Without any, there is one attempt.
    """
    try:
        results = [attempt(items)]
    except errors as error:
        results = [blame(items[0], error)] if len(items) == 1 else []
        if not items:
            raise
    yield from results
    if not results:
        for half in halves(items):
            yield from isolating(half, attempt, errors, blame)
