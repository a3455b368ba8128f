"""A replication slot, which keeps the server's log until a reader has confirmed it.

A slot counts only while its publication's comment has a token, which is written last and is new for each slot. So one
that is half made is never read, and a reader can tell a new slot from one that somebody else has moved.
"""

import secrets
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from msgspec.structs import replace
from psycopg.pq import ExecStatus

from restante.connectors.sql.postgres.connection import connect, settle_for_good
from restante.connectors.sql.postgres.own_publication import OwnPublication
from restante.connectors.sql.postgres.published_tables import Remarks
from restante.connectors.sql.postgres.reader import PostgresReader, Refused
from restante.connectors.sql.postgres.stream import failure, is_readable, losing
from restante.connectors.sql.reader import SqlReader
from restante.topology.errors import RestanteError

_LETTING_GO_SECONDS, _DROP_SECONDS = 1.0, 20.0
_IN_USE, _MISSING = "55006", "42704"


class SlotState(NamedTuple):
    stream: str  # empty unless the slot can be read
    confirmed: int
    end: int  # of the log
    retained_bytes: int | None  # None if there is no slot


class Slot:
    def __init__(self, reader: SqlReader, publication: str) -> None:
        self.reader = reader
        self.publication = OwnPublication(reader, publication)
        # Slots belong to the whole server, and two of its databases may have the same publication.
        ((database,),) = reader.run("SELECT oid FROM pg_database WHERE datname = current_database()")
        self.name = f"{publication}_{database}"
        self.codec = "utf-8"  # of the texts in its stream, once that has been opened
        self._beside = PostgresReader(reader.database, writable=True)  # for use while the reader is in a transaction
        self._making: psycopg.Connection[Any] | None = None
        self._horizon = ""  # an xid that was drawn when the slot had been made

    def state(self, *, is_fresh: bool = False) -> SlotState:
        """With `is_fresh`, it is not that of the reader's snapshot."""
        query = f"""
            SELECT ({self.publication.comment_query}), wal_status <> 'lost', confirmed_flush_lsn - '0/0',
                lsn - '0/0', CASE WHEN slot_name IS NOT NULL THEN coalesce(lsn - restart_lsn, 0) END
            FROM (SELECT CASE WHEN pg_is_in_recovery() THEN '0/0' ELSE pg_current_wal_insert_lsn() END) AS each (lsn)
            LEFT JOIN pg_replication_slots ON slot_name = '{self.name}'"""
        ((comment, is_whole, confirmed, end, retained),) = (self._beside if is_fresh else self.reader).run(query)
        token = Remarks.of(comment).slot
        stream = f"{self.publication.name} {token}" if token and is_whole and confirmed else ""
        return SlotState(stream, int(confirmed or 0), int(end), None if retained is None else int(retained))

    @property
    def is_being_made(self) -> bool:
        return bool(self._making or self._horizon)

    def provide(self, seconds: float) -> bool:
        """Returns whether it is ready. Making one waits for open transactions, and goes on until the next call."""
        deadline = time.monotonic() + seconds
        if not self.is_being_made:
            if self.state().stream:
                return True
            self._set_token("")
            self.drop()
            self._begin_making()
        if self._making and not self._is_made(self._making, deadline):
            return False
        # A transaction that has committed before the slot's start is not in its stream, and may not be visible yet.
        while not self.reader.run(f"SELECT pg_snapshot_xmin(pg_current_snapshot()) > '{self._horizon}'")[0][0]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        self._horizon = ""
        self._set_token(secrets.token_hex(8))
        return True

    def _set_token(self, token: str) -> None:
        with self.reader.writing():
            if (remarks := self.publication.remarks()).slot != token:
                self.reader.run(self.publication.remarking(replace(remarks, slot=token)))

    def _begin_making(self) -> None:
        database = self.reader.database
        with losing(database):
            connection = connect(database, psycopg.Connection)
            settle_for_good(connection, database, {"lock_timeout": "0"})
            command = f"SELECT pg_create_logical_replication_slot('{self.name}', 'pgoutput')"
            connection.pgconn.send_query(command.encode())
            connection.pgconn.flush()
        self._making = connection

    def _is_made(self, connection: psycopg.Connection[Any], deadline: float) -> bool:
        pgconn, database = connection.pgconn, self.reader.database
        try:
            with losing(database):
                while pgconn.is_busy():
                    if not is_readable(pgconn.socket, deadline - time.monotonic()):
                        return False
                    pgconn.consume_input()
                if not (result := pgconn.get_result()) or result.status != ExecStatus.TUPLES_OK:
                    raise failure(database, result)
        except BaseException:
            self.close()
            raise
        connection.close()
        self._making = None
        with self.reader.writing():
            ((self._horizon,),) = self.reader.run("SELECT pg_current_xact_id()::text")
        return True

    def flush(self, lsn: int) -> None:
        """Has the log flushed up to there, by a commit that waits for no standby and is no transaction in a stream."""
        self._beside.peek(
            "BEGIN READ WRITE; SET LOCAL synchronous_commit = local; "
            "SELECT pg_current_xact_id(), pg_logical_emit_message(false, 'restante', '') "
            f"WHERE pg_current_wal_flush_lsn() - '0/0' < {lsn}; COMMIT"
        )

    def drop(self) -> bool:
        """Returns whether there was one. It is taken from a reader that does not let go."""
        own, began = f"FROM pg_replication_slots WHERE slot_name = '{self.name}'", time.monotonic()
        while True:
            try:
                return bool(self._beside.peek(f"SELECT pg_drop_replication_slot(slot_name) {own}"))
            except Refused as error:
                if error.code not in (_IN_USE, _MISSING):
                    raise
                if time.monotonic() > began + _DROP_SECONDS:
                    raise RestanteError(f"{error} Stop the sync or cluster that reads it, and try again.") from None
            if time.monotonic() > began + _LETTING_GO_SECONDS:
                with suppress(Refused):  # it is another role's
                    self._beside.peek(f"SELECT pg_terminate_backend(active_pid) {own}")
            time.sleep(0.02)

    def close(self) -> None:
        if self._making:
            with suppress(psycopg.Error):  # or the server would go on, and leave a slot that nobody reads
                self._making.cancel_safe(timeout=5)
            self._making.close()
        self._making, self._horizon = None, ""
        self._beside.close()
