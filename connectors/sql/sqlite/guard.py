"""The connection that handlers get as `ctx.db`: a real one that refuses to end Restante's transaction."""

import sqlite3
from functools import partial
from typing import Any, NoReturn

from restante.connectors.sql.guard import Guarded, TransactionGone, refuse
from restante.topology.databases import quote

_new_cursor = sqlite3.Connection.cursor
# Pragmas that belong to the connection, can be set in a transaction, and change what later statements do.
_SETTINGS = (
    *("automatic_index", "busy_timeout", "cache_size", "case_sensitive_like", "count_changes", "full_column_names"),
    *("fullfsync", "ignore_check_constraints", "legacy_alter_table", "locking_mode", "max_page_count", "query_only"),
    *("read_uncommitted", "recursive_triggers", "reverse_unordered_selects", "secure_delete", "short_column_names"),
    *("trusted_schema", "wal_autocheckpoint", "writable_schema"),
)
_TEMPORARY = {sqlite3.SQLITE_CREATE_TEMP_TABLE, sqlite3.SQLITE_CREATE_TEMP_TRIGGER, sqlite3.SQLITE_CREATE_TEMP_VIEW}


def _watched(method: Any) -> Any:
    def call(self: "GuardedCursor", sql: str, parameters: Any = (), /) -> Any:
        connection = self.connection
        # INSERT OR ROLLBACK ends a transaction behind the authorizer's back, and later writes would autocommit.
        if not connection.in_transaction and connection.is_set_up:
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
    connection: "GuardedConnection"
    execute = _watched(sqlite3.Cursor.execute)
    executemany = _watched(sqlite3.Cursor.executemany)

    def executescript(self, script: str, /) -> NoReturn:
        refuse("executescript(), which commits first,")


class GuardedConnection(Guarded, sqlite3.Connection):
    adjustable = frozenset({"row_factory", "text_factory", "isolation_level"})
    has_temporary_objects = False
    is_set_up = False
    _trusted = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._own = super().cursor()
        self._settings: dict[str, Any] = {}

    def keep_as_is(self) -> None:
        for name in (*_SETTINGS, "journal_mode"):
            (self._settings[name],) = self._own.execute(f"PRAGMA {name}").fetchone() or [0]  # one cannot be read
        self.set_authorizer(self._authorize)
        self.is_set_up = True
        super().keep_as_is()

    def _authorize(self, action: int, name: str | None, value: str | None, *_: object) -> int:
        """Sees a statement when it is compiled. One that sets a pragma, or changes the schema, always is."""
        if self._trusted:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_PRAGMA and name and value is not None:
            return self._authorize_pragma(name.lower(), value.lower())
        if action in _TEMPORARY:
            self.has_temporary_objects = True
        return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK

    def _authorize_pragma(self, name: str, value: str) -> int:
        if name == "journal_mode" and value != self._settings[name]:
            return sqlite3.SQLITE_DENY  # without its journal a transaction is not atomic
        if name == "defer_foreign_keys":
            self.is_spent = True  # switching it off would forget the violations so far
        elif name in _SETTINGS:
            self.traces[name] = partial(self.control, f"PRAGMA {name} = {self._settings[name]}")
        return sqlite3.SQLITE_OK

    def set_authorizer(self, authorizer_callback: Any) -> None:
        self.traces["authorizer"] = partial(super().set_authorizer, self._authorize)
        super().set_authorizer(authorizer_callback)

    def set_trace_callback(self, trace_callback: Any) -> None:
        self.traces["trace"] = partial(super().set_trace_callback, None)
        super().set_trace_callback(trace_callback)

    def set_progress_handler(self, progress_handler: Any, n: int) -> None:
        self.traces["progress"] = partial(super().set_progress_handler, None, 0)
        super().set_progress_handler(progress_handler, n)

    def drop_temporary_objects(self) -> None:
        listing = "SELECT type, name FROM sqlite_temp_master WHERE type <> 'index' AND name NOT GLOB 'sqlite_*'"
        for kind, name in self._own.execute(listing).fetchall():
            self.run(f"DROP {kind} IF EXISTS temp.{quote(name)}")
        self.has_temporary_objects = False

    def control(self, statement: str) -> None:
        """Restante's own BEGIN, COMMIT, ROLLBACK or PRAGMA."""
        self._trusted = True
        try:
            # The authorizer sees only statements that are not cached. The comment keeps a handler's from matching.
            self.run(f"{statement} -- restante")
            self._own.fetchall()  # a pragma may answer, and stays open until that is read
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
