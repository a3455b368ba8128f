"""A replication connection, over which the server streams what a slot has decoded."""

import os
import select
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from struct import Struct
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from restante.connectors.sql.postgres import raw_text
from restante.connectors.sql.postgres.connection import connect, first_line, settle_for_good
from restante.topology.databases import Database
from restante.topology.errors import Unavailable

# A server that shuts down waits for its streams, and for one that nobody reads until this time is up.
_SETTINGS = {"wal_sender_timeout": "15s"}
_STATUS_SECONDS = 2.0
_BUSY_SECONDS = 3.0  # in which the server notices that the slot's last reader was killed
_IN_USE = "55006"
_EPOCH = 946_684_800  # the server's, in Unix time
_WINDOW_BYTES, _NEAR_MICROSECONDS = 65_536, 1000  # which still let 65 MB a second through
_status = Struct(">cQQQq?").pack
_shortest_round_trip = Struct("=148xI")  # tcpi_min_rtt


class StreamLost(Unavailable):
    def __init__(self, database: Database, reason: str, code: str | None) -> None:
        super().__init__(f"The log of {database} cannot be read: {reason}")
        self.code = code


@contextmanager
def losing(database: Database) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise StreamLost(database, first_line(error), error.sqlstate) from None


def failure(database: Database, result: PGresult | None) -> StreamLost:
    fields = (DiagnosticField.MESSAGE_PRIMARY, DiagnosticField.SQLSTATE)
    reason, code = (((result and result.error_field(field)) or b"").decode(errors="replace") for field in fields)
    return StreamLost(database, reason or "the server has ended the stream", code)


def is_readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * max(seconds, 0)))


def _narrow_window(descriptor: int) -> None:
    """The server sends each row as a packet, which is a quarter of what the stream costs it. Behind a window that is
    full, rows join into a few large packets. Over a longer way the window would limit the rate, so there it stays."""
    with socket.socket(fileno=os.dup(descriptor)) as own:
        if sys.platform == "linux" and own.family != socket.AF_UNIX:
            (microseconds,) = _shortest_round_trip.unpack(
                own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _shortest_round_trip.size)
            )
            if microseconds < _NEAR_MICROSECONDS:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _WINDOW_BYTES)


class Stream:
    """It begins at `lsn`, or where the slot has been confirmed if that is later. Its methods belong inside `losing`."""

    def __init__(self, database: Database, slot: str, publication: str, lsn: int) -> None:
        self._database = database
        self._connection: psycopg.Connection[Any] = connect(database, psycopg.Connection, replication="database")
        self._pgconn = self._connection.pgconn
        self.receive = self._pgconn.get_copy_data
        self.descriptor = self._pgconn.socket
        self._reported_at = time.monotonic()
        try:
            encoding, self.codec = raw_text.adopt(self._connection)
            settle_for_good(self._connection, database, {**_SETTINGS, "client_encoding": encoding})
            _narrow_window(self.descriptor)
            self._start(slot, publication, lsn)
        except BaseException:
            self.close()
            raise

    def _start(self, slot: str, publication: str, lsn: int) -> None:
        options = f"proto_version '1', publication_names '{publication}', messages 'true'"
        command = f"START_REPLICATION SLOT {slot} LOGICAL {lsn >> 32:X}/{lsn % 2**32:X} ({options})".encode()
        deadline = time.monotonic() + _BUSY_SECONDS
        while (result := self._pgconn.exec_(command)).status != ExecStatus.COPY_BOTH:
            if (error := failure(self._database, result)).code != _IN_USE or time.monotonic() > deadline:
                raise error
            time.sleep(0.02)

    def wait(self, seconds: float) -> bytes:
        """The next message, or none if it does not come in that time."""
        deadline = time.monotonic() + seconds
        while True:  # it reads before it waits, since TLS may hold bytes that the socket no longer shows
            length, view = self.receive(1)
            if not length:
                self._pgconn.consume_input()
                length, view = self.receive(1)
            if length < 0:
                raise failure(self._database, self._pgconn.get_result())
            if length or not is_readable(self.descriptor, deadline - time.monotonic()):
                return bytes(view)

    @property
    def is_report_due(self) -> bool:
        return time.monotonic() > self._reported_at + _STATUS_SECONDS

    def report(self, received: int, stored: int = 0, *, asks: bool = False) -> None:
        """Only `stored` moves the slot. Without it, a server that shuts down is content with `received`."""
        self._pgconn.put_copy_data(_status(b"r", received, stored, 0, int((time.time() - _EPOCH) * 1e6), asks))
        self._pgconn.flush()
        self._reported_at = time.monotonic()

    def close(self) -> None:
        self._connection.close()
