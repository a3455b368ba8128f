"""SQLite, through the standard library."""

from restante.connectors.sql.sqlite import creation
from restante.connectors.sql.sqlite.capture import SqliteCapture as Capture
from restante.connectors.sql.sqlite.outbox_log import SqliteOutboxLog as OutboxLog
from restante.connectors.sql.sqlite.reader import SqliteReader as Reader
from restante.connectors.sql.sqlite.target import SqliteTarget as Target

__all__ = ["Capture", "OutboxLog", "Reader", "Target", "creation"]
