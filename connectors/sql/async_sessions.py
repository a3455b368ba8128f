"""As `sessions.py`, for `async def` handlers. It is apart because SQLAlchemy's async half needs greenlet."""

from collections.abc import Mapping

from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from restante.connectors.sql.sessions import GuardedSession, leave_transactions_open


class AsyncSessions:
    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._connection: object = None  # each call has its own
        self._engine = create_async_engine(url, async_creator=self._lend, poolclass=NullPool, **options)
        leave_transactions_open(self._engine.dialect)

    async def _lend(self) -> object:
        return self._connection

    def open(self, connection: object) -> AsyncSession:
        self._connection = connection
        return AsyncSession(self._engine, sync_session_class=GuardedSession, close_resets_only=False)
