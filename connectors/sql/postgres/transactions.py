"""A receiver's connection to PostgreSQL: its transactions, a savepoint for each call, and its receipts."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.sql.guard import TransactionGone
from restante.connectors.sql.postgres import guard
from restante.connectors.sql.postgres.column_types import TYPES
from restante.connectors.sql.postgres.connection import connect, is_outage, no_timeouts, run, settle_in
from restante.connectors.sql.postgres.guard import SAVEPOINT, GuardedConnection
from restante.connectors.sql.postgres.reflection import reflect
from restante.connectors.sql.postgres.scope import Scope
from restante.connectors.sql.schema import RECEIPTS, Table
from restante.connectors.sql.target import SqlTarget
from restante.connectors.sql.target_base import EngineSettings
from restante.runtime.ports.target import Fault, ReceiptKey
from restante.topology.databases import quote
from restante.topology.errors import Unavailable
from restante.topology.receivers import Receiver

_FAULTS = {
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "55P03": Fault.LOCKED,
    "23503": Fault.REFERENCE,
    "23001": Fault.REFERENCE,
    "23505": Fault.UNIQUE,
    "23P01": Fault.UNIQUE,  # an exclusion constraint
    "57014": Fault.OTHER,  # cancelled; another attempt may do
}
_SAVEPOINTS = 60  # more than 64 subtransactions slow the whole server
_LOCKED_TABLES = """
SELECT FROM pg_locks JOIN pg_class ON oid = relation
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid()
AND relkind IN ('r', 'p') AND relpersistence <> 't'
AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') LIMIT 1"""


