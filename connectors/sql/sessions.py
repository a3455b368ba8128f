"""SQLAlchemy sessions that work inside Restante's transaction and cannot end it."""

from collections.abc import Mapping
from typing import NoReturn

from sqlalchemy import Dialect, StaticPool, create_engine
from sqlalchemy.orm import Session

from restante.connectors.sql.guard import refuse


class GuardedSession(Session):
    def commit(self) -> NoReturn:
        refuse("session.commit()")

    def rollback(self) -> NoReturn:
        refuse("session.rollback()")

    def close(self) -> None:
        """SQLAlchemy would drop what has not been flushed, and the handler has no commit to write it with."""
        self.flush()
        super().close()

    def abandon(self) -> None:
        super().close()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.abandon() if error else self.close()


def leave_transactions_open(dialect: Dialect) -> None:
    """The pool and the session end transactions of their own accord. The call's savepoint does that for them."""
    for ending in ("do_commit", "do_rollback", "do_close", "do_terminate"):
        setattr(dialect, ending, lambda connection: None)


class Sessions:
    def __init__(self, url: str, options: Mapping[str, object], connection: object) -> None:
        self.connection = connection
        self._engine = create_engine(url, creator=lambda: connection, poolclass=StaticPool, **options)
        leave_transactions_open(self._engine.dialect)

    def open(self) -> Session:
        return GuardedSession(self._engine)
