"""PostgreSQL, through psycopg."""

from restante.connectors.sql.outbox.log import OutboxLog
from restante.connectors.sql.postgres import creation
from restante.connectors.sql.postgres.capture import PostgresCapture as Capture
from restante.connectors.sql.postgres.reader import PostgresReader as Reader
from restante.connectors.sql.postgres.target import PostgresTarget as Target

__all__ = ["Capture", "OutboxLog", "Reader", "Target", "creation"]
