"""How each of the ledger's tables is stored. Most records are stored as they are, and only need their types back."""

from collections.abc import Sequence

from restante.runtime.ledger.records import (
    AdmittedFrame,
    ChildrenPage,
    Head,
    LastVersion,
    MessageRef,
    PendingDelete,
    Presence,
    QueuedVersion,
    Request,
    Waiters,
)
from restante.runtime.ledger.tables import Format
from restante.runtime.messages.frames import Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Opaque, reader

_object_ids, _numbers = reader(list[ObjectId]), reader(list[int])
_counts = reader(list[int | None])
_arrays = reader(list[tuple[Opaque, ...] | None])
_waiters = reader(list[Waiters | None])


def _read_waiters(stored: Sequence[object]) -> list[Waiters | None]:
    def nested(count: object, older_page: object, *newest: object) -> object:
        return count, older_page, newest

    return _waiters([record and nested(*record) for record in _arrays(stored)])


def _write_waiters(lists: list[Waiters | None]) -> Sequence[object]:
    """The objects follow the two numbers in one flat array."""
    return [None if each is None else (each.count, each.older_page, *each.newest) for each in lists]


HEADS = Format[ObjectId, Head](_object_ids, reader(list[Head | None]))
QUEUED = Format[int, QueuedVersion](_numbers, reader(list[QueuedVersion | None]))
PRESENT = Format[ObjectId, Presence](_object_ids, reader(list[Presence | None]))
FILTERED_PARENTS = Format[ObjectId, int](_object_ids, reader(list[int | bool | None]))  # format 1 stored True
FAILED = Format[int, ObjectId](_numbers, reader(list[ObjectId | None]))
WAITERS = Format[ObjectId, Waiters](_object_ids, _read_waiters, _write_waiters)
NUMBERS_BY_OBJECT = Format[ObjectId, int](_object_ids, _counts)
NUMBERS_BY_MESSAGE = Format[int, int](_numbers, _counts)
PENDING_DELETES = Format[ObjectId, tuple[PendingDelete, ...]](
    _object_ids, reader(list[tuple[PendingDelete, ...] | None])
)
POSSIBLE_CHILDREN = Format[ChildrenPage, tuple[MessageRef, ...]](
    reader(list[ChildrenPage]), reader(list[tuple[MessageRef, ...] | None])
)
VERSIONS = Format[int, Version](_numbers, reader(list[Version | None]))
LAST_VERSIONS = Format[ObjectId, LastVersion](_object_ids, reader(list[LastVersion | None]))
REQUESTS = Format[ObjectId, Request](_object_ids, reader(list[Request | None]))
FRAMES = Format[int, AdmittedFrame](_numbers, reader(list[AdmittedFrame | None]))
PAGES = Format[object, object](list, list)  # a page gets its type from the queue that reads it
