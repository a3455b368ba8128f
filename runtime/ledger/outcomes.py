"""What a worker says of a message that it has not applied. The tags and the order of fields are stored."""

from restante.runtime.ledger.records import Objects
from restante.runtime.messages.frames import Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record


class AnyOutcome(Record, frozen=True):
    error: str = ""
    kind: str = ""
    traceback: str = ""


class _WithoutDetail(AnyOutcome, frozen=True):
    detail: None = None  # each outcome is stored with the same number of fields


class NotStarted(_WithoutDetail, tag=0, frozen=True):
    pass


class MayHaveRun(_WithoutDetail, tag=1, frozen=True):
    """Its call started, and nobody knows the result."""


class StillRunning(_WithoutDetail, tag=2, frozen=True):
    """The worker keeps it, and will report again."""


class RetryBudget(Record, frozen=True):
    attempts: int
    pauses: tuple[float, ...]


class Raised(AnyOutcome, tag=3, frozen=True):
    budget: RetryBudget | None = None  # or None if it must not be called again


class Crashed(AnyOutcome, tag=4, kw_only=True, frozen=True):
    """The worker died in its call."""

    suspects: int  # how many messages that call had


class WaitsForObjects(AnyOutcome, kw_only=True, frozen=True):
    """The ledger picks one of the objects to wait for. In `error`, {} stands for that one."""

    objects: Objects


class NeedsObjects(WaitsForObjects, tag=5, frozen=True):
    """The handler raised MissingParent."""


class Blocked(WaitsForObjects, tag=6, frozen=True):
    """Other rows have to change first."""


class ParentAbsent(AnyOutcome, tag=7, kw_only=True, frozen=True):
    """A parent that was applied is not in the target."""

    parent: ObjectId


class Lost(_WithoutDetail, tag=8, frozen=True):
    """As its delivery promise allows."""


class PassedFilter(_WithoutDetail, tag=9, frozen=True):
    """Routing got no answer from the filter, and the worker got yes."""


class FailedFilter(_WithoutDetail, tag=10, frozen=True):
    """Routing got no answer from the filter, and the worker got no."""


class Revision(Record, frozen=True):
    frame: bytes  # of this one message
    parents: Objects


class Relinked(AnyOutcome, tag=11, kw_only=True, frozen=True):
    """Its class has changed since it was stored, and it has other parents now."""

    revision: Revision


class CycleRefused(AnyOutcome, tag=12, frozen=True):
    """The target refuses its cycle of rows even as a whole, until one of them changes."""

    members: Objects | None = None


class Locked(_WithoutDetail, tag=13, frozen=True):
    """Another transaction holds a lock that it needs. That uses no attempt."""


class RowInDoubt(_WithoutDetail, tag=14, frozen=True):
    """It is a filter's marker, and would remove a row that this route may not have brought."""


class Outdated(AnyOutcome, tag=15, kw_only=True, frozen=True):
    """The table has its row in a newer version."""

    row_version: Version


Outcome = (
    NotStarted
    | MayHaveRun
    | StillRunning
    | Raised
    | Crashed
    | NeedsObjects
    | Blocked
    | ParentAbsent
    | Lost
    | PassedFilter
    | FailedFilter
    | Relinked
    | CycleRefused
    | Locked
    | RowInDoubt
    | Outdated
)
NOT_STARTED, MAY_HAVE_RUN, STILL_RUNNING, LOST_IN_CALL = NotStarted(), MayHaveRun(), StillRunning(), Lost()
