"""SQLite as the database of a receiver whose handlers use Django's ORM."""

import sqlite3
import time
from functools import cache
from typing import Any

from django.db import DatabaseError, IntegrityError

from restante.connectors.sql.django.orm import DjangoTarget
from restante.connectors.sql.sqlite.connection import BUSY_SECONDS, DURABLE, uri_of
from restante.connectors.sql.sqlite.guard import GuardedConnection, GuardedCursor
from restante.connectors.sql.sqlite.target import SqliteTarget
from restante.runtime.ports.target import Fault

_SEARCH_SECONDS = 0.5  # for the row that a foreign key refuses, since other writers wait meanwhile


@cache
def _guarded(factory: type) -> type:
    return factory if issubclass(factory, GuardedCursor) else type(factory.__name__, (factory, GuardedCursor), {})


class _DjangoConnection(GuardedConnection):
    def cursor(self, factory: Any = GuardedCursor) -> Any:
        return super().cursor(_guarded(factory))


class SqliteDjangoTarget(DjangoTarget, SqliteTarget):
    _calls = 0  # in this transaction

    def _open(self) -> GuardedConnection:
        db: GuardedConnection = self.connect_django(self._open_driver)
        # Restante waits for other writers by trying again, and a receipt has to be on disk, whatever OPTIONS say.
        for setting in (*DURABLE, f"busy_timeout = {BUSY_SECONDS * 1000:.0f}"):
            db.control(f"PRAGMA {setting}")
        return db

    def _open_driver(self, django: Any, parameters: dict[str, Any]) -> Any:
        own = {"database": uri_of(self.database, "rw"), "isolation_level": None, "factory": _DjangoConnection}
        return django.get_new_connection({"cached_statements": 512, **parameters, **own, "timeout": BUSY_SECONDS})

    def savepoint(self) -> None:
        self._calls += 1
        super().savepoint()

    def release(self) -> None:
        super().release()
        self.keep_call()

    def undo(self) -> None:
        self.django.run_on_commit = []  # `undo` ends with `release`
        super().undo()

    def rollback(self) -> None:
        self._calls = 0
        self.forget_calls()
        super().rollback()

    def commit(self) -> None:
        try:
            super().commit()
        except sqlite3.IntegrityError as error:
            if self._calls == 1 and self.own_fault(error) is Fault.REFERENCE:
                self._name_the_row()
            raise

    def _name_the_row(self) -> None:
        """Django's foreign keys are checked at the commit, whose error names nothing. The transaction is still open."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        self.db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            self.django.check_constraints()
        except IntegrityError as named:
            raise named from None
        except (DatabaseError, sqlite3.Error):
            pass
