"""Opens PostgreSQL connections whose values have one spelling, and tells outages from other errors."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from restante.topology.databases import Database, quote
from restante.topology.errors import Unavailable

C = TypeVar("C", bound=psycopg.Connection[Any])
SPELLING = {"DateStyle": "ISO, MDY", "IntervalStyle": "iso_8601", "extra_float_digits": "3", "bytea_output": "hex"}
_SETTINGS = {
    **SPELLING,
    "TimeZone": "UTC",
    "lock_timeout": "10s",  # a table that somebody has locked is an outage, and not a worker that hangs
    # So that the server ends the transaction of a client whose machine has gone.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
_OPTIONS = {"connect_timeout": 5, "application_name": "restante", "keepalives_idle": 10, "tcp_user_timeout": 20_000}
# A lost connection, a lack of resources, a shutdown, the server's own files, a standby, and a lock.
_OUTAGES = ("08", "53", "57P", "58", "25006", "55P03")


class Locked(Unavailable):
    """Another transaction held a lock for longer than this one may wait."""


def connect(database: Database, factory: type[C], **settings: str) -> C:
    options: Any = {**_OPTIONS, **conninfo_to_dict(database.location), "client_encoding": "UTF8"}
    connection = factory.connect(autocommit=True, **options)
    path = {"search_path": f"{quote(database.schema)}, public"} if database.schema else {}
    wanted = {**_SETTINGS, **path, **settings}
    try:
        each = "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS wanted (name, value)"
        run(connection, each, [list(wanted), list(wanted.values())])
        durable = "SELECT set_config('synchronous_commit', 'on', false)"
        run(connection, f"{durable} WHERE current_setting('synchronous_commit') = 'off'")
    except BaseException:
        psycopg.Connection.close(connection)
        raise
    return connection


def run(connection: psycopg.Connection[Any], sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
    """Parameters are $1, $2 and so on, so a % in a name means nothing."""
    cursor = psycopg.RawCursor(connection, row_factory=psycopg.rows.tuple_row)
    cursor.execute(sql, parameters or None, prepare=False)
    return cursor.fetchall() if cursor.rownumber is not None else []


def is_outage(error: psycopg.Error) -> bool:
    return error.sqlstate.startswith(_OUTAGES) if error.sqlstate else isinstance(error, psycopg.OperationalError)


def is_wrong_url(error: psycopg.Error) -> bool:
    """For a failed connection, of which libpq gives only the text."""
    refusal = r'authentication failed|no password supplied|pg_hba\.conf|" does not exist|permission denied|invalid'
    return not isinstance(error, psycopg.OperationalError) or bool(re.search(refusal, str(error)))


def first_line(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split("\n")[0].split())


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
