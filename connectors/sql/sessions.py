"""SQLAlchemy sessions that work inside Restante's transaction and cannot end it."""

from typing import Any, NoReturn

from sqlalchemy import StaticPool, create_engine
from sqlalchemy.orm import Session

from restante.connectors.sql.guard import refuse
from restante.topology.databases import SQLITE, Database


class _GuardedSession(Session):
    def commit(self) -> NoReturn:
        refuse("session.commit()")

    def rollback(self) -> NoReturn:
        refuse("session.rollback()")


class Sessions:
    def __init__(self, database: Database, connection: Any) -> None:
        self.connection = connection
        if database.dialect == SQLITE:
            self._engine = create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool)
        else:
            options = {"creator": lambda: connection, "poolclass": StaticPool, "use_native_hstore": False}
            self._engine = create_engine("postgresql+psycopg://", **options)
        # The pool and the session end transactions of their own accord. The call's savepoint does that for them.
        for ending in ("do_commit", "do_rollback", "do_close", "do_terminate"):
            setattr(self._engine.dialect, ending, lambda connection: None)

    def open(self) -> Session:
        return _GuardedSession(self._engine)
