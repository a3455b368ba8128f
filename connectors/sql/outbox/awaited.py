"""The connection as an outbox's insert sees it. That is written once, as a coroutine, for sync and async callers.

On a sync connection it never suspends, so `finish` runs it with no event loop. On an async one its statements run in
the caller's own task, and are cancelled as any other statement of that task is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from restante.connectors.sql.outbox.connections import (
    Connection,
    Drivers,
    Placeholders,
    ancestry,
    connection_of,
    flushed,
    named,
)
from restante.topology.databases import Database
from restante.topology.errors import UsageError

T = TypeVar("T")
_SESSIONS = {"sqlalchemy.AsyncSession", "sqlalchemy.async_scoped_session"}


class AwaitedConnection(Placeholders, ABC):
    """Nothing here ends its transaction."""

    @abstractmethod
    async def run(self, sql: str, parameters: Sequence[object] = ()) -> None: ...

    @abstractmethod
    async def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]: ...

    async def blocking(self, function: Callable[[], T]) -> T:
        """Calls a function that waits for something other than this connection."""
        from anyio.to_thread import run_sync  # a program with no event loop need not load it

        return await run_sync(function, abandon_on_cancel=True)


class Immediate(AwaitedConnection):
    """A sync connection."""

    def __init__(self, db: Connection) -> None:
        self._db, self.paramstyle = db, db.paramstyle

    async def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        self._db.run(sql, parameters)

    async def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._db.rows(sql, parameters)

    async def blocking(self, function: Callable[[], T]) -> T:
        return function()


def finish(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine that awaits nothing but an `Immediate`."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise RuntimeError("A statement on a sync connection has suspended.")


class _SqlAlchemyConnection(AwaitedConnection):
    def __init__(self, db: Any, inner: Connection) -> None:
        self._db, self._inner, self.paramstyle = db, inner, inner.paramstyle

    async def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        await self._db.run_sync(lambda _: self._inner.run(sql, parameters))

    async def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return list(await self._db.run_sync(lambda _: self._inner.rows(sql, parameters)))


async def async_connection_of(
    db: Any, database: Database, drivers: Drivers, own: Callable[[object], AwaitedConnection | None]
) -> AwaitedConnection:
    """`own` adapts a connection of one of the database's async drivers."""
    if connection := own(db):
        return connection
    inner = db
    if ancestry(db) & _SESSIONS:
        await (db() if callable(db) else db).run_sync(flushed)
        inner = await db.connection()
    if "sqlalchemy.AsyncConnection" in ancestry(inner) and inner.dialect.name in drivers.sqlalchemy_dialects:
        return _SqlAlchemyConnection(inner, await inner.run_sync(connection_of, database, drivers))
    raise UsageError(
        f"{named(db)}; give AsyncPublisher an async connection to {database}: one of "
        f"{' or '.join([*drivers.async_classes, 'sqlalchemy.AsyncConnection'])}, or a SQLAlchemy AsyncSession. "
        "For a connection that is not async, use Publisher."
    )
