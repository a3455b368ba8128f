"""Passes rows from one PostgreSQL server to another without decoding them."""

from collections.abc import Iterable, Iterator
from typing import Any

import psycopg

from restante.connectors.sql.schema import Column

_CHUNK_BYTES = 2**17
# Their binary form means the same on every server. That of others may hold an oid, or be missing.
_BINARY_TYPES = frozenset(
    [
        "bool",
        "int2",
        "int4",
        "int8",
        "float4",
        "float8",
        "numeric",
        "text",
        "varchar",
        "bpchar",
        "bytea",
        "uuid",
        "date",
        "time",
        "timetz",
        "timestamp",
        "timestamptz",
        "interval",
        "json",
        "jsonb",
        "inet",
        "cidr",
        "macaddr",
    ]
)


def copy_format(columns: Iterable[Column]) -> str:
    """The options of a COPY of these columns, which have the same types at both ends."""
    is_binary = all(column.base.removeprefix("_") in _BINARY_TYPES and _is_plain(column) for column in columns)
    return "(FORMAT binary)" if is_binary else "(FORMAT text)"


def _is_plain(column: Column) -> bool:
    """A user's own type may have the name of a built-in one, in another schema."""
    return "." not in column.cast


def copied_out(connection: psycopg.Connection[Any], statement: str) -> Iterator[bytearray]:
    """What a COPY TO STDOUT gives, in chunks. The connection has to be closed if they are not all taken."""
    pgconn, chunk = connection.pgconn, bytearray()
    result = pgconn.exec_(statement.encode())
    if result.status == psycopg.pq.ExecStatus.COPY_OUT:
        take = pgconn.get_copy_data  # psycopg's own Copy takes several times as long for each row
        while (row := take(0))[0] > 0:
            chunk += row[1]
            if len(chunk) >= _CHUNK_BYTES:
                yield chunk
                chunk = bytearray()
        result, *_ = iter(pgconn.get_result, None)
    if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
        raise psycopg.errors.error_from_result(result)
    yield chunk


def start_copy(connection: psycopg.Connection[Any], statement: str, chunks: Iterable[bytearray]) -> None:
    """Sends a COPY FROM STDIN, and does not wait for its checks. Unless it raises, `finish_copy` has to come next."""
    pgconn = connection.pgconn
    if (result := pgconn.exec_(statement.encode())).status != psycopg.pq.ExecStatus.COPY_IN:
        raise psycopg.errors.error_from_result(result)
    pgconn.nonblocking = 0
    try:
        for chunk in chunks:
            pgconn.put_copy_data(chunk)
        pgconn.put_copy_end()
        pgconn.nonblocking = 1
    except BaseException:
        psycopg.Connection.close(connection)
        raise


def finish_copy(connection: psycopg.Connection[Any]) -> int:
    result, *_ = iter(connection.pgconn.get_result, None)
    if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
        raise psycopg.errors.error_from_result(result)
    return result.command_tuples or 0
