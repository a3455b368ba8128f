"""The rows and the cursor of the SQL outbox: a table in a source's own database, where a message commits or rolls back
with the business data. The SQL is in connectors/sql/outbox/.

A row with a negative nonce was committed on its own, for a call without `db=`. Until it is taken, its messages' ids are
noted in the table of positions, with that nonce as their value.
"""

import secrets
import time
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import pack, unpack
from restante.runtime.messages.structs import reader
from restante.runtime.ports.outbox import Taken
from restante.runtime.store import swapping
from restante.runtime.store.folder import Folder
from restante.runtime.store.unformed import OUTBOX_ROW, Received
from restante.topology.errors import InvalidMessage, RestanteError, brief

OUTBOX, POSITIONS = OUTBOX_ROW, "restante_positions"
FORMAT = 1
TIMED_FORMAT = 2  # of a row with a schedule or a cancel, which a release that knows neither must refuse
ROWS_A_ROUND = 1024
_read_received = reader(Received)


class Cursor(NamedTuple):
    """How far a cluster has read. A round is one batch of rows, which it stores and then deletes."""

    serial: int | None = None  # of the last round, if there was one
    taken: Taken = ()  # the rows of that round
    read_into: int | None = None  # the identity of the data folder, once the table has been read to its end
    is_restored: bool = False  # the rows that came back with a restored database have yet to be read
    schema: str = ""  # of the table, once it has been read

    @classmethod
    def stored(cls, data: bytes | None) -> "Cursor":
        return cls(*unpack(data)) if data else cls()


class Contents(NamedTuple):
    """What one row holds."""

    drafts: Sequence[Draft]
    registered: Sequence[tuple[str, Sequence[Key]]]
    undecoded: Received | None = None  # a webhook's request, which has a row to itself

    def written_before(self, instant: float) -> bool:
        """Only the ids that `encode` makes tell the time."""
        firsts = (draft.ids[0] for draft in self.drafts if draft.ids)
        return any(type(id_) is bytes and int.from_bytes(id_[:8]) < instant * 1e9 for id_ in firsts)


def identity_of(folder: Folder) -> int:
    """Tells a data folder from a copy of it, such as one that went into a container's image."""
    return swapping.origin(folder.node).inode


def cursor_after_restore(data: bytes | None) -> bytes:
    """For a feed that an operator lets go on from the database's present state."""
    return pack(Cursor(read_into=Cursor.stored(data).read_into, is_restored=True))


def new_nonce() -> int:
    return secrets.randbits(63)


def reader_name(topology: str, source: str) -> str:
    return f"{topology}/{source}"


def encode(drafts: Sequence[Draft], registered: Sequence[tuple[str, Sequence[Key]]], now: float = 0.0) -> bytes:
    """Every message gets an id, so that a row that comes back with a restored database is known for a duplicate."""
    uid = time.time_ns().to_bytes(8) + secrets.token_bytes(8)  # ascending ids are cheap to remember
    parts = [
        replace(draft, ids=draft.ids or [uid + at.to_bytes(4) for at in draft.positions]).stored(now)
        for draft in drafts
    ]
    is_timed = any(draft.timing is not None for draft in drafts)
    return pack((TIMED_FORMAT if is_timed else FORMAT, parts, registered))


def encode_received(received: Received) -> bytes:
    return pack((FORMAT, (), (), received))


def decode(body: bytes, classes: Container[str]) -> Contents:
    """Any program can write to the table, so a row that could trip a later stage is refused here."""
    try:
        version, *fields = unpack(body)
        contents = _contents(*fields) if version in (FORMAT, TIMED_FORMAT) else None
    except Exception as error:  # neither msgpack nor struct has one class for bytes that are not theirs
        reason = error if isinstance(error, RestanteError) else "It is damaged, or Restante did not write it."
        raise InvalidMessage(f"This row of {OUTBOX} cannot be read. {reason}") from None
    if contents is None:
        raise InvalidMessage(
            f"This row of {OUTBOX} has format {brief(version)}, and this release reads up to {TIMED_FORMAT}; "
            "upgrade Restante, and retry."
        )
    for name in [*(draft.frame.label.name for draft in contents.drafts), *(name for name, _ in contents.registered)]:
        if name not in classes:
            raise InvalidMessage(
                f"This row of {OUTBOX} holds the class {brief(name)}, which the topology lacks; declare it, and retry."
            )
    return contents


def _contents(parts: Any, registered: Any, undecoded: Any = None) -> Contents:
    if undecoded is not None:
        received = _read_received(undecoded)
        if parts or registered or received.id is not None or not isinstance(received.sender_id, str | None):
            raise ValueError("The row holds only a request, as it came.")
        return Contents((), (), received)
    contents = Contents([Draft.restored(*part) for part in parts], [(name, tuple(keys)) for name, keys in registered])
    hash((parts, registered))  # ids and keys have to be hashable
    if any(len(draft.ids or ()) != len(draft.frame) for draft in contents.drafts):
        raise ValueError("Each message has an id.")
    return contents
