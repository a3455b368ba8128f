"""The one interface between shared code and a database's folder.

To add a database, make a folder beside the others whose module `dialect` has a `DIALECT`, and list it in the registry
in topology/databases.py.

A dialect is loaded as soon as a URL is parsed, also by a program that only publishes and may lack the driver. So its
module imports little, and each method imports what it returns.

Shared code writes standard SQL, with names in double quotes. A reader takes the placeholders $1, $2 and so on, and has
to make its connection understand both. On a user's connection, `outbox.connections.Connection` gives the placeholders.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from restante.runtime.ports.outbox import OutboxDialect
from restante.topology.databases import Database, load_dialect

if TYPE_CHECKING:
    from restante.connectors.sql.bulk.base import BulkReader, BulkWriter
    from restante.connectors.sql.capture.base import Capture
    from restante.connectors.sql.column_types import TypeSystem
    from restante.connectors.sql.outbox.log import OutboxLog
    from restante.connectors.sql.reader import SqlReader
    from restante.connectors.sql.schema_editor import SchemaEditor
    from restante.connectors.sql.target import SyncTarget
    from restante.runtime.stages.context import NodeContext
    from restante.topology.receivers import Receiver


class Dialect(OutboxDialect):
    """Its bases add `parse_url`, `outbox_writer`, `is_file`, `has_one_writer` and `has_schemas`."""

    has_sequences: bool  # a counter is an object of its own, which `sync --create` can make
    has_stable_oids: bool  # a table keeps its `oid` for life, and no later table gets the same one
    has_readable_log = False  # changes can be captured from the server's own log

    @abstractmethod
    def types(self) -> TypeSystem:
        """It needs no driver."""

    @abstractmethod
    def reader(self, database: Database, *, writable: bool) -> SqlReader:
        """It connects on first use."""

    @abstractmethod
    def target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        """It connects on first use."""

    @abstractmethod
    def django_database(self, connection: Any) -> Database:
        """The database that one of Django's connections leads to. One that is in memory has no `location`."""

    @abstractmethod
    def django_target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        """A target whose handlers use Django's ORM."""

    @abstractmethod
    def bulk_reader(self, reader: SqlReader) -> BulkReader:
        """For the first copy of a sync. It takes one of this dialect's readers."""

    @abstractmethod
    def bulk_writer(self, database: Database) -> BulkWriter:
        """For the first copy of a sync. It connects on first use."""

    @abstractmethod
    def schema_editor(self, database: Database) -> SchemaEditor:
        """For the target of a sync."""

    @abstractmethod
    def capture(self, reader: SqlReader, log: str, kind: str = "") -> Capture:
        """The change data capture that goes by the name `log`, whether or not it is installed.

        `kind` is the one that the user has asked for, if any. It connects on first use.
        """

    @abstractmethod
    def capture_logs(self, reader: SqlReader) -> list[str]:
        """The names of all captures of which the database has any part."""

    @abstractmethod
    def outbox_ddl(self, database: Database) -> list[str]:
        """The statements that create the outbox, for a user's own migrations. It needs no driver."""

    @abstractmethod
    def outbox_log(self, reader: SqlReader, schema: str, owner: str) -> OutboxLog:
        """The cluster's end of the outbox."""


def dialect_of(database: Database) -> Dialect:
    """Code that is about to connect calls `opening.connector` instead, which also checks for the driver."""
    dialect = load_dialect(database.dialect)
    assert isinstance(dialect, Dialect)
    return dialect
