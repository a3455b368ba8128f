"""What a handler is told when it meddles with the transaction, whatever the database."""

from typing import NoReturn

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
    """Goes before a driver's connection among the bases of `ctx.db`."""

    last_error: BaseException | None = None  # tells this database's errors from those of others that a handler uses

    def commit(self) -> NoReturn:
        refuse("commit()")

    def rollback(self) -> NoReturn:
        refuse("rollback()")

    def close(self) -> NoReturn:
        refuse("close()")

    def __enter__(self) -> NoReturn:
        refuse("`with ctx.db:`")
