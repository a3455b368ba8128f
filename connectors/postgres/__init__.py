"""PostgreSQL, through psycopg."""

from restante.connectors.postgres.capture import PostgresCapture as Capture
from restante.connectors.postgres.creation import PostgresCreator as Creator
from restante.connectors.postgres.reader import PostgresReader as Reader
from restante.connectors.postgres.target import PostgresTarget as Target

__all__ = ["Capture", "Creator", "Reader", "Target"]
