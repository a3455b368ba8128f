"""Keeps a handler from ending the transaction, and from leaving traces on the connection, whatever the database."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from restante.topology.errors import Reject


class TransactionGone(Exception):
    def __init__(self) -> None:
        super().__init__("The database ended the transaction during this call, so its writes are undone.")


def refuse(what: str) -> NoReturn:
    raise Reject(
        f"ctx.db refuses {what} because Restante commits the handler's writes together with its receipt. "
        "Remove that; to undo the writes, raise an exception."
    )


class Guarded:
    """A mixin for the class of `ctx.db`. List it before the driver's connection among the bases."""

    last_error: BaseException | None = None  # tells this database's errors from those of others that a handler uses
    adjustable: frozenset[str]  # attributes that a call may set for itself
    is_spent = False  # a call has changed what only the end of the transaction sets back

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.traces: dict[str, Callable[[], object]] = {}  # what the call has changed, and how to set each back
        super().__init__(*arguments, **options)

    def keep_as_is(self) -> None:
        """Takes the present state for the one that each call starts from."""
        self.traces.clear()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.adjustable and name not in self.traces and hasattr(self, name):
            self.traces[name] = partial(super().__setattr__, name, getattr(self, name))
        super().__setattr__(name, value)

    def wipe_traces(self) -> None:
        while self.traces:
            self.traces.popitem()[1]()

    def commit(self) -> NoReturn:
        refuse("commit()")

    def rollback(self) -> NoReturn:
        refuse("rollback()")

    def close(self) -> NoReturn:
        refuse("close()")

    def __enter__(self) -> NoReturn:
        refuse("`with ctx.db:`")
