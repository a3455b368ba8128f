"""The outbox table in a source's own database, where a message commits or rolls back with the business data."""

import secrets
import time
from collections.abc import Sequence

from restante.runtime.drafts import Draft
from restante.runtime.frames import Key
from restante.runtime.packing import pack, unpack
from restante.topology.databases import POSTGRES, SQLITE, Database, quote
from restante.topology.errors import UsageError

OUTBOX, POSITIONS = "restante_outbox", "restante_positions"
CHANNEL = "restante"
FORMAT = 1
_TYPES = {
    SQLITE: ("INTEGER PRIMARY KEY", "BLOB"),
    POSTGRES: ("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytea"),
}


def positions_ddl(prefix: str = "") -> str:
    return f"CREATE TABLE IF NOT EXISTS {prefix}{POSITIONS} (name text PRIMARY KEY, value bigint NOT NULL)"


def ddl(database: Database, prefix: str = "") -> list[str]:
    serial, blob = _TYPES[database.dialect]
    prefix = f"{quote(database.schema)}." if database.schema else prefix
    columns = f"id {serial}, nonce bigint NOT NULL, reader text NOT NULL, body {blob} NOT NULL"
    return [f"CREATE TABLE IF NOT EXISTS {prefix}{OUTBOX} ({columns})", positions_ddl(prefix)]


def new_nonce() -> int:
    return secrets.randbits(63)


def reader_name(topology: str, source: str) -> str:
    return f"{topology}/{source}"


def encode(drafts: Sequence[Draft], registered: Sequence[tuple[str, Sequence[Key]]]) -> bytes:
    """Every message gets an id, so that a row that comes back with a restored database is known for a duplicate."""
    uid = time.time_ns().to_bytes(8) + secrets.token_bytes(8)  # ascending ids are cheap to remember
    parts = [
        draft._replace(ids=draft.ids or [uid + at.to_bytes(4) for at in draft.positions]).stored() for draft in drafts
    ]
    return pack((FORMAT, parts, registered))


def decode(body: bytes) -> tuple[list[Draft], list[tuple[str, Sequence[Key]]]]:
    version, parts, registered = unpack(body)
    if version != FORMAT:
        raise UsageError(f"A row of {OUTBOX} has format {version}, and this release reads {FORMAT}; upgrade Restante.")
    return [Draft.restored(*part) for part in parts], list(registered)
