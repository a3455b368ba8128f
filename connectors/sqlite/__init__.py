"""SQLite, through the standard library."""

from restante.connectors.sqlite import creation
from restante.connectors.sqlite.capture import SqliteCapture as Capture
from restante.connectors.sqlite.outbox_log import SqliteOutboxLog as OutboxLog
from restante.connectors.sqlite.reader import SqliteReader as Reader
from restante.connectors.sqlite.target import SqliteTarget as Target

__all__ = ["Capture", "OutboxLog", "Reader", "Target", "creation"]
