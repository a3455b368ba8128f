"""The state of one receiver: what is unsettled, what is present in the target, and who waits for whom.

Invariants:
- An object with unsettled messages has a head, the oldest of them. Only a head is ever ready, waiting or failed; the
  others are behind it. That is order per object.
- Heads are the truth. Ready queues, waiter lists and timers hold hints, and each use checks the head.
- A head that is not running is in a ready queue, or on the waiter list of the object it waits for, or has a timer, or
  is failed, or is a delete with children to wait for.
- Heads that wait for each other, in whatever way, are found by `cycles` and set free or failed.
- One actor changes the ledger, and each step commits whole. A parent cannot land unseen while its child is parked.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from restante.runtime.ledger.batches import Batch
from restante.runtime.ledger.lifecycle import (
    CHAIN,
    MID,
    NOTE,
    OP,
    POSITION_BITS,
    REFS,
    WORDS,
    Head,
    Later,
    Note,
    ObjectId,
    Refs,
    noted,
)
from restante.runtime.ledger.tables import Queues, Table
from restante.runtime.messages.frames import FrameView
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.plan import Plan

PAGE = 256
FOUND: Any = False  # in `present`: the object is in the target, but did not come by this receiver
StrangersPage = tuple[str, bool, int]  # a class, whether these are deletes, and the high bits of their ids


@dataclass
class Summary:
    """The small part of the ledger, stored whole by every step, where operators and workers read it."""

    pool_id: int = 0  # names this ledger's receipts
    counts: dict[str, list[int]] = field(default_factory=dict)  # by class, then state
    ready: dict[Any, tuple[int, int]] = field(default_factory=dict)
    timers: dict[Any, tuple[int, int]] = field(default_factory=dict)
    chores: dict[Any, tuple[int, int]] = field(default_factory=dict)
    awaited: dict[str, bool] = field(default_factory=dict)  # classes that ever had a waiter
    tracked: dict[str, bool] = field(default_factory=dict)  # classes whose referrers are counted
    unrecorded: dict[str, bool] = field(default_factory=dict)  # classes with applied objects that `present` lacks
    key_logs: dict[str, int] = field(default_factory=dict)  # by class, the bytes of keys on their way to `present`
    marked: dict[str, bool] = field(
        default_factory=dict
    )  # classes whose keys are asked for, although no filter is here
    tables: dict[str, str] = field(default_factory=dict)  # by class, the table that it was first written to
    unlinked: dict[str, bool] = field(default_factory=dict)  # classes with objects whose parents `present` lacks
    shapes: dict[str, Any] = field(default_factory=dict)  # by class, as `replanning` last saw the plan
    scopes: dict[str, bool] = field(default_factory=dict)  # `per_source`, as an upgrade found it where no shape was
    lacking: tuple[str, ...] = ()  # classes that have to arrive before others can go on
    left_out: int = 0  # entries in the queue by which that table is trimmed
    demand: dict[str, int] = field(default_factory=dict)  # the priority at which a class's frames are searched
    serials: dict[int, int] = field(default_factory=dict)  # the last receipt of each slot
    last_id: int = 0  # of a batch or a page of waiters
    turn: int = 0
    deletes: int = 0  # applied so far
    has_memos: bool = False
    has_needs: bool = False  # a call has waited for an object, so classes that have no cycle may be in one
    rate_pause: Pause = field(default_factory=Pause)  # until the next call
    outage_pause: Pause = field(default_factory=Pause)  # until the next probe
    resumes: int = 0  # how often an operator has cleared the pauses
    outage_since: float = 0.0
    outage: str = ""
    halt: str = ""
    trusts_receipts: bool = False  # the halt is not about them
    paused: dict[str, bool] = field(default_factory=dict)  # classes that an operator paused; "" stands for all
    sweep: dict[Any, int] = field(default_factory=dict)  # timer pages that a drain has yet to look at
    seen_place: int = 0  # the newest frame or command that the last step knew of
    busy: bool = False  # something will happen without a new message or a parent's timer

    def is_paused(self, name: str) -> bool:
        return name in self.paused or "" in self.paused


class Observer(Protocol):
    """Hears what a step does, for tracing. It changes nothing."""

    def admitted(self, first: int, object_ids: Sequence[ObjectId], frame: FrameView) -> None: ...
    def looked_at(self, object_ids: Sequence[ObjectId]) -> None: ...
    def settled(self, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: int) -> None: ...


class Ledger:
    def __init__(self, plan: Plan, summary: Summary, table: Callable[[str], Table[Any, Any]]) -> None:
        self.plan = plan
        self.summary = summary
        self.heads: Table[ObjectId, Head] = table("heads")
        self.later: Table[int, Later] = table("later")
        self.present: Table[ObjectId, Refs] = table("present")
        self.left_out: Table[ObjectId, int] = table("left_out")  # recently filtered parents, each with its marker's id
        self.failed: Table[int, ObjectId] = table("failed")
        # How many wait, the id of an older page or 0, then the waiters.
        self.waiters: Table[ObjectId, tuple[Any, ...]] = table("waiters")
        self.wanted: Table[ObjectId, int] = table("wanted")  # a priority inherited from a child
        self.referrers: Table[ObjectId, int] = table("referrers")
        self.doomed: Table[ObjectId, tuple[tuple[int, int], ...]] = table("doomed")  # each delete, and its referrers
        self.late: Table[int, int] = table("late")  # by delete: how many later messages it waits for
        self.strangers: Table[StrangersPage, tuple[tuple[ObjectId, int], ...]] = table("strangers")
        self.strangers_pages: list[StrangersPage] | None = None  # its keys in order, once they are needed
        self.strangers_turn = 0
        # By turn: the place in the pool, how many messages are unsettled, the source and the class.
        self.frames: Table[int, tuple[int, int, str, str]] = table("frames")
        self.pages: Table[Any, Any] = table("pages")
        self.ready = Queues(self.pages, summary.ready)
        self.timers = Queues(self.pages, summary.timers)
        self.chores = Queues(self.pages, summary.chores)
        self.now = 0.0
        self.coming: Container[str] = ()  # the classes that have messages on their way to the ledger
        self.batches: dict[int, Batch] = {}
        self.running: set[ObjectId] = set()
        self.unplaced: list[ObjectId] = []  # heads to look at before the step ends
        self.outdated: dict[ObjectId, None] = {}  # heads that a later version may supersede, to look at before those
        # What the step did, for the store to commit and the actor to tell.
        self.changed_batches: set[int] = set()
        self.freed_frames: list[tuple[int, str, str]] = []
        self.thinned_frames: set[int] = set()  # the turns of those with fewer unsettled messages than before
        self.failures: list[tuple[ObjectId, int, Note]] = []
        self.memos: dict[ObjectId, bytes | None] = {}
        self.follow_ups: list[Any] = []
        self.observer: Observer | None = None

    def counts(self, name: str) -> list[int]:
        if name not in self.summary.counts:
            self.summary.counts[name] = [0] * len(WORDS)
        return self.summary.counts[name]

    def is_active(self, name: str) -> bool:
        return name in self.plan.classes and not self.summary.is_paused(name)

    def new_id(self) -> int:
        self.summary.last_id += 1
        return self.summary.last_id

    def move(self, object_id: ObjectId, head: Head, state: int, note: Note | None) -> None:
        """Changes the state of a head that stays unsettled."""
        message_id, op, refs, was, _, chain = head
        counts = self.counts(object_id[0])
        counts[was] -= 1
        counts[state] += 1
        self.heads.put(object_id, (message_id, op, refs, state, note, chain))
        if "failed" in (WORDS[was], WORDS[state]):
            self.failed.put(message_id, object_id if WORDS[state] == "failed" else None)

    def behind(self, head: Head) -> Iterator[tuple[int, Later]]:
        message_id = head[CHAIN][0] if head[CHAIN] else 0
        while message_id and (later := self.later.get(message_id)):
            yield message_id, later
            message_id = later[3]

    def messages(self, head: Head) -> Iterator[tuple[int, int, Refs, Note | None]]:
        """The id, op, parents and note of each of an object's unsettled messages."""
        yield head[MID], head[OP], head[REFS], head[NOTE]
        yield from ((message_id, *later[:3]) for message_id, later in self.behind(head))

    def annotate(self, object_id: ObjectId, message_id: int, **changes: Any) -> None:
        """Changes the note of an unsettled message, be it a head or behind one."""
        if later := self.later.get(message_id):
            self.later.put(message_id, (*later[:2], noted(later[2], **changes) or None, later[3]))
        elif (head := self.heads.get(object_id)) and head[MID] == message_id:
            self.heads.put(object_id, (*head[:4], noted(head[NOTE], **changes) or None, head[CHAIN]))

    def source_of(self, message_id: int) -> str:
        """For an unsettled message."""
        return self.frames.get(message_id >> POSITION_BITS)[2]  # type: ignore[index]

    def release_frames(self, message_ids: Iterable[int]) -> None:
        for turn, settled in Counter([message_id >> POSITION_BITS for message_id in message_ids]).items():
            place, unsettled, source, name = self.frames.get(turn)  # type: ignore[misc]
            self.frames.put(turn, (place, unsettled - settled, source, name) if unsettled > settled else None)
            if unsettled == settled:
                self.freed_frames.append((place, source, name))
            else:
                self.thinned_frames.add(turn)

    def open_batch(self, batch: Batch) -> None:
        self.batches[batch.id] = batch
        self.changed_batches.add(batch.id)
        if batch.message_ids:
            self.running.update(batch.object_ids)

    def close_batch(self, batch: Batch) -> None:
        del self.batches[batch.id]
        self.changed_batches.add(batch.id)
        if batch.message_ids:
            self.running.difference_update(batch.object_ids)
