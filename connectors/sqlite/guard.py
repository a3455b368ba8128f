"""The connection that handlers get as `ctx.db`: a real one that refuses to end Restante's transaction."""

import sqlite3
from typing import Any, NoReturn

from restante.connectors.guard import Guarded, TransactionGone, refuse

_new_cursor = sqlite3.Connection.cursor


def _watched(method: Any) -> Any:
    def call(self: "GuardedCursor", sql: str, parameters: Any = (), /) -> Any:
        connection: GuardedConnection = self.connection  # type: ignore[assignment]
        # INSERT OR ROLLBACK ends a transaction behind the authorizer's back, and later writes would autocommit.
        if not connection.in_transaction:
            raise TransactionGone
        try:
            return method(self, sql, parameters)
        except sqlite3.Error as error:
            connection.last_error = error
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH:
                refuse(sql.strip()[:40])
            raise

    return call


class GuardedCursor(sqlite3.Cursor):
    execute = _watched(sqlite3.Cursor.execute)
    executemany = _watched(sqlite3.Cursor.executemany)

    def executescript(self, script: str, /) -> NoReturn:
        refuse("executescript(), which commits first,")


class GuardedConnection(Guarded, sqlite3.Connection):
    _trusted = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._own = super().cursor()
        self.set_authorizer(self._authorize)

    def _authorize(self, action: int, *_: object) -> int:
        return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION and not self._trusted else sqlite3.SQLITE_OK

    def control(self, statement: str) -> None:
        """Restante's own BEGIN, COMMIT or ROLLBACK."""
        self._trusted = True
        try:
            # The authorizer sees only statements that are not cached. The comment keeps a handler's from matching.
            self.run(f"{statement} -- restante")
        finally:
            self._trusted = False

    def run(self, statement: str) -> None:
        try:
            self._own.execute(statement)
        except sqlite3.Error as error:
            self.last_error = error
            raise

    def cursor(self, factory: Any = GuardedCursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return _new_cursor(self, GuardedCursor).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return _new_cursor(self, GuardedCursor).executemany(sql, parameters)

    def executescript(self, script: str, /) -> NoReturn:
        self.cursor().executescript(script)
        raise AssertionError
