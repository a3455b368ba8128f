"""One of the databases in Django's settings."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from restante.connectors.sql.dialect import Dialect
from restante.connectors.sql.django.uncovered import check_write
from restante.topology.databases import REGISTRY, Database, Framework, load_dialect
from restante.topology.errors import TopologyError, UsageError, brief, choices


class Django(Framework):
    """A database of Django's `DATABASES`, by its alias.

    At a receiver, what handlers write to it through Django commits with the receipt. They may write to another alias
    only if `uncovered` lists it, since a retry or a crash repeats such a write. At a source, `publish` commits and
    rolls back with Django's transaction.
    """

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, *, uncovered: Iterable[str] = ()) -> None:
        self.alias = alias
        self.uncovered = (uncovered,) if isinstance(uncovered, str) else tuple(uncovered)
        try:
            aliases = list(connections)
        except ImproperlyConfigured:
            raise TopologyError(
                f"{self} needs Django's settings; set DJANGO_SETTINGS_MODULE and call django.setup() before it."
            ) from None
        for name in (alias, *self.uncovered):
            if name not in aliases:
                raise TopologyError(f"Django's DATABASES has no alias {brief(name)}. {choices(name, aliases)}")
        if alias in self.uncovered:
            raise TopologyError(f"{self} lists its own alias as uncovered; list only others.")

    def __repr__(self) -> str:
        return f"Django({self.alias!r})"

    def database(self) -> Database:
        connection = connections[self.alias]
        if connection.vendor not in REGISTRY:
            engine = connection.settings_dict["ENGINE"]
            raise TopologyError(f"{self} has the ENGINE {engine!r}; use one for {' or '.join(REGISTRY)}.")
        dialect = load_dialect(connection.vendor)
        assert isinstance(dialect, Dialect)
        try:
            return replace(dialect.django_database(connection), framework=self)
        except ImproperlyConfigured as error:
            raise TopologyError(f"{self}: {error}") from None

    def check(self, declared: Database) -> None:
        if (database := self.database()) != declared:
            raise UsageError(
                f"{self} is now {database}, as under Django's test runner, and a cluster would use {declared}. "
                "In a test, use restante.testing.Harness."
            )
        if not database.location:
            raise UsageError(
                f"{self} is in memory, where Restante's connections cannot reach it. Give it a file: for tests, "
                f"DATABASES[{self.alias!r}]['TEST'] = {{'NAME': 'test.db'}}."
            )
        if connections[self.alias].in_atomic_block:
            raise UsageError(
                f"{self} is inside atomic(), whose writes Restante's connections cannot see. In a test, use "
                "TransactionTestCase, or pytest's django_db(transaction=True)."
            )

    @contextmanager
    def transaction(self) -> Iterator[object]:
        own = connections[self.alias]
        if not own.in_atomic_block:
            self.recover()  # a program that serves no requests has nothing else that would
            for other in connections.all(initialized_only=True):
                if other.in_atomic_block:
                    raise UsageError(
                        f"The open transaction is on the alias {other.alias!r}, and the source is {self}, so a "
                        "rollback would not take the message back. Use transaction.on_commit(..., "
                        f"using={other.alias!r}), or publish inside atomic(using={self.alias!r})."
                    )
        check_write(own)
        with transaction.atomic(self.alias, savepoint=False), own.wrap_database_errors:
            own.validate_no_broken_transaction()
            yield own

    def recover(self) -> None:
        for connection in connections.all(initialized_only=True):
            if connection.errors_occurred and not connection.in_atomic_block:
                connection.errors_occurred = False
                if not connection.is_usable():
                    connection.close()

    def disconnect(self) -> None:
        for connection in connections.all(initialized_only=True):
            connection.close()
            if connection.settings_dict["OPTIONS"].get("pool"):
                connection.close_pool()
