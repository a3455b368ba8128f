"""The boundary around users' code: handlers, `exists`, filters, formers, feeds and lifespans.

Each call gets its own copy of the context variables. If the code forks, the child exits when the call returns or
raises. Otherwise it would go on as a second worker, on the same transaction and stores. `failure` says what an
exception from a call means.
"""

import os
import signal
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import lru_cache
from typing import Any, NoReturn

from restante.topology.errors import InvalidMessage, MissingParent, Reject, Unavailable

_LAZY = (types.GeneratorType, types.AsyncGeneratorType, map, filter)
_END = object()
_forks = 0  # one more in a forked child than in its parent; cheaper to compare than the process id


class Abort(BaseException):
    """Passes through users' code and is no failure of it. A test's stand-in for a kill derives from this."""


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a plain function. Raises Reject if it returns a coroutine or generator, whose work is not done yet."""
    return call_within(copy_context(), function, arguments)


def call_within(context: Context, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Like `call`, in a given context, so that several calls can share their context variables."""
    forks = _forks
    try:
        result = context.run(function, *arguments)
    except BaseException as error:
        _end_if_forked(forks, error)
        raise
    if forks != _forks:  # tested here too, to save a function call for each message
        _end_if_forked(forks, None)
    if result is not None and _is_lazy(result.__class__):
        _refuse(result, "make the function `async def` if it may be, and await that")
    return result


async def call_async(function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    """Context variables are those of the task that awaits this."""
    forks = _forks
    try:
        result = await function(*arguments)
    except BaseException as error:
        _end_if_forked(forks, error)
        raise
    _end_if_forked(forks, None)
    if _is_lazy(result.__class__):
        _refuse(result, "add the missing `await`")
    return result


def iterate(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """For a function that yields, or returns an iterable or None. All its steps share their context variables."""
    run = copy_context().run
    items = confined(run, lambda: iter(function(*arguments) or ()))
    try:
        while (item := confined(run, next, items, _END)) is not _END:
            yield item
    finally:
        if isinstance(items, types.GeneratorType):
            confined(run, items.close)


def confined(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function, and returns or raises only in this process. A child that it forked exits instead."""
    forks = _forks
    try:
        result = function(*arguments)
    except BaseException as error:
        _end_if_forked(forks, error)
        raise
    _end_if_forked(forks, None)
    return result


def _end_if_forked(forks: int, error: BaseException | None) -> None:
    """Exits a forked child with the code that Python would give. It closes nothing, as that is the parent's."""
    if forks == _forks:
        return
    code = 1
    try:
        if error is None:
            code = 0
        elif not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            code = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(code)


@lru_cache(256)
def _is_lazy(kind: type) -> bool:
    return hasattr(kind, "__await__") or issubclass(kind, _LAZY)


def _refuse(result: Any, how_to_await: str) -> NoReturn:
    if isinstance(result, types.CoroutineType):
        result.close()  # or Python would warn that it was never awaited
    if hasattr(result, "__await__"):
        raise Reject(f"The function returned something to await, so it has not done its work; {how_to_await}.")
    raise Reject(f"The function returned a {type(result).__name__}, so it has not done its work; use a loop instead.")


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, at any depth, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def faults(error: BaseException) -> list[BaseException]:
    """The leaves that are neither a request to wait nor a cancellation."""
    return [
        leaf
        for leaf in leaves(error)
        if isinstance(leaf, Exception) and not isinstance(leaf, Unavailable | MissingParent)
    ]


def failure(error: BaseException) -> BaseException:
    """What a call's exception means, for use in `except BaseException`. Raises it again if it is not the call's own.

    Ctrl-C and Abort are not the call's own. An exception group is reduced to a member that rejects the message, or,
    if no member went wrong, to one that asks to wait.
    """
    members = leaves(error)
    for member in members:
        is_ctrl_c = (
            isinstance(member, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if is_ctrl_c or isinstance(member, Abort):
            raise member
    if wrong := faults(error):
        return next((member for member in wrong if isinstance(member, Reject | InvalidMessage)), error)
    if pauses := [member for member in members if isinstance(member, Unavailable)]:
        return max(pauses, key=lambda pause: pause.retry_after or 0)
    return next((member for member in members if isinstance(member, MissingParent)), error)
