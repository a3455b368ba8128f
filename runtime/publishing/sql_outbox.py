"""The outbox table in a source's own database, where a message commits or rolls back with the business data.

A row with a negative nonce was committed on its own, for a call without `db=`. Until it is taken, its messages' ids are
noted in the table of positions, with that nonce as their value.
"""

import os
import secrets
import time
from collections.abc import Container, Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import pack, unpack
from restante.runtime.store.folder import Folder
from restante.runtime.store.unformed import OUTBOX_ROW
from restante.topology.databases import POSTGRES, SQLITE, Database, quote
from restante.topology.errors import InvalidMessage, RestanteError, UsageError, brief

OUTBOX, POSITIONS = OUTBOX_ROW, "restante_positions"
FORMAT = 1
ROWS_A_ROUND = 1024
_TYPES = {
    SQLITE: ("INTEGER PRIMARY KEY", "BLOB"),
    POSTGRES: ("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytea"),
}
PATH_ORIGIN = r"""
SELECT source, current_schema() = current_user OR EXISTS (
    SELECT FROM pg_namespace WHERE NOT has_schema_privilege(oid, 'USAGE')
    AND quote_ident(nspname) = ANY (regexp_split_to_array(setting, '\s*,\s*')))
FROM pg_settings WHERE name = 'search_path'"""


class Cursor(NamedTuple):
    """How far a cluster has read."""

    serial: int | None = None  # of the last round, if there was one
    taken: Sequence[Sequence[int]] = ()  # that round's rows
    read_into: int | None = None  # the identity of the data folder, once the table has been read to its end
    is_restored: bool = False  # the rows that came back with a restored database have yet to be read
    schema: str = ""  # of the table, once it has been read

    @classmethod
    def stored(cls, data: bytes | None) -> "Cursor":
        return cls(*unpack(data)) if data else cls()


class Contents(NamedTuple):
    """Of one row."""

    drafts: Sequence[Draft]
    registered: Sequence[tuple[str, Sequence[Key]]]

    def written_before(self, instant: float) -> bool:
        """Only the ids that `encode` makes tell the time."""
        firsts = (draft.ids[0] for draft in self.drafts if draft.ids)
        return any(type(id_) is bytes and int.from_bytes(id_[:8]) < instant * 1e9 for id_ in firsts)


def is_placed_by_environment(database: Database, path_source: str, depends_on_role: bool) -> bool:
    """Takes the answer to PATH_ORIGIN. Whether the same URL may lead a program with other PG variables elsewhere."""
    url = urlsplit(database.shown)
    given = parse_qs(url.query)
    if database.schema:
        return False
    if path_source == "client" and "options" not in given:
        return True
    return bool(path_source in ("user", "database user") or depends_on_role) and not (url.username or "user" in given)


def identity_of(folder: Folder) -> int:
    """Tells a data folder from a copy of it, such as one that went into a container's image."""
    return os.stat(folder.node).st_ino


def cursor_after_restore(data: bytes | None) -> bytes:
    """For a feed that an operator lets go on from the database's present state."""
    return pack(Cursor(read_into=Cursor.stored(data).read_into, is_restored=True))


def last_read(table: str, taken: Sequence[Sequence[int]]) -> str:
    """A query for the id of a round's last row, if that very row is still there."""
    match = f"id = {int(taken[-1][0])} AND nonce = {int(taken[-1][1])}" if taken else "false"
    return f"SELECT id FROM {table} WHERE {match}"


def publications_of(table: str) -> str:
    """A query for those that send a table of PostgreSQL's to subscribers, which stop at a table that they lack."""
    return (
        f"SELECT pubname FROM pg_publication_tables WHERE tablename = '{table}' AND EXISTS "
        "(SELECT FROM pg_replication_slots WHERE plugin = 'pgoutput' AND database = current_database())"
    )


def published(database: Database, publication: str, statements: Sequence[str]) -> UsageError:
    return UsageError(
        f"The publication {publication!r} of {database} would send Restante's tables to its subscribers, and one that "
        "lacks them would stop. Run this on each subscriber, and then here in Restante's role: "
        + "".join(f"{statement}; " for statement in statements).rstrip()
    )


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


def decode(body: bytes, classes: Container[str]) -> Contents:
    """Any program can write to the table, so a row that could trip a later stage is refused here."""
    try:
        version, *fields = unpack(body)
        contents = _contents(*fields) if version == FORMAT else None
    except Exception as error:  # neither msgpack nor struct has one class for bytes that are not theirs
        reason = error if isinstance(error, RestanteError) else "It is damaged, or Restante did not write it."
        raise InvalidMessage(f"This row of {OUTBOX} cannot be read. {reason}") from None
    if contents is None:
        raise InvalidMessage(
            f"This row of {OUTBOX} has format {brief(version)}, and this release reads {FORMAT}; "
            "upgrade Restante, and retry."
        )
    for name in [*(draft.frame.label.name for draft in contents.drafts), *(name for name, _ in contents.registered)]:
        if name not in classes:
            raise InvalidMessage(
                f"This row of {OUTBOX} holds the class {brief(name)}, which the topology lacks; declare it, and retry."
            )
    return contents


def _contents(parts: Any, registered: Any) -> Contents:
    contents = Contents([Draft.restored(*part) for part in parts], [(name, tuple(keys)) for name, keys in registered])
    hash((parts, registered))  # ids and keys have to be hashable
    if any(len(draft.ids or ()) != len(draft.frame) for draft in contents.drafts):
        raise ValueError("Each message has an id.")
    return contents
