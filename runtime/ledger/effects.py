"""What a step of the ledger returns. The deferral actor commits all of it at once, and only then tells anyone."""

from dataclasses import dataclass, field
from typing import NamedTuple

from restante.runtime.ledger.batches import Batch
from restante.runtime.ledger.records import AdmittedFrame, Note
from restante.runtime.ledger.tables import Changes
from restante.runtime.messages.object_ids import ObjectId


class NewFailure(NamedTuple):
    object_id: ObjectId
    message_id: int
    note: Note


class NewRequests(NamedTuple):
    """A page of keys that one source is asked for."""

    id: int
    source: str
    name: str
    keys: list[object]


@dataclass
class Effects:
    # To store.
    changes: dict[str, Changes] = field(default_factory=dict)  # by table
    closed_batches: dict[int, Batch] = field(default_factory=dict)
    opened_batches: dict[int, Batch] = field(default_factory=dict)  # one that has shrunk is both closed and opened
    freed_frames: list[AdmittedFrame] = field(default_factory=list)  # all their messages are settled
    thinned_frames: set[int] = field(default_factory=set)  # the numbers of those in which only some have settled
    memos: dict[ObjectId, bytes | None] = field(default_factory=dict)
    follow_ups: list[object] = field(default_factory=list)
    follow_ups_id: int = 0
    requests: list[NewRequests] = field(default_factory=list)

    # To tell.
    workers_to_wake: set[int] = field(default_factory=set)  # by index
    failures: list[NewFailure] = field(default_factory=list)
    new_halt: str = ""
    new_outage: str = ""
    has_outage_ended: bool = False

    # When to step again if nothing else happens.
    again: bool = False
    wake_at: float | None = None
