"""The small part of the ledger. Every step stores it whole, and operators and workers read it without the rest."""

from msgspec import Struct, field

from restante.runtime.ledger.queues import Chore, Ends, ReadyLane, TimerQueue
from restante.runtime.ledger.transitions import State
from restante.runtime.messages.structs import Opaque, Record
from restante.runtime.scheduling.pauses import Pause
from restante.topology.versioning import Scale

Classes = dict[str, bool]  # a set of names, as msgpack can hold one
ALL_CLASSES = ""


class ClassShape(Record, frozen=True):
    """The part of a class's plan that its stored records and waits depend on."""

    per_source: bool
    remembered: bool
    recorded_parents: tuple[str, ...]
    deleted_parents: tuple[str, ...]
    has_found_parents: bool
    is_table: bool
    latest_wins: Opaque  # as the topology has it, where any value counts as true or false
    is_routed: bool = True
    scale: Scale | None = None


class Summary(Struct):
    pool_id: int = 0  # names this ledger's receipts in the target
    counts: dict[str, list[int]] = {}  # by class, then State
    ready: dict[ReadyLane, Ends] = {}
    timers: dict[TimerQueue, Ends] = {}
    chores: dict[Chore, Ends] = {}
    awaited: Classes = {}  # that ever had a waiter
    counted: Classes = field(default={}, name="tracked")  # whose referrers are counted, since they have had a delete
    unrecorded: Classes = {}  # with applied objects that `present` lacks
    key_logs: dict[str, int] = {}  # by class: the bytes of keys that are on their way to `present`
    marked: Classes = {}  # whose keys go straight to `present`, because a marker came for them or their table changed
    tables: dict[str, str] = {}  # by class: the table that it was first written to
    unlinked: Classes = {}  # with objects whose parents `present` lacks
    shapes: dict[str, ClassShape] = {}  # by class, as `replanning` last saw the plan
    scopes: dict[str, bool] = {}  # by class: `per_source`, as an upgrade found it where there was no shape
    scales: dict[str, Scale] = {}  # by class: that of the versions which the ledger holds
    requests: dict[str, int] = {}  # by class: how many objects have one
    unanswered: dict[str, int] = {}  # of those
    last_losses: dict[str, int] = {}  # by class: the frame id of its last delete; for ALL_CLASSES, of the last restore
    lacking: tuple[str, ...] = ()  # classes that have to arrive before others can go on
    filtered_parents: int = field(default=0, name="left_out")  # entries in the queue by which that table is trimmed
    demand: dict[str, int] = {}  # by class: the priority of a child that waits for one of its frames
    serials: dict[int, int] = {}  # by worker index: the last receipt that the ledger knows
    last_id: int = 0  # of a batch, a page of waiters or a step's follow-ups
    last_frame_number: int = field(default=0, name="turn")
    deletes: int = 0  # applied so far
    has_memos: bool = False
    has_needs: bool = False  # a call has waited for an object, so even a class with no cycle may be in one
    rate_pause: Pause = field(default_factory=Pause)  # until the next call
    outage_pause: Pause = field(default_factory=Pause)  # until the next probe of the target
    resumes: int = 0  # how often an operator has cleared the pauses
    outage_since: float = 0.0
    outage: str = ""
    halt: str = ""  # why nothing may run until an operator has looked
    trusts_receipts: bool = False  # the halt is not about them
    paused: Classes = {}  # by an operator
    sweep: dict[TimerQueue, int] = {}  # how many timers of each queue a drain has yet to fire
    seen_id: int = field(default=0, name="seen_place")  # the newest frame or command that the last step knew of
    busy: bool = False  # something will happen without a new message or a parent's timer

    def is_paused(self, name: str) -> bool:
        return name in self.paused or ALL_CLASSES in self.paused

    def count(self, name: str, *states: State) -> int:
        return sum(counts[state] for state in states) if (counts := self.counts.get(name)) else 0
