"""PostgreSQL as the database of a receiver whose handlers use Django's ORM."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import psycopg

from restante.connectors.sql.django.orm import DjangoTarget
from restante.connectors.sql.postgres.connection import OPTIONS, run
from restante.connectors.sql.postgres.guard import GuardedConnection, GuardedCursor, Traces, traces_of
from restante.connectors.sql.postgres.target import PostgresTarget

# Restante sets these for its own statements, and Django's have to find them as Django left them.
_DJANGOS = ("TimeZone", "DateStyle", "IntervalStyle", "extra_float_digits", "bytea_output")


@cache
def _guarded(factory: type) -> type:
    return type(factory.__name__, (GuardedCursor, factory), {}) if factory is not psycopg.Cursor else GuardedCursor


class _SettingUp(psycopg.Cursor[Any]):
    """Notes the statements with which the project changes a new connection's settings."""

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        super().execute(query, params, **options)
        connection = self.connection
        assert isinstance(connection, GuardedConnection)
        if Traces.SETTING in traces_of((text := psycopg.ClientCursor(connection).mogrify(query, params)).lower()):
            connection.projects_settings += f"{text}\n; "
        return self


class PostgresDjangoTarget(DjangoTarget, PostgresTarget):
    def _open(self) -> GuardedConnection:
        db: GuardedConnection = self.connect_django(self._open_driver)
        (values,) = run(db, "SELECT " + ", ".join(f"current_setting('{name}')" for name in _DJANGOS))
        self._local = dict(zip(_DJANGOS, values))
        return db

    def _open_driver(self, django: Any, parameters: dict[str, Any]) -> Any:
        factory = parameters["cursor_factory"]
        setting_up = type(factory.__name__, (_SettingUp, factory), {}) if factory is not psycopg.Cursor else _SettingUp
        django.Database = SimpleNamespace(**{**vars(psycopg), "connect": GuardedConnection.connect})
        db = django.get_new_connection({**OPTIONS, **parameters, "autocommit": True, "cursor_factory": setting_up})
        db.guarded_cursor = _guarded(factory)
        return db

    def release(self) -> None:
        super().release()
        self.keep_call()

    def rollback(self) -> None:
        self.forget_calls()
        super().rollback()
