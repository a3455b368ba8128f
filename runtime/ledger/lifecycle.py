"""The states of a message at a receiver, and the records that hold them."""

from typing import Any, Final, TypedDict

READY, GROUPED, WAITING, BEHIND, RETRYING, FAILED, ORPHANED = range(7)
APPLIED, DUPLICATE, SUPERSEDED, DISCARDED, LOST, LEFT_OUT = range(7, 13)

# The position is stored. Users see the word.
WORDS = (
    "queued",  # READY: may run, or is running
    "queued",  # GROUPED: a row of a cycle, which runs with the others
    "waiting",  # WAITING: for another object
    "waiting",  # BEHIND: an earlier message of its own object
    "retrying",  # RETRYING: for its timer, after an error
    "failed",  # FAILED: until an operator acts
    "failed",  # ORPHANED: until an operator acts or the object it waited for comes
    "applied",
    "duplicate",
    "superseded",
    "discarded",
    "lost",
    "filtered",  # LEFT_OUT: by the route's where=
)
VISIBLE = tuple(dict.fromkeys(WORDS))

POSITION_BITS = 13
"""A message's id is the turn at which its frame was admitted, then its position there. Ids order a receiver's work."""
POSITION_MASK = 2**POSITION_BITS - 1

ObjectId = tuple[Any, ...]  # (class, key), and the source if the class has scope="source"
Refs = tuple[ObjectId, ...]


class Note(TypedDict, total=False):
    """What is out of the ordinary about a message. Most have none."""

    attempts: int  # calls that raised
    crashes: int
    locks: int  # calls that met another transaction's lock
    waits: int  # timer attempts for `needs`
    cap: int  # the largest batch that it may join, after a crash
    redelivered: bool
    needs: ObjectId  # what its last call waited for
    also: Refs  # others that it cannot do without
    due: float  # of its one valid timer
    held: Refs  # parents of the version that it replaces, which must not be deleted yet
    frees: tuple[tuple[ObjectId, int], ...]  # earlier deletes of those parents, by id, that wait for it
    stranger: ObjectId  # for a delete: the object of unknown parents that it waits for
    horizon: int  # the last message of such an object that it waits for
    despite: Refs  # such objects that it has ceased to wait for, since they wait for it
    watching: Refs  # parents that a later version lacks, and on whose lists it stands
    is_new: bool  # the target has said that it lacks the object
    is_rechecked: bool  # the row in its way was still there when all of its cycle stood still
    postponed: int  # verdicts on the cycle that it is in
    maybe: Refs  # parents that the target's object may have, although `present` does not say so
    had_row: bool  # this route delivered its row, although `present` does not say so
    is_in_doubt: bool  # it has failed for want of that knowledge, which an operator's retry supplies
    is_polled: bool  # a timer looks whether the rows that have failed this delete are gone
    edited: bytes  # a frame of one message that an operator or an upgrade put in its place
    error: str
    kind: str  # the exception's class, or the kind of wait
    traceback: str
    history: tuple[tuple[float, str], ...]


Chain = tuple[int, int, int]  # the next and the last of an object's later messages, and how many there are
Head = tuple[int, int, Refs, int, Note | None, Chain | None]
"""An object's oldest unsettled message: id, op, parents, state, note, and the later messages if there are any."""
MID: Final = 0  # a head's positions. It is a plain tuple because a named one takes several times as long to make.
OP: Final = 1
REFS: Final = 2
STATE: Final = 3
NOTE: Final = 4
CHAIN: Final = 5
Later = tuple[int, Refs, Note | None, int]
"""A message behind a head: op, parents, note, and the id of the next one or 0."""

MAX_HISTORY = 20


def noted(note: Note | None, event: tuple[float, str] | None = None, **changes: Any) -> Note:
    """A copy of the note with changes, where None removes an entry, and with an event added to its history."""
    merged: dict[str, Any] = {**(note or {}), **changes}
    if event:
        merged["history"] = (*merged.get("history", ()), event)[-MAX_HISTORY:]
    return {name: value for name, value in merged.items() if value is not None}  # type: ignore[return-value]


def title(object_id: ObjectId) -> str:
    """An object as messages name it: Customer 42."""
    key = repr(object_id[1])
    return f"{object_id[0]} {key if len(key) <= 100 else key[:60] + '...' + key[-30:]}" + "".join(
        f" of {source}" for source in object_id[2:]
    )
