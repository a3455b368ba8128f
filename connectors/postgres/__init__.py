"""PostgreSQL, through psycopg."""

from restante.connectors.outbox_log import OutboxLog
from restante.connectors.postgres import creation
from restante.connectors.postgres.capture import PostgresCapture as Capture
from restante.connectors.postgres.reader import PostgresReader as Reader
from restante.connectors.postgres.target import PostgresTarget as Target

__all__ = ["Capture", "OutboxLog", "Reader", "Target", "creation"]
