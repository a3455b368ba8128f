"""The connections that a `Publisher` takes as `db=`. An async one would accept a statement and never run it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

from restante.topology.databases import Database
from restante.topology.errors import UsageError

# Classes are known by their package and name, because none of these packages need be installed.
_SESSIONS = {"sqlalchemy.Session", "sqlalchemy.scoped_session"}
_DJANGO = {"django.ConnectionProxy", "django.BaseDatabaseWrapper"}
_SQLALCHEMY_ASYNC = {"sqlalchemy.AsyncSession", "sqlalchemy.AsyncConnection", "sqlalchemy.async_scoped_session"}


class Placeholders:
    """How a driver marks the parameters of a statement."""

    paramstyle: str

    def placeholders(self, count: int) -> list[str]:
        if self.paramstyle == "numeric_dollar":
            return [f"${number}" for number in range(1, count + 1)]
        return ["?" if self.paramstyle == "qmark" else "%s"] * count

    def escaped(self, sql: str) -> str:
        """Keeps a `%` in a part of a statement from being taken for a placeholder."""
        return sql.replace("%", "%%") if self.paramstyle in ("format", "pyformat") else sql


class Connection(Placeholders):
    """Runs statements on a DB-API connection. Nothing here ends its transaction.

    `new_cursor(db)` makes a cursor that gives plain rows, whatever factories the connection's owner has set.
    """

    def __init__(self, db: Any, paramstyle: str, new_cursor: Callable[[Any], Any]) -> None:
        self._db = db
        self.paramstyle = paramstyle
        self._new_cursor = new_cursor

    def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        with closing(self._new_cursor(self._db)) as cursor:
            self._execute(cursor, sql, parameters)

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with closing(self._new_cursor(self._db)) as cursor:
            self._execute(cursor, sql, parameters)
            return list(cursor.fetchall())

    @staticmethod
    def _execute(cursor: Any, sql: str, parameters: Sequence[object]) -> None:
        if parameters:
            cursor.execute(sql, parameters)
        else:
            cursor.execute(sql)


class _SqlAlchemyConnection(Connection):
    """Statements go through SQLAlchemy, which otherwise would not know that there is something to commit."""

    def __init__(self, db: Any) -> None:
        self._db, self.paramstyle = db, db.dialect.paramstyle

    def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        self._result(sql, parameters).close()

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return list(self._result(sql, parameters))

    def _result(self, sql: str, parameters: Sequence[object]) -> Any:
        return self._db.exec_driver_sql(sql, tuple(parameters) or None, {"no_parameters": not parameters})


class Drivers(NamedTuple):
    """The libraries through which an application may be connected to one kind of database."""

    names: str  # for the error that refuses any other
    sqlalchemy_dialects: Collection[str]
    adapt: Callable[[object], Connection | None]  # None for anything but a connection of one of them
    async_classes: Collection[str] = ()  # of the connections of its async drivers


def connection_of(db: object, database: Database, drivers: Drivers) -> Connection:
    if connection := _unwrapped(db, drivers):
        return connection
    if ancestry(db) & {*_SQLALCHEMY_ASYNC, *drivers.async_classes}:
        raise UsageError(f"{named(db)}, which is async; give it to an AsyncPublisher, and await the call.")
    raise UsageError(
        f"{named(db)}; give a connection to {database} that is not async: "
        f"one of {drivers.names}, Django or SQLAlchemy, or a SQLAlchemy session."
    )


def _unwrapped(db: Any, drivers: Drivers) -> Connection | None:
    if connection := drivers.adapt(db):
        return connection
    classes = ancestry(db)
    if "sqlalchemy.Connection" in classes:
        return _SqlAlchemyConnection(db) if db.dialect.name in drivers.sqlalchemy_dialects else None
    if classes & _SESSIONS:
        return _unwrapped(flushed(db() if callable(db) else db).connection(), drivers)
    if "sqlalchemy.PoolProxiedConnection" in classes:
        return _unwrapped(db.dbapi_connection, drivers)
    if classes & _DJANGO and hasattr(db, "ensure_connection"):  # Django has the same proxy for its caches
        db.ensure_connection()
        return _unwrapped(db.connection, drivers)
    return None


def flushed(session: Any) -> Any:
    """An assignment locks no row until it is flushed, so sessions could publish and commit in different orders."""
    from sqlalchemy.exc import UnboundExecutionError

    try:
        session.get_bind()
    except UnboundExecutionError:
        way_out = "flush it, and give session.connection(bind_arguments={'mapper': Model})"
        raise UsageError(f"db= is a session with no single engine; {way_out}.") from None
    if not session._flushing:  # as it is when one of its listeners publishes
        session.flush()
    return session


def named(db: object) -> str:
    return f"db= is {db.__class__.__module__}.{db.__class__.__qualname__}"


def ancestry(db: object) -> frozenset[str]:
    """The object's class and its bases, each as `package.Name`."""
    kind: type = db.__class__  # not type(db): a tracing library's proxy gives the class that it wraps
    return _class_names(kind)


@lru_cache(64)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