class PostgresTransactions(SqlTarget):
    types = TYPES
    engine = EngineSettings("postgresql+psycopg://", {"use_native_hstore": False})

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._schema = ""
        self._settings = self._resetting = ""  # statements: after BEGIN, and after a call
        self._local: dict[str, str] = {}  # settings that a framework needs in each transaction
        self._has_receipts = False
        self._savepoints = 0
        # These two go with the next statement of Restante's own, to save round trips.
        self._after_call = ""
        self._wait_limit = ""

    def _run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return run(self.db, sql, parameters)

    def _connect(self, *, for_writing: bool) -> None:
        try:
            if self.db is None or self.db.closed:
                self._disconnect()
                self.db = self._open()
                self._settle_in()
            if for_writing and not self._has_receipts:
                self._create_receipts()
        except psycopg.Error as error:
            self._disconnect()
            self._connect_error = error
            raise
        self._savepoints, self._after_call, self._wait_limit = 0, "", ""
        self.db.is_spent, self.db.closing_statements = False, frozenset()

    def _open(self) -> GuardedConnection:
        return connect(self.database, GuardedConnection)

    def _settle_in(self) -> None:
        is_sync, has_handlers = any(each.mirror for each in self.receiver.tables.values()), bool(self.receiver.handlers)
        # A foreign key's check keeps its plan, and would go on scanning a small table that a cut has made large.
        planning = {"enable_seqscan": "off", "jit": "off"}
        local = {"row_security": "off", **planning, **no_timeouts(self.db)} if is_sync else self._local
        settings = settle_in(
            self.db, self.database, local, {"default_transaction_read_only": "on"} if has_handlers else {}
        )
        if not settings.session:
            self.db.prepare_threshold = None  # a prepared statement would stay with the pooler's connection
        # Any function or trigger may change a setting, so all are reset after every call, whatever its text.
        self._settings = settings.local
        resetting = guard.RESET + settings.session + self.db.projects_settings + settings.local
        self._resetting = resetting if has_handlers or settings.session else ""
        self._schema = self.database.schema or self._run("SELECT current_schema()")[0][0] or "public"
        self.db.keep_as_is()

    def _finds_receipts(self) -> bool:
        query = "SELECT FROM pg_tables WHERE (schemaname, tablename) = ($1::text, $2::text)"
        return bool(self._run(query, [self._schema, RECEIPTS]))

    def _create_receipts(self) -> None:
        if not self._finds_receipts():
            self._run(
                f"BEGIN READ WRITE; {self._settings}SELECT pg_advisory_xact_lock(hashtext('{RECEIPTS}')); "
                f"CREATE TABLE IF NOT EXISTS {self._receipts} (ledger text, receiver text, slot int, "
                "serial bigint NOT NULL, reports bytea NOT NULL, PRIMARY KEY (ledger, receiver, slot)); COMMIT"
            )
        self._has_receipts = True

    @property
    def _receipts(self) -> str:
        return f"{quote(self._schema)}.{RECEIPTS}"

    def _disconnect(self) -> None:
        if self.db is not None:
            psycopg.Connection.close(self.db)
        self.db, self._has_receipts = None, False
        self.forget_schema()

    def close(self) -> None:
        self._disconnect()

    def begin(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._connect(for_writing=True)
        self._run(guard.begin(self.db.isolation_level) + self._settings)
        if self.receiver.handlers:
            self.db.look_at_functions()

    def begin_reading(self) -> None:
        self._connect(for_writing=False)
        self._run(f"BEGIN READ ONLY; {self._settings}")

    def commit(self) -> None:
        self._end_call()
        self._run(guard.COMMIT)  # deferred checks may take long, and only this way hears signals meanwhile

    def rollback(self) -> None:
        try:
            if self.db is not None:
                self.db.wipe_traces()
            if self.is_intact():
                self._run("ROLLBACK")
        except psycopg.Error:
            psycopg.Connection.close(self.db)

    def limit_waits(self, seconds: float) -> None:
        self._wait_limit = f"SET LOCAL lock_timeout = {math.ceil(seconds * 1000)}; "

    def _end_call(self, following: str = "") -> None:
        if self._after_call or following:
            statements, self._after_call = self._after_call + self._wait_limit + following, ""
            self.db.control(statements)

    def savepoint(self) -> None:
        self._end_call(f"SAVEPOINT {SAVEPOINT}")
        self._savepoints, self._after_call = self._savepoints + 1, f"RELEASE {SAVEPOINT}; {self._resetting}"

    def release(self) -> None:
        if not self.is_intact():
            raise TransactionGone
        if self.db.pgconn.transaction_status == TransactionStatus.INERROR:
            raise self.db.last_error  # the handler caught it, but PostgreSQL has dropped the call's writes
        self.db.wipe_traces()
        self.db.notice(self.db.function_traces)
        if self.db.has_cursors:  # after the release, or a failure until then would take the new guard with it
            self._after_call, self.db.has_cursors = self._after_call + guard.CLOSE_CURSORS, False
        if self.db.closing_statements:
            self._run("; ".join(sorted(self.db.closing_statements, reverse=True)))  # triggers, then their tables
            self.db.closing_statements = frozenset()

    def undo(self) -> None:
        self.db.wipe_traces()
        self._run(f"ROLLBACK TO {SAVEPOINT}")
        self.db.is_spent, self.db.closing_statements = False, frozenset()

    def async_db(self) -> AbstractAsyncContextManager[Any]:
        from restante.connectors.sql.postgres.async_guard import async_connection

        return async_connection(self.db)

    def is_intact(self) -> bool:
        open_states = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
        return self.db is not None and self.db.pgconn.transaction_status in open_states

    def is_full(self) -> bool:
        return self._savepoints >= _SAVEPOINTS or self.db.is_spent

    def is_table_locked(self) -> bool:
        # The error names no lock. But one that comes from a wait for a row has a context, which a table's lacks.
        return not self.db.last_error.diag.context and bool(self._run(_LOCKED_TABLES))

    def own_fault(self, error: BaseException) -> Fault | None:
        if self.db is None or not isinstance(error, psycopg.Error):
            return None
        if self.db.closed:
            return Fault.OUTAGE
        if error is not self.db.last_error:
            return None
        # Outside the transaction the session is read-only by design, which is no sign of a standby.
        is_away = is_outage(error) and (self.is_intact() or error.sqlstate != "25006")
        return _FAULTS.get(error.sqlstate or "", Fault.OUTAGE if is_away else Fault.REFUSED)

    def lock_receipt(self, key: ReceiptKey) -> tuple[int, bytes]:
        self._has_receipts = False  # should this fail, the table may have been dropped
        ((serial, reports),) = self._run(
            f"INSERT INTO {self._receipts} AS own VALUES ($1, $2, $3, 0, '') ON CONFLICT (ledger, receiver, slot) "
            "DO UPDATE SET serial = own.serial RETURNING serial, reports",
            key,
        )
        self._has_receipts = True
        return serial, reports

    def read_receipts(self, ledger: str, receiver: str) -> dict[int, tuple[int, bytes]]:
        if self._run("SELECT pg_is_in_recovery()") == [(True,)]:
            raise Unavailable(f"{self.database} is a standby, whose receipts may lag.")
        if not self._finds_receipts():
            return {}
        query = f"SELECT slot, serial, reports FROM {self._receipts} WHERE (ledger, receiver) = ($1, $2)"
        return {slot: (serial, reports) for slot, serial, reports in self._run(query, [ledger, receiver])}

    def write_receipt(self, key: ReceiptKey, serial: int, reports: bytes) -> None:
        self._end_call()
        update = f"UPDATE {self._receipts} SET serial = $4, reports = $5 WHERE (ledger, receiver, slot) = ($1, $2, $3)"
        self._run(update, [*key, serial, reports])

    def reflect(self) -> dict[str, Table]:
        return reflect(self._run, Scope("public", is_all=True) if self.database.all_schemas else Scope(self._schema))
