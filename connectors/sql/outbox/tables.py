"""The outbox table, and the table of positions that it shares with capture, in standard SQL."""

from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS


def positions_ddl(prefix: str) -> str:
    return f"CREATE TABLE IF NOT EXISTS {prefix}{POSITIONS} (name text PRIMARY KEY, value bigint NOT NULL)"


def outbox_ddl(prefix: str, *, serial_key: str, bytes_type: str) -> list[str]:
    columns = f"id {serial_key}, nonce bigint NOT NULL, reader text NOT NULL, body {bytes_type} NOT NULL"
    return [f"CREATE TABLE IF NOT EXISTS {prefix}{OUTBOX} ({columns})", positions_ddl(prefix)]
