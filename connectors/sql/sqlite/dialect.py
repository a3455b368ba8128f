"""SQLite's dialect."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from restante.connectors.sql.dialect import Dialect
from restante.topology.databases import Database
from restante.topology.errors import TopologyError

if TYPE_CHECKING:
    from restante.connectors.sql.bulk.base import BulkReader, BulkWriter
    from restante.connectors.sql.capture.base import Capture
    from restante.connectors.sql.column_types import TypeSystem
    from restante.connectors.sql.outbox.log import OutboxLog
    from restante.connectors.sql.reader import SqlReader
    from restante.connectors.sql.schema_editor import SchemaEditor
    from restante.connectors.sql.target import SyncTarget
    from restante.runtime.ports.outbox import OutboxWriter
    from restante.runtime.stages.context import NodeContext
    from restante.topology.receivers import Receiver


class SqliteDialect(Dialect):
    is_file = True
    has_one_writer = True
    has_schemas = False
    has_sequences = False
    has_stable_oids = False  # the oid of a dropped table is given out again, and VACUUM numbers all tables anew

    def parse_url(self, name: str, rest: str, schema: str | None) -> Database:
        if not rest.startswith("/") or rest in ("/", "/:memory:"):
            raise TopologyError("A SQLite URL must name a file: sqlite:///relative.db or sqlite:////absolute.db.")
        if schema:
            raise TopologyError(f"A SQLite database has no schema {schema!r}; leave that option out.")
        path = os.path.abspath(os.path.expanduser(rest[1:]))
        return Database(name, path, f"sqlite:///{path}", f"sqlite:///{path}")

    def types(self) -> TypeSystem:
        from restante.connectors.sql.sqlite.column_types import TYPES

        return TYPES

    def reader(self, database: Database, *, writable: bool) -> SqlReader:
        from restante.connectors.sql.sqlite.reader import SqliteReader

        return SqliteReader(database, writable=writable)

    def target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        from restante.connectors.sql.sqlite.target import SqliteTarget

        return SqliteTarget(receiver, context)

    def django_database(self, connection: Any) -> Database:
        name = os.fspath(connection.get_connection_params()["database"])
        if connection.is_in_memory_db():
            return Database(connection.vendor, "", name, name)
        path = unquote(urlsplit(name).path) if name.startswith("file:") else name
        return self.parse_url(connection.vendor, f"/{os.path.abspath(path)}", None)

    def django_target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        from restante.connectors.sql.sqlite.django_target import SqliteDjangoTarget

        return SqliteDjangoTarget(receiver, context)

    def bulk_reader(self, reader: SqlReader) -> BulkReader:
        from restante.connectors.sql.sqlite.bulk import SqliteBulkReader

        return SqliteBulkReader(reader)

    def bulk_writer(self, database: Database) -> BulkWriter:
        from restante.connectors.sql.sqlite.bulk import SqliteBulkWriter

        return SqliteBulkWriter(database)

    def schema_editor(self, database: Database) -> SchemaEditor:
        from restante.connectors.sql.sqlite.schema_editor import SqliteSchemaEditor

        return SqliteSchemaEditor(database)

    def capture(self, reader: SqlReader, log: str, kind: str = "") -> Capture:
        from restante.connectors.sql.sqlite.capture import SqliteCapture

        return SqliteCapture(reader, log)

    def capture_logs(self, reader: SqlReader) -> list[str]:
        from restante.connectors.sql.sqlite.capture import SqliteCapture

        return SqliteCapture.names(reader)

    def outbox_ddl(self, database: Database) -> list[str]:
        from restante.connectors.sql.sqlite.outbox_writer import ddl

        return ddl()

    def outbox_writer(self, database: Database, reader: str) -> OutboxWriter:
        from restante.connectors.sql.sqlite.outbox_writer import SqliteOutboxWriter

        return SqliteOutboxWriter(database, reader)

    def outbox_log(self, reader: SqlReader, schema: str, owner: str) -> OutboxLog:
        from restante.connectors.sql.sqlite.outbox_log import SqliteOutboxLog

        return SqliteOutboxLog(reader, schema, owner)


DIALECT = SqliteDialect()
