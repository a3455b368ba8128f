"""The connections that `db=` takes. Any other is refused: an async one would accept a statement and never run it."""

import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

from restante.topology.databases import POSTGRES, SQLITE, Database
from restante.topology.errors import UsageError

# By package and class, because none of these packages need be installed.
_POSTGRES_DRIVERS = {"psycopg.Connection", "psycopg2.connection", "pg8000.Connection"}
_SESSIONS = {"sqlalchemy.Session", "sqlalchemy.scoped_session"}
_DJANGO = {"django.ConnectionProxy", "django.BaseDatabaseWrapper"}
_SQLALCHEMY_ASYNC = {"sqlalchemy.AsyncSession", "sqlalchemy.AsyncConnection", "sqlalchemy.async_scoped_session"}


class Connection:
    """A driver's own connection. Nothing here ends its transaction."""

    def __init__(self, db: Any, dialect: str, paramstyle: str) -> None:
        self.dialect = dialect
        self._db = db
        self._paramstyle = paramstyle

    def marks(self, count: int) -> list[str]:
        """What stands for each parameter of a statement."""
        if self._paramstyle == "numeric_dollar":
            return [f"${number}" for number in range(1, count + 1)]
        return ["?" if self._paramstyle == "qmark" else "%s"] * count

    def escaped(self, sql: str) -> str:
        """For a part of a statement that has parameters."""
        return sql.replace("%", "%%") if self._paramstyle in ("format", "pyformat") else sql

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        with closing(self._cursor()) as cursor:
            cursor.execute(sql, parameters) if parameters else cursor.execute(sql)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with closing(self._cursor()) as cursor:
            cursor.execute(sql, parameters) if parameters else cursor.execute(sql)
            return list(cursor.fetchall())

    def _cursor(self) -> Any:
        """One that gives plain rows, whatever factories the caller has set."""
        if isinstance(self._db, sqlite3.Connection):
            cursor = self._db.cursor()
            cursor.row_factory = None
            return cursor
        if "psycopg.Connection" in _ancestry(self._db.__class__):
            import psycopg

            return psycopg.Cursor(self._db, row_factory=psycopg.rows.tuple_row)
        if "psycopg2.connection" in _ancestry(self._db.__class__):
            return self._db.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor)
        return self._db.cursor()


class _SqlAlchemyConnection(Connection):
    """Statements go through SQLAlchemy, which otherwise would not know that there is something to commit."""

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self._execute(sql, parameters).close()

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return list(self._execute(sql, parameters))

    def _execute(self, sql: str, parameters: Sequence[Any]) -> Any:
        return self._db.exec_driver_sql(sql, tuple(parameters) or None, {"no_parameters": not parameters})


def connection_of(db: Any, database: Database) -> Connection:
    connection = _recognised(db)
    if connection and connection.dialect == database.dialect:
        return connection
    given = f"db= is {db.__class__.__module__}.{db.__class__.__qualname__}"
    if _ancestry(db.__class__) & _SQLALCHEMY_ASYNC:
        raise UsageError(f"{given}, which is async; write `await db.run_sync(lambda db: out.publish(message, db=db))`.")
    drivers = "sqlite3" if database.dialect == SQLITE else "psycopg, psycopg2, pg8000"
    raise UsageError(
        f"{given}; give a connection to {database} that is not async: "
        f"one of {drivers}, Django or SQLAlchemy, or a SQLAlchemy session."
    )


def _recognised(db: Any) -> Connection | None:
    ancestry = _ancestry(db.__class__)  # not type(db): a tracing library's proxy gives the class that it wraps
    if isinstance(db, sqlite3.Connection):
        return Connection(db, SQLITE, "qmark")
    if ancestry & _POSTGRES_DRIVERS and hasattr(db, "cursor"):  # pg8000.native has none
        return Connection(db, POSTGRES, "format")
    if "sqlalchemy.Connection" in ancestry:
        return _SqlAlchemyConnection(db, db.dialect.name, db.dialect.paramstyle)
    if ancestry & _SESSIONS:
        return _recognised(db.connection())
    if "sqlalchemy.PoolProxiedConnection" in ancestry:
        return _recognised(db.dbapi_connection)
    if ancestry & _DJANGO and hasattr(db, "ensure_connection"):
        db.ensure_connection()
        return _recognised(db.connection)
    return None


@lru_cache(64)
def _ancestry(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def error_code(error: BaseException) -> str | int | None:
    """PostgreSQL's SQLSTATE or SQLite's result code, which each driver keeps in another place."""
    error = getattr(error, "orig", None) or error
    if error.args and isinstance(error.args[0], dict):  # pg8000 gives the fields of the server's message
        return error.args[0].get("C")
    return next(filter(None, (getattr(error, name, None) for name in ("sqlstate", "pgcode", "sqlite_errorcode"))), None)
