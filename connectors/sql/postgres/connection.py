"""Opens PostgreSQL connections whose values have one spelling, and tells outages from other errors.

Behind a pooler the next transaction on a connection is somebody else's. So settings last for one transaction, except
on a connection that is known to be direct.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from restante.connectors.sql.postgres.quoting import literal
from restante.topology.databases import Database, quote

C = TypeVar("C", bound=psycopg.Connection[Any])
SPELLING = {"DateStyle": "ISO, MDY", "IntervalStyle": "iso_8601", "extra_float_digits": "3", "bytea_output": "hex"}
_SETTINGS = {
    **SPELLING,
    "TimeZone": "UTC",
    "client_encoding": "UTF8",
    "lock_timeout": "10s",  # a table that somebody has locked is an outage, and not a worker that hangs
}
_IF_DIRECT = {
    "idle_session_timeout": "0",
    # So that the server ends the transaction of a client whose machine has gone.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
OPTIONS = {"connect_timeout": 5, "application_name": "restante", "keepalives_idle": 10, "tcp_user_timeout": 20_000}
# A lost connection, a lack of resources, a shutdown, the server's own files, a standby, and a lock.
_OUTAGES = ("08", "53", "57P", "58", "25006", "55P03")


class Settings(NamedTuple):
    """Statements, each with its semicolon."""

    local: str  # to follow each BEGIN
    session: str  # that were run once; none behind a pooler


def connect(database: Database, factory: type[C], **more: str) -> C:
    options: Any = {**OPTIONS, **conninfo_to_dict(database.location), "client_encoding": "UTF8", **more}
    return factory.connect(autocommit=True, **options)


def settle_in(
    connection: psycopg.Connection[Any], database: Database, local: Mapping[str, str], if_direct: Mapping[str, str]
) -> Settings:
    ((pid, durability),) = run(connection, "SELECT pg_backend_pid(), current_setting('synchronous_commit')")
    wanted = {**_SETTINGS, **({"synchronous_commit": "on"} if durability == "off" else {}), **local}
    each_time = "".join(f"SET LOCAL {name} = {literal(value)}; " for name, value in wanted.items())
    if database.schema:
        each_time += f"SET LOCAL search_path = {quote(database.schema)}, public; "
    once = ""
    if pid == connection.info.backend_pid:  # a pooler gives out an id of its own, by which it routes cancellations
        once = "".join(f"SET {name} = {literal(value)}; " for name, value in {**_IF_DIRECT, **if_direct}.items())
        run(connection, once)
    return Settings(each_time, once)


def settle_for_good(connection: psycopg.Connection[Any], database: Database, settings: Mapping[str, str]) -> None:
    """For a direct connection that is used outside transactions."""
    settle_in(connection, database, {}, {**_SETTINGS, **no_timeouts(connection), **settings})


def no_timeouts(connection: psycopg.Connection[Any]) -> dict[str, str]:
    """Settings for a copy, which a server's limits for applications would end."""
    newer = ["transaction_timeout"] * (connection.info.server_version >= 170000)
    return dict.fromkeys(["statement_timeout", "idle_in_transaction_session_timeout", *newer], "0")


def run(connection: psycopg.Connection[Any], sql: str | bytes, parameters: Sequence[Any] = ()) -> list[Any]:
    """The rows of the last statement. Parameters are $1, $2 and so on, so a % in a name means nothing."""
    cursor = psycopg.RawCursor(connection, row_factory=psycopg.rows.tuple_row)
    cursor.execute(sql, parameters or None, prepare=False)
    while cursor.nextset():
        pass
    return cursor.fetchall() if cursor.rownumber is not None else []


def is_outage(error: psycopg.Error) -> bool:
    return error.sqlstate.startswith(_OUTAGES) if error.sqlstate else isinstance(error, psycopg.OperationalError)


def is_dropped_meanwhile(error: psycopg.Error) -> bool:
    """Whether the snapshot shows an object that has gone since. The code is that of any internal error, so only the
    text tells."""
    return error.sqlstate == "XX000" and first_line(error).startswith(("cache lookup", "could not open relation"))


def is_wrong_url(error: psycopg.Error) -> bool:
    """Whether trying to connect again is pointless. libpq gives no code for a failed connection, only the text."""
    refusal = r'authentication failed|no password supplied|pg_hba\.conf|" does not exist|permission denied|invalid'
    return not isinstance(error, psycopg.OperationalError) or bool(re.search(refusal, str(error)))


def first_line(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split("\n")[0].split())
