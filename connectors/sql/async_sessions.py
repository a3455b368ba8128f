"""As `sessions.py`, for `async def` handlers. It is apart because SQLAlchemy's async half needs greenlet."""

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import wraps
from typing import Any

from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from restante.connectors.sql.sessions import GuardedSession, leave_transactions_open
from restante.topology.errors import Reject


class GuardedAsyncSession(AsyncSession):
    sync_session_class = GuardedSession
    sync_session: GuardedSession
    unstarted: Sequence[Coroutine[Any, Any, Any]] = ()

    async def finish(self) -> None:
        if unstarted := list(filter(_is_unstarted, self.unstarted)):
            for each in unstarted:
                each.close()
            raise Reject("The function returned before a call of ctx.session had run; add the missing `await`.")
        await self.flush()

    async def abandon(self) -> None:
        await self.run_sync(lambda _: self.sync_session.abandon())

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await (self.abandon() if error else self.close())


def _is_unstarted(call: Coroutine[Any, Any, Any]) -> bool:
    return inspect.getcoroutinestate(call) == inspect.CORO_CREATED


def _noted(method: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Coroutine[Any, Any, Any]]:
    @wraps(method)
    def call(session: GuardedAsyncSession, /, *arguments: Any, **options: Any) -> Coroutine[Any, Any, Any]:
        made = method(session, *arguments, **options)
        session.unstarted = [*filter(_is_unstarted, session.unstarted), made]
        return made

    return call


for _name in ("execute", "scalar", "scalars", "delete", "merge", "run_sync"):  # those that can write
    setattr(GuardedAsyncSession, _name, _noted(getattr(AsyncSession, _name)))


class AsyncSessions:
    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._connection: object = None  # each call has its own
        self._engine = create_async_engine(url, async_creator=self._lend, poolclass=NullPool, **options)
        leave_transactions_open(self._engine.dialect)

    async def _lend(self) -> object:
        return self._connection

    def open(self, connection: object) -> AsyncSession:
        self._connection = connection
        return GuardedAsyncSession(self._engine, close_resets_only=False)
