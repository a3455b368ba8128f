"""The connection that handlers get as `ctx.db`: a real one that cannot commit Restante's transaction.

The usual ways are refused by name. Any other COMMIT fails, because it has to run a held cursor that divides by zero.
And the session is read-only outside Restante's transactions, so nothing is written after one has ended.
"""

import re
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from restante.connectors.guard import Guarded, TransactionGone, refuse

SAVEPOINT = "restante_call"
BEGIN = "BEGIN READ WRITE; DECLARE restante_guard CURSOR WITH HOLD FOR SELECT 1 / (random() * 0)::int"
COMMIT = "CLOSE restante_guard; COMMIT"
_ENDING = re.compile(r"\s*(commit|end|abort|begin|start\s+transaction|rollback(?!\s+to\b))\b", re.IGNORECASE)


class GuardedCursor(psycopg.Cursor[Any]):
    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        if isinstance(query, str) and _ENDING.match(query):
            refuse(query.strip()[:40])
        if self.connection.pgconn.transaction_status == TransactionStatus.IDLE:
            raise TransactionGone
        return super().execute(query, params, **options)


class GuardedConnection(Guarded, psycopg.Connection[Any]):
    def wait(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(*arguments, **options)
        except psycopg.Error as error:
            self.last_error = error
            raise
