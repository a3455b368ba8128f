"""The connection that handlers get as `ctx.db`: a real one that cannot commit Restante's transaction.

The usual ways are refused by name. Any other COMMIT fails, because it has to run a held cursor that divides by zero.
And the session is read-only outside Restante's transactions, so nothing is written after one has ended.
"""

import re
from typing import Any

import psycopg
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.sql import Composable

from restante.connectors.guard import Guarded, TransactionGone, refuse
from restante.connectors.postgres.connection import literal, run

SAVEPOINT = "restante_call"
BEGIN = "BEGIN READ WRITE; DECLARE restante_guard CURSOR WITH HOLD FOR SELECT 1 / (random() * 0)::int"
COMMIT = "CLOSE restante_guard; COMMIT"
_ENDING = re.compile(r"\s*(commit|end|abort|begin|start\s+transaction|rollback(?!\s+to\b))\b", re.IGNORECASE)
# In lower case. A false match costs only time.
_CONSTRAINTS = re.compile(r"set\s+constraints\b")
_SETTING = re.compile(r"set_config|(?:^|;)\s*set\s|set\s+(?:local|session)\s")
_TEMPORARY = re.compile(r"(?:create|into|local|global|replace)\s+temp(?:orary)?\s|pg_temp\.")
_HAS_DEFERRED_TRIGGERS = "SELECT FROM pg_trigger WHERE tginitdeferred AND NOT tgisinternal LIMIT 1"


class GuardedCursor(psycopg.Cursor[Any]):
    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        connection: GuardedConnection = self.connection  # type: ignore[assignment]
        text = query if isinstance(query, str) else _spelled(query, connection)
        if _ENDING.match(text):
            refuse(text.strip()[:40])
        if connection.pgconn.transaction_status == TransactionStatus.IDLE:
            raise TransactionGone
        connection.notice(text.lower())
        return super().execute(query, params, **options)


def _spelled(query: Any, connection: psycopg.Connection[Any]) -> str:
    if isinstance(query, Composable):
        return query.as_string(connection)
    return query.decode(errors="replace") if isinstance(query, bytes) else str(query)


class GuardedConnection(Guarded, psycopg.Connection[Any]):
    adjustable = frozenset({"row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold"})
    resetting = ""  # statements that bring back the role and every setting
    closing_statements: frozenset[str] = frozenset()  # to run when the call has succeeded
    _has_deferred_triggers = False

    def keep_as_is(self) -> None:
        self.cursor_factory = GuardedCursor
        own = run(self, "SELECT name, setting FROM pg_settings WHERE source = 'session'")
        # A path is a list of quoted names already.
        again = [f"SET {name} = {value if name == 'search_path' else literal(value)}; " for name, value in own]
        self.resetting = f"RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; {''.join(again)}"
        self._has_deferred_triggers = bool(run(self, _HAS_DEFERRED_TRIGGERS))
        super().keep_as_is()

    def notice(self, statement: str) -> None:
        """Looks for what `resetting` does not cover."""
        if "constraints" in statement and _CONSTRAINTS.search(statement):
            self.is_spent = True  # no statement gives each constraint its own mode back
        if self._has_deferred_triggers and _SETTING.search(statement):
            self.is_spent = True  # the triggers have to see this call's settings, which the commit will not have
            self.closing_statements |= {"SET CONSTRAINTS ALL IMMEDIATE"}
        if "temp" in statement and _TEMPORARY.search(statement):
            self.closing_statements |= {"DISCARD TEMP"}

    def control(self, statements: str) -> None:
        """Restante's own, around a call. They return no rows, and without a cursor they take a third of the time."""
        result = self.pgconn.exec_(statements.encode())
        if result.status != ExecStatus.COMMAND_OK:
            self.last_error = error_from_result(result)
            raise self.last_error

    def wait(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(*arguments, **options)
        except psycopg.Error as error:
            self.last_error = error
            raise
