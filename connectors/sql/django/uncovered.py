"""Keeps a handler's call within the transaction of its receipt: refuses writes beside it, and routes reads to it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from django.db import connections, router
from django.db.backends.signals import connection_created

from restante.topology.errors import Reject

_QUERY = re.compile(r"[\s(]*select\b", re.IGNORECASE)
_WRITING = re.compile(
    r"\b(insert|(?<!for )update|delete|merge|replace|truncate|copy|create|alter|drop|call|do)\s", re.IGNORECASE
)


@dataclass(eq=False)
class _Call:
    connection: Any  # whose transaction has the receipt
    uncovered: Sequence[str]  # the aliases that may be written all the same
    refusal: Reject | None = None


_calls: list[_Call] = []  # no context variable, which the threads that a handler starts would not see
_inherited: list[object] = []  # in a forked child, which must neither use nor close its parent's connections


class _OwnReads:
    """A router that goes before the project's. A replica lacks the writes of earlier calls, which are not committed."""

    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        own = _calls[-1].connection if _calls else None
        is_covered = own and connections[own.alias] is own and router.db_for_write(model, **hints) == own.alias
        return own.alias if own and is_covered else None


_OWN_READS = _OwnReads()


def watch_connections() -> None:
    connection_created.connect(_watch)
    for connection in connections.all(initialized_only=True):
        _watch(connection)


@contextmanager
def guarding(connection: Any, uncovered: Sequence[str]) -> Iterator[None]:
    """For one call. It raises a refusal again at its end, since a thread may have kept that to itself."""
    if router.routers and _OWN_READS not in router.routers:
        router.routers = [_OWN_READS, *router.routers]
    _calls.append(call := _Call(connection, uncovered))
    try:
        yield
    finally:
        _calls.remove(call)
    if call.refusal:
        raise call.refusal


def _forbidding(connection: Any) -> _Call | None:
    call = next(reversed(_calls), None)
    return call if call and connection is not call.connection and connection.alias not in call.uncovered else None


def check_write(connection: Any) -> None:
    if call := _forbidding(connection):
        own, alias = call.connection.alias, connection.alias
        where, way_out = "from another thread or process", "Write in the handler's own thread, or to an uncovered alias"
        if alias != own:
            where, way_out = (
                f"to the alias {alias!r}",
                f"If that does no harm, write Django({own!r}, uncovered=[{alias!r}])",
            )
        call.refusal = Reject(
            f"A write {where} would not commit with the receipt, so a retry or a crash would repeat it. {way_out}."
        )
        raise call.refusal


def _watch(connection: Any, **_: object) -> None:
    if _check_statement not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _check_statement)  # Django removes its own from the end


def _check_statement(execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: Any) -> Any:
    if (
        _forbidding(connection := context["connection"])
        and not _QUERY.match(text := str(sql))
        and _WRITING.search(text)
    ):
        check_write(connection)
    return execute(sql, parameters, many, context)


def _leave_parents_connections() -> None:
    if _calls:
        for connection in connections.all(initialized_only=True):
            _inherited.append(connection)
            del connections[connection.alias]


os.register_at_fork(after_in_child=_leave_parents_connections)
