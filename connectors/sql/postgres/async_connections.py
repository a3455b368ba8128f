"""The connections of PostgreSQL's async drivers, for the outbox. Neither driver need be installed."""

from collections.abc import Callable, Sequence
from typing import Any

from restante.connectors.sql.outbox.awaited import AwaitedConnection
from restante.connectors.sql.outbox.connections import ancestry


class _Psycopg(AwaitedConnection):
    paramstyle = "format"

    def __init__(self, db: Any) -> None:
        self._db = db

    def _cursor(self) -> Any:
        import psycopg

        return psycopg.AsyncCursor(self._db, row_factory=psycopg.rows.tuple_row)

    async def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        async with self._cursor() as cursor:
            await cursor.execute(sql, parameters or None)

    async def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        async with self._cursor() as cursor:
            await cursor.execute(sql, parameters or None)
            return list(await cursor.fetchall())


class _Asyncpg(AwaitedConnection):
    paramstyle = "numeric_dollar"

    def __init__(self, db: Any) -> None:
        self._db = db

    async def run(self, sql: str, parameters: Sequence[object] = ()) -> None:
        await self._db.execute(sql, *parameters)

    async def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return list(map(tuple, await self._db.fetch(sql, *parameters)))


ADAPTERS: dict[str, Callable[[Any], AwaitedConnection]] = {
    "psycopg.AsyncConnection": _Psycopg,
    "asyncpg.Connection": _Asyncpg,
    "asyncpg.PoolConnectionProxy": _Asyncpg,
}


def adapt_async(db: object) -> AwaitedConnection | None:
    return next((ADAPTERS[name](db) for name in ancestry(db) if name in ADAPTERS), None)
