"""The connection that handlers get as `ctx.db`: a real one that cannot commit Restante's transaction.

The usual ways are refused by name. Any other COMMIT fails, because it has to run a held cursor that divides by zero.
And a session of its own is read-only outside Restante's transactions, so nothing is written after one has ended.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

import psycopg
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.sql import Composable

from restante.connectors.sql.guard import Guarded, TransactionGone, refuse
from restante.connectors.sql.postgres.connection import run
from restante.connectors.sql.schema import OWN_PREFIX

SAVEPOINT = "restante_call"
_GUARD = "DECLARE restante_guard CURSOR WITH HOLD FOR SELECT 1 / (random() * 0)::int"
RESET = "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; "
CLOSE_CURSORS = f"CLOSE ALL; {_GUARD}; "
COMMIT = "CLOSE restante_guard; COMMIT"
_CANCEL_SECONDS = 0.5
_ENDING = re.compile(r"\s*(commit|end|abort|begin|start\s+transaction|rollback(?!\s+to\b))\b", re.IGNORECASE)
# In lower case. A false match costs only time.
_CONSTRAINTS = re.compile(r"\bset\b[^;]{0,80}\bconstraints\b")
_SETTING = re.compile(r"set_config|(?:^|;|\$|\bbegin|\bthen|\belse)\s*set\s|set\s+(?:local|session)\s")
_TEMPORARY = re.compile(r"(?:create|into|local|global|replace)\s+temp(?:orary)?\s|pg_temp\.")
_CURSOR = re.compile(r"\bopen\s+\S+\s*(?:;|\(|for\b|no\b|scroll\b)|\bdeclare\s[^;]*\bcursor\b")
_USERS_FUNCTIONS = "FROM pg_proc WHERE oid >= 16384"
_CATALOGUE = f"""
SELECT count(*), sum(xmin::text::bigint), EXISTS (SELECT FROM pg_trigger WHERE tginitdeferred AND NOT tgisinternal)
{_USERS_FUNCTIONS}"""
_BODIES = f"SELECT lower(pg_get_functiondef(oid)) {_USERS_FUNCTIONS} AND prokind <> 'a' AND proname !~ '^{OWN_PREFIX}'"


def begin(isolation: psycopg.IsolationLevel | None) -> str:
    level = f" ISOLATION LEVEL {isolation.name.replace('_', ' ')}" if isolation else ""
    return f"BEGIN{level} READ WRITE; {_GUARD}; "


class Traces(Flag):
    """What a statement may leave that RESET does not cover."""

    CONSTRAINTS = auto()
    SETTING = auto()
    TEMPORARY = auto()
    CURSOR = auto()


_NO_TRACES = Traces(0)


def traces_of(statement: str) -> Traces:
    found = _NO_TRACES
    if "constraints" in statement and _CONSTRAINTS.search(statement):
        found |= Traces.CONSTRAINTS
    if "set" in statement and _SETTING.search(statement):
        found |= Traces.SETTING
    if "temp" in statement and _TEMPORARY.search(statement):
        found |= Traces.TEMPORARY
    if ("open" in statement or "cursor" in statement) and _CURSOR.search(statement):
        found |= Traces.CURSOR
    return found


class GuardedCursor(psycopg.Cursor[Any]):
    def _checked(self, query: Any) -> Any:
        connection = self.connection
        assert isinstance(connection, GuardedConnection)
        return connection.checked(query)

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        return super().execute(self._checked(query), params, **options)

    def executemany(self, query: Any, params_seq: Any, **options: Any) -> Any:
        return super().executemany(self._checked(query), params_seq, **options)

    def stream(self, query: Any, params: Any = None, **options: Any) -> Any:
        return super().stream(self._checked(query), params, **options)


def _spelled(query: Any, connection: psycopg.Connection[Any]) -> str:
    if isinstance(query, Composable):
        return query.as_string(connection)
    return query.decode(errors="replace") if isinstance(query, bytes) else str(query)


class GuardedConnection(Guarded, psycopg.Connection[Any]):
    adjustable = frozenset({"row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold"})
    closing_statements: frozenset[str] = frozenset()  # to run when the call has succeeded
    has_cursors = False  # a call may have left one open
    _has_deferred_triggers = False
    _catalogue: object = None
    function_traces = _NO_TRACES
    guarded_cursor: type[GuardedCursor] = GuardedCursor
    projects_settings = ""  # statements with which a framework has set the connection up, to follow each RESET

    def keep_as_is(self) -> None:
        self.cursor_factory = self.guarded_cursor
        super().keep_as_is()

    def checked(self, query: Any) -> Any:
        """For each statement of a call."""
        text = query if isinstance(query, str) else _spelled(query, self)
        if _ENDING.match(text):
            refuse(text.strip()[:40])
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            raise TransactionGone
        self.notice(traces_of(text.lower()))
        return query

    def cancel_statement(self) -> bool:
        """Ends the statement that is running, or else closes the connection. Returns whether there was one."""
        if self.closed or not (
            self.pgconn.pipeline_status or self.pgconn.transaction_status == TransactionStatus.ACTIVE
        ):
            return False
        with suppress(psycopg.Error):
            self.cancel_safe(timeout=_CANCEL_SECONDS)
            while not self.pgconn.pipeline_status and (result := self.pgconn.get_result()):
                if result.status in (ExecStatus.COPY_IN, ExecStatus.COPY_OUT):
                    break
                if result.status == ExecStatus.FATAL_ERROR:
                    self.last_error = error_from_result(result)
        if self.pgconn.pipeline_status or self.pgconn.transaction_status == TransactionStatus.ACTIVE:
            psycopg.Connection.close(self)
        return True

    def look_at_functions(self) -> None:
        """A call may run any stored function, if only through a trigger, so it counts as all of them."""
        ((*catalogue, self._has_deferred_triggers),) = run(self, _CATALOGUE)
        if catalogue != self._catalogue:
            self.function_traces = reduce(or_, (traces_of(body) for (body,) in run(self, _BODIES)), _NO_TRACES)
            self._catalogue = catalogue

    def notice(self, traces: Traces) -> None:
        if not traces:
            return
        if Traces.CONSTRAINTS in traces:
            self.is_spent = True  # no statement gives each constraint its own mode back
        if self._has_deferred_triggers and traces & (Traces.SETTING | Traces.TEMPORARY):
            self.is_spent = True  # the triggers have to see what this call has made, which the commit will not have
            self.closing_statements |= {"SET CONSTRAINTS ALL IMMEDIATE"}
        if Traces.TEMPORARY in traces:
            self.closing_statements |= {"DISCARD TEMP"}
        self.has_cursors |= Traces.CURSOR in traces

    def control(self, statements: str) -> None:
        """Runs Restante's own statements around a call. They return no rows, and are quicker without a cursor."""
        result = self.pgconn.exec_(statements.encode())
        if result.status != ExecStatus.COMMAND_OK:
            self.last_error = error_from_result(result)
            raise self.last_error

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """For Restante's own calls of libpq."""
        try:
            yield
        except psycopg.Error as error:
            self.last_error = error
            raise

    def wait(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(*arguments, **options)
        except psycopg.Error as error:
            self.last_error = error
            raise
