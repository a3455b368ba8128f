"""PostgreSQL's dialect."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from restante.connectors.sql.dialect import Dialect
from restante.connectors.sql.postgres import urls
from restante.topology.databases import Database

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


class PostgresDialect(Dialect):
    is_file = False
    has_one_writer = False
    has_schemas = True
    has_sequences = True
    has_stable_oids = True
    has_readable_log = True
    has_async_driver = True

    def parse_url(self, name: str, rest: str, schema: str | None) -> Database:
        return urls.parse(name, rest, schema)

    def types(self) -> TypeSystem:
        from restante.connectors.sql.postgres.column_types import TYPES

        return TYPES

    def reader(self, database: Database, *, writable: bool) -> SqlReader:
        from restante.connectors.sql.postgres.reader import PostgresReader

        return PostgresReader(database, writable=writable)

    def target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        from restante.connectors.sql.postgres.target import PostgresTarget

        return PostgresTarget(receiver)

    def django_database(self, connection: Any) -> Database:
        role = connection.settings_dict["OPTIONS"].get("assume_role")
        return urls.from_parameters(connection.vendor, connection.get_connection_params(), role)

    def django_target(self, receiver: Receiver, context: NodeContext) -> SyncTarget:
        from restante.connectors.sql.postgres.django_target import PostgresDjangoTarget

        return PostgresDjangoTarget(receiver)

    def bulk_reader(self, reader: SqlReader) -> BulkReader:
        from restante.connectors.sql.postgres.bulk_reader import PostgresBulkReader

        return PostgresBulkReader(reader)

    def bulk_writer(self, database: Database) -> BulkWriter:
        from restante.connectors.sql.postgres.bulk_writer import PostgresBulkWriter

        return PostgresBulkWriter(database)

    def schema_editor(self, database: Database) -> SchemaEditor:
        from restante.connectors.sql.postgres.schema_editor import PostgresSchemaEditor

        return PostgresSchemaEditor(database)

    def capture(self, reader: SqlReader, log: str, kind: str = "") -> Capture:
        from restante.connectors.sql.postgres.choosing import ChosenCapture

        return ChosenCapture(reader, log, kind)

    def capture_logs(self, reader: SqlReader) -> list[str]:
        from restante.connectors.sql.postgres.choosing import ChosenCapture

        return ChosenCapture.names(reader)

    def outbox_ddl(self, database: Database) -> list[str]:
        from restante.connectors.sql.postgres.outbox_writer import ddl

        return ddl(database.schema)

    def outbox_writer(self, database: Database, reader: str) -> OutboxWriter:
        from restante.connectors.sql.postgres.outbox_writer import PostgresOutboxWriter

        return PostgresOutboxWriter(database, reader)

    def outbox_log(self, reader: SqlReader, schema: str, owner: str) -> OutboxLog:
        from restante.connectors.sql.outbox.log import OutboxLog

        return OutboxLog(reader, schema, owner)


DIALECT = PostgresDialect()
