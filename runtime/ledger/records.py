"""What the ledger stores about messages. A field's position, or in a `Note` its stored name, is part of the format."""

import enum
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, Self

from msgspec import field

from restante.runtime.ledger.transitions import State
from restante.runtime.messages.frames import Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record, replace

POSITION_BITS = 13
"""A message's id is its frame's number, then its position in that frame. The ledger numbers frames as it admits them,
so ids order all of a receiver's work."""
POSITION_MASK = 2**POSITION_BITS - 1
MAX_HISTORY = 20

Objects = tuple[ObjectId, ...]

FOUND: Final = False
# An object that is in the target: the parents that it has there, or FOUND if it did not come by this receiver.
if TYPE_CHECKING:
    Presence = Objects | Literal[False]
else:
    Presence = Objects | bool  # older releases of msgspec read no Literal of a bool


def frame_number_of(message_id: int) -> int:
    return message_id >> POSITION_BITS


class MessageRef(Record, frozen=True):
    object_id: ObjectId
    message_id: int


class Kind(enum.StrEnum):
    """The kinds of failure that Restante names itself. Any other kind is the class of a handler's exception."""

    MISSING_PARENT = "MissingParent"
    MISSING_ROW = "MissingRow"  # of a table that no class is written to
    BLOCKED = "Blocked"  # by another row of the target
    LOCKED = "Locked"
    CYCLE = "Cycle"
    MUTUAL_BLOCK = "MutualBlock"  # a cycle of rows that the target refuses even as a whole
    UNKNOWN_ORDER = "UnknownOrder"
    ROW_IN_DOUBT = "RowInDoubt"
    CRASH = "Crash"
    TIMEOUT = "Timeout"


class Event(NamedTuple):
    at: float
    text: str


class FailureRecord(Record, array_like=False, omit_defaults=True, frozen=True):
    """What has gone wrong with a message, at its source or at a receiver."""

    error: str = ""
    kind: str = ""
    traceback: str = ""
    attempts: int = 0  # calls that raised
    crashes: int = 0  # calls that ended their worker
    history: tuple[Event, ...] = ()

    def with_event(self, at: float, text: str) -> Self:
        return replace(self, history=(*self.history, Event(at, text))[-MAX_HISTORY:])


class Note(FailureRecord, frozen=True):
    """All that is out of the ordinary about a message in the ledger. A note with nothing in it is false."""

    # About its calls.
    locks: int = 0  # calls that met another transaction's lock
    cap: int = 0  # the largest batch that it may join, since a batch with it has gone wrong
    redelivered: bool = False  # an earlier call may have had its effect
    due: float | None = None  # when its one valid timer fires
    edited: bytes | None = None  # a frame of one message, which an operator or an upgrade has put in its stead

    # About a wait that a call has asked for.
    needs: ObjectId | None = None
    also_needs: Objects = field(default=(), name="also")
    waits: int = 0  # timer attempts that `needs` has used
    is_polled: bool = False  # a timer asks the target whether the rows that have failed this delete are gone

    # About the deletes of parents.
    former_parents: Objects = field(default=(), name="held")  # the target's object has them until this is applied
    early_deletes: tuple[MessageRef, ...] = field(default=(), name="frees")  # of those; they came first, and wait
    possible_parents: Objects = field(default=(), name="maybe")  # in the target, although `present` lacks them

    # About a delete's own wait; see possible_children.py.
    possible_child: ObjectId | None = field(default=None, name="stranger")  # that it waits for
    horizon: int = 0  # the id of the last message of a possible child that it waits for
    ruled_out: Objects = field(default=(), name="despite")  # they wait for this delete, so they are no children
    is_new: bool = False  # the target has said that it lacks this object, which is thus nobody's child

    # About later versions and cycles.
    watching: Objects = ()  # parents that a later version lacks; the head stands on their waiter lists
    is_rechecked: bool = False  # the row in its way was still there when all of its cycle stood still
    postponed: int = 0  # how often the verdict on its cycle was put off

    # About a marker: a message that a filter has left out, and that removes the row which its route had brought.
    had_row: bool = False  # this route delivered its row, although `present` does not say so
    is_in_doubt: bool = False  # it has failed because nothing says who brought the row; a retry sets `had_row`
    follows_put: bool = False  # a put before it was superseded, so a row that is there may be the route's to remove

    def __bool__(self) -> bool:
        return self != NO_NOTE


NO_NOTE = Note()


class VersionQueue(Record, frozen=True):
    """The messages behind a head, which are linked in `Ledger.queued`."""

    first_id: int
    last_id: int
    length: int


class Head(Record, frozen=True):
    """An object's oldest unsettled message."""

    message_id: int
    op: int
    parents: Objects
    state: State
    stored_note: Note | None = None  # most have none, and loops over whole frames test this in place of `note`
    queue: VersionQueue | None = None

    @property
    def note(self) -> Note:
        return NO_NOTE if self.stored_note is None else self.stored_note


class QueuedVersion(Record, frozen=True):
    """A message that is behind its object's head."""

    op: int
    parents: Objects
    stored_note: Note | None = None
    next_id: int = 0  # or 0 for the last

    @property
    def note(self) -> Note:
        return NO_NOTE if self.stored_note is None else self.stored_note


Message = Head | QueuedVersion


class LastVersion(Record, frozen=True):
    """What is kept of an object's last settled message, if its class has `version=`."""

    version: Version
    op: int
    state: State
    row_version: Version | None = None  # that the table had, if that is what superseded the message


class Answer(enum.IntEnum):
    """What the sources have said of a parent. Where several answer, the highest counts."""

    NONE = 0
    ABSENT = 1
    LEFT_OUT = 2  # by the route's filter
    FAILED = 3
    FETCHED = 4


class Request(Record, array_like=False, omit_defaults=True, frozen=True):
    """What is known about asking for one parent."""

    awaited: tuple[str, ...] = ()  # the sources that have yet to answer
    answer: Answer = Answer.NONE
    horizon: int = 0  # the id of the newest frame in the local pool when it was last asked for
    due: float = 0.0  # of its timer
    failures: int = 0
    error: str = ""  # of the last failure
    digest: bytes = b""  # of the payload that was fetched for a handler
    barred_by: State | None = None  # how its last message ended, if a fetch must not undo that
    kept_until: float = 0.0  # for the sake of `digest` or `barred_by`


class PendingDelete(Record, frozen=True):
    message_id: int
    referrers: int  # unsettled messages that came before it and refer to its object


class Waiters(Record, frozen=True):
    """Those that wait for one object. A long list keeps its older entries in a chain of pages."""

    count: int  # in all pages
    older_page: int  # or 0
    newest: Objects


class AdmittedFrame(Record, frozen=True):
    frame_id: int  # in the local pool
    unsettled: int
    source: str
    name: str


class ChildrenPage(NamedTuple):
    """Names a page of possible children."""

    name: str
    are_deletes: bool
    number: int  # the high bits of their messages' ids
