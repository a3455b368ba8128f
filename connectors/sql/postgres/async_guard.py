"""The `ctx.db` of an `async def` handler: psycopg's async interface to the connection that holds the receipt.

Each call gets its own, which is dead when the call has ended. So a task that a handler has left behind can never
reach another call's transaction.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import anyio
import psycopg
from psycopg.pq import TransactionStatus
from psycopg.waiting import wait_async

from restante.connectors.sql.guard import Guarded, TransactionGone, refuse
from restante.connectors.sql.postgres.guard import GuardedConnection
from restante.topology.errors import Reject

Statement = Coroutine[Any, Any, Any]


class _GuardedAsyncCursor(psycopg.AsyncCursor[Any]):
    @property
    def _db(self) -> "_GuardedAsyncConnection":
        assert isinstance(self.connection, _GuardedAsyncConnection)
        return self.connection

    def execute(self, query: Any, params: Any = None, **options: Any) -> Statement:
        return self._db.expect(super().execute(self._db.checked(query), params, **options))

    def executemany(self, query: Any, params_seq: Any, **options: Any) -> Statement:
        return self._db.expect(super().executemany(self._db.checked(query), params_seq, **options))

    def stream(self, query: Any, params: Any = None, **options: Any) -> Any:
        return super().stream(self._db.checked(query), params, **options)


class _GuardedAsyncConnection(Guarded, psycopg.AsyncConnection[Any]):
    adjustable = frozenset()

    def __init__(self, owner: GuardedConnection) -> None:
        super().__init__(owner.pgconn)
        self.cursor_factory = _GuardedAsyncCursor
        self.prepare_threshold = None  # the names of its prepared statements would be the owner's
        self._owner = owner
        self._is_over = False
        self._statements: deque[Statement] = deque()
        self._waiting_task: asyncio.Task[Any] | None = None

    def __del__(self, *_: Any) -> None:
        """The owner closes the connection."""

    async def __aenter__(self) -> NoReturn:
        refuse("`async with ctx.db:`")

    def checked(self, query: Any) -> Any:
        self._check_in_call()
        return self._owner.checked(query)

    def _check_in_call(self) -> None:
        if self._is_over:
            raise Reject("This ctx.db belongs to a call that has ended; await its statements inside the handler.")

    def expect(self, statement: Statement) -> Statement:
        """Notes a statement that has to be awaited before the call ends."""
        self._forget_finished()
        self._statements.append(statement)
        return statement

    def _forget_finished(self) -> None:
        while self._statements and inspect.getcoroutinestate(self._statements[0]) == inspect.CORO_CLOSED:
            del self._statements[0]

    def execute(self, query: Any, params: Any = None, **options: Any) -> Statement:
        return self.expect(super().execute(self.checked(query), params, **options))

    async def cancel_safe(self, **options: Any) -> None:
        if not self._is_over:
            await super().cancel_safe(**options)

    async def wait(self, gen: Any, interval: float | None = 0.1, *arguments: Any, **options: Any) -> Any:
        """psycopg's own has to await in order to cancel a statement, which a task that anyio has cancelled cannot."""
        self._check_in_call()
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            raise TransactionGone
        self._waiting_task = asyncio.current_task()
        try:
            with self._owner.noting_errors():
                return await wait_async(gen, self.pgconn.socket, interval or 0.1, *arguments, **options)
        except asyncio.CancelledError:
            self._owner.cancel_statement()
            raise
        finally:
            self._waiting_task = None

    async def end_call(self) -> bool:
        """Stops what the call has left unfinished, and returns whether there was anything."""
        self._is_over = True
        self._forget_finished()
        is_unfinished = bool(self._statements or self._waiting_task)
        for statement in self._statements:
            if inspect.getcoroutinestate(statement) == inspect.CORO_CREATED:
                statement.close()
        if self._waiting_task:
            self._waiting_task.cancel()
        while self._waiting_task:
            await anyio.lowlevel.cancel_shielded_checkpoint()
        return self._owner.cancel_statement() or is_unfinished


@asynccontextmanager
async def async_connection(owner: GuardedConnection) -> AsyncIterator[Any]:
    db = _GuardedAsyncConnection(owner)
    try:
        yield db
    finally:
        is_unfinished = await db.end_call()
    if is_unfinished:
        raise Reject("The function returned before a statement of ctx.db had finished; add the missing `await`.")
