"""A publisher's own connections to its source's database, for calls that have no `db=`."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from restante.runtime.publishing.sql_connections import Connection, connection_of
from restante.runtime.publishing.sql_writer import CONNECT_SECONDS
from restante.topology.databases import SQLITE, Database
from restante.topology.errors import StoreError, UsageError

T = TypeVar("T")


class Unreachable(StoreError):
    """Its text is the driver's."""


class OwnConnections:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept = threading.local()

    @contextmanager
    def new(self) -> Iterator[Any]:
        """For a transaction, so that threads, forks and restarts of the server need no care."""
        with self._naming_errors(), closing(self._connect()) as own:
            yield own

    def read(self, query: Callable[[Connection], T]) -> T:
        """Each call of a publisher reads, so a connection to a server is kept."""
        if self._database.dialect == SQLITE:
            with self.new() as own:
                return query(connection_of(own, self._database))
        with self._naming_errors():
            kept: _Kept | None = getattr(self._kept, "connection", None)
            if kept and kept.process == os.getpid():
                try:
                    return query(connection_of(kept.own, self._database))
                except kept.own.OperationalError:  # the server may have been restarted
                    pass
            self._kept.connection = kept = _Kept(self._connect())
            return query(connection_of(kept.own, self._database))

    def _connect(self) -> Any:
        location = self._database.location
        if self._database.dialect == SQLITE:
            uri = f"{Path(location).as_uri()}?mode=rw"
            return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=CONNECT_SECONDS)
        options = {"autocommit": True, "prepare_threshold": None, "connect_timeout": CONNECT_SECONDS}
        return self._driver().connect(location, **options, tcp_user_timeout=1000 * CONNECT_SECONDS)

    def _driver(self) -> Any:
        if self._database.dialect == SQLITE:
            return sqlite3
        try:
            import psycopg
        except ImportError:
            raise UsageError(
                f"A call without db= needs psycopg to reach {self._database}; "
                "give db=, or install the extra `postgres`."
            ) from None
        return psycopg

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        driver = self._driver()
        try:
            yield
        except driver.Error as error:
            raise Unreachable(" ".join(str(error).split())) from None


class _Kept:
    def __init__(self, own: Any) -> None:
        self.own = own
        self.process = os.getpid()
        weakref.finalize(self, _close, own, self.process)


def _close(own: Any, process: int) -> None:
    if process == os.getpid():  # a fork shares the socket with its parent
        own.close()
