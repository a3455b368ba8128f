"""The state of one receiver: what is unsettled, what is present in the target, and who waits for whom.

Invariants:
- An object with unsettled messages has a head, the first of them. Only a head is ever ready, waiting or failed; the
  others are queued behind it. That gives order per object.
- Heads are the truth. Ready queues, waiter lists and timers hold hints, and each use checks the head.
- A head that is not running is in a ready queue, or on the waiter list of the object it waits for, or has a timer, or
  is failed, or is a delete with children to wait for.
- Heads that wait for each other, in whatever way, are found by `cycles` and set free or failed.
- One actor changes the ledger, and each step commits whole. So a parent cannot be applied unseen while its child is
  being parked.
- Only this class writes heads, queued versions and counts, and it holds each change of state against `transitions`.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from restante.runtime.ledger import formats, transitions
from restante.runtime.ledger.arrivals import Arrivals
from restante.runtime.ledger.batches import Batch
from restante.runtime.ledger.effects import Effects, NewFailure
from restante.runtime.ledger.queues import MessagePage, ObjectPage, Queues, Timer
from restante.runtime.ledger.records import (
    POSITION_BITS,
    ChildrenPage,
    Head,
    Message,
    Note,
    Objects,
    QueuedVersion,
    VersionQueue,
    frame_number_of,
)
from restante.runtime.ledger.summary import Summary
from restante.runtime.ledger.tables import Format, Journaled, K, ReadOnlyTable, Stored, Table, V
from restante.runtime.ledger.transitions import (
    APPLIED,
    BEHIND,
    DISCARDED,
    NEEDS_OPERATOR,
    NEW,
    READY,
    SUPERSEDED,
    State,
)
from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import reader, replace
from restante.runtime.scheduling.plan import Plan

_read_timer, _read_number, _read_bytes = reader(Timer), reader(int), reader(bytes)


class Observer(Protocol):
    """Hears what a step does, for tracing. It changes nothing."""

    def admitted(self, first_id: int, object_ids: Sequence[ObjectId], frame: FrameView) -> None: ...
    def looked_at(self, object_ids: Sequence[ObjectId]) -> None: ...
    def settled(self, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None: ...


class Ledger:
    def __init__(self, plan: Plan, summary: Summary, stored: Callable[[str], Stored], batches: Iterable[Batch]) -> None:
        """`stored` gives each table by the name that it has on disk."""
        self.plan = plan
        self.summary = summary
        self.tables: dict[str, Journaled] = {}

        def table(name: str, format_: Format[K, V]) -> Table[K, V]:
            self.tables[name] = made = Table(stored(name), format_)
            return made

        self._heads = table("heads", formats.HEADS)
        self._queued = table("later", formats.QUEUED)
        self.heads: ReadOnlyTable[ObjectId, Head] = self._heads
        self.queued: ReadOnlyTable[int, QueuedVersion] = self._queued  # by message id
        self.present = table("present", formats.PRESENT)  # what the target is known to have
        self.filtered_parents = table("left_out", formats.FILTERED_PARENTS)  # each with its marker's id
        self.failed = table("failed", formats.FAILED)  # by message id, so that operators need not read every head
        self.waiters = table("waiters", formats.WAITERS)  # by the object that they wait for
        self.inherited_priorities = table("wanted", formats.NUMBERS_BY_OBJECT)  # of parents, from their children
        self.referrers = table("referrers", formats.NUMBERS_BY_OBJECT)  # these three are explained in deletes.py
        self.pending_deletes = table("doomed", formats.PENDING_DELETES)
        self.late_referrers = table("late", formats.NUMBERS_BY_MESSAGE)
        self.possible_children = table("strangers", formats.POSSIBLE_CHILDREN)
        self.versions = table("versions", formats.VERSIONS)  # these two are explained in lateness.py
        self.last_versions = table("last_versions", formats.LAST_VERSIONS)
        self.requests = table("requests", formats.REQUESTS)  # by the parent that was asked for
        self.frames = table("frames", formats.FRAMES)  # by frame number
        self.pages = table("pages", formats.PAGES)  # of the queues, and of long waiter lists

        self.ready = Queues(self.pages, summary.ready, ObjectPage, ObjectPage.read)
        self.ready_cycles = Queues(self.pages, summary.ready, MessagePage, MessagePage.read)
        self.timers = Queues(self.pages, summary.timers, Timer, _read_timer)
        self.pages_to_wake = Queues(self.pages, summary.chores, int, _read_number)
        self.parents_to_forget = Queues(self.pages, summary.chores, MessagePage, MessagePage.read)
        self.key_logs = Queues(self.pages, summary.chores, bytes, _read_bytes)

        self.children_pages: list[ChildrenPage] | None = None  # the keys of `possible_children`, sorted when needed
        self.next_page_to_trim = 0  # an index into those
        self.observer: Observer | None = None
        self.batches: dict[int, Batch] = {}
        self.running: set[ObjectId] = set()

        # For the step in progress.
        self.now = 0.0
        self.arrivals: Arrivals | None = None
        self.to_classify: list[ObjectId] = []  # heads that may have to become ready, or to wait
        self.to_supersede: dict[ObjectId, None] = {}  # heads that a later version may supersede; these go first
        self.effects = Effects()

        for batch in batches:
            self.open_batch(batch)
        self.effects = Effects()

    @property
    def coming(self) -> Container[str]:
        """The classes that have messages on their way to the ledger."""
        return self.arrivals or ()

    def take_effects(self) -> Effects:
        """Ends a step."""
        effects, self.effects = self.effects, Effects()
        effects.follow_ups_id = self.new_id() if effects.follow_ups else 0
        effects.changes = {name: own for name, table in self.tables.items() if (own := table.take_changes()).keys}
        return effects

    def is_active(self, name: str) -> bool:
        return name in self.plan.classes and not self.summary.is_paused(name)

    def new_id(self) -> int:
        self.summary.last_id += 1
        return self.summary.last_id

    def behind(self, head: Head) -> Iterator[tuple[int, QueuedVersion]]:
        message_id = head.queue.first_id if head.queue else 0
        while message_id and (version := self.queued.get(message_id)):
            yield message_id, version
            message_id = version.next_id

    def messages(self, head: Head) -> Iterator[tuple[int, Message]]:
        """Each of an object's unsettled messages, with its id."""
        yield head.message_id, head
        yield from self.behind(head)

    def source_of(self, message_id: int) -> str:
        """For an unsettled message."""
        return self.frames.require(frame_number_of(message_id)).source

    # Changes of state.

    def _count(self, name: str, was: State | None, state: State, messages: int = 1) -> None:
        transitions.check(was, state)
        if (counts := self.summary.counts.get(name)) is None:
            counts = self.summary.counts[name] = [0] * len(State)
        counts[state] += messages
        if was is not None:
            counts[was] -= messages

    def _count_all(self, name: str, heads: Iterable[Head], state: State) -> None:
        states = [head.state for head in heads]
        for was in set(states):
            self._count(name, was, state, states.count(was))

    def add_heads(self, name: str, heads: Mapping[ObjectId, Head]) -> None:
        """For objects that have none. Each is READY until it is classified, which the same step has to do."""
        self._count(name, NEW, READY, len(heads))
        self._heads.put_all(heads)

    def queue_behind(self, object_id: ObjectId, head: Head, message_id: int, version: QueuedVersion) -> None:
        self._count(object_id.name, NEW, BEHIND)
        self._queued.put(message_id, version)
        queue = VersionQueue(message_id, message_id, 1)
        if before := head.queue:
            self._queued.put(before.last_id, replace(self.queued.require(before.last_id), next_id=message_id))
            queue = VersionQueue(before.first_id, message_id, before.length + 1)
        self._heads.put(object_id, replace(head, queue=queue))

    def put_ahead(self, object_id: ObjectId, head: Head, note: Note, first: Head) -> None:
        """Queues a head, with this note, behind a new one. That is READY until it is classified."""
        self._count(object_id.name, head.state, BEHIND)
        self._count(object_id.name, NEW, READY)
        self.failed.put(head.message_id, None)
        rest = head.queue or VersionQueue(0, head.message_id, 0)
        self._queued.put(head.message_id, QueuedVersion(head.op, head.parents, note or None, rest.first_id))
        self._heads.put(object_id, replace(first, queue=VersionQueue(head.message_id, rest.last_id, rest.length + 1)))

    def move(self, object_id: ObjectId, head: Head, state: State, note: Note) -> None:
        """Changes the state and the note of a head that stays unsettled."""
        self._count(object_id.name, head.state, state)
        self._heads.put(object_id, replace(head, state=state, stored_note=note or None))
        if state in NEEDS_OPERATOR or head.state in NEEDS_OPERATOR:
            self.failed.put(head.message_id, object_id if state in NEEDS_OPERATOR else None)

    def move_all(self, name: str, heads: Mapping[ObjectId, Head], state: State) -> None:
        """A quicker `move` for heads that have no note, and so are not failed."""
        self._count_all(name, heads.values(), state)
        self._heads.put_all(
            {each: Head(old.message_id, old.op, old.parents, state, None, old.queue) for each, old in heads.items()}
        )

    def fail(self, object_id: ObjectId, head: Head, state: State, note: Note) -> None:
        """Sets a head aside for an operator: as FAILED, or as ORPHANED if it stays on a waiter list."""
        note = replace(note, due=None).with_event(self.now, f"failed: {note.error}")
        self.move(object_id, head, state, note)
        self.effects.failures.append(NewFailure(object_id, head.message_id, note))
        self.to_supersede[object_id] = None

    def end_heads(self, name: str, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None:
        """Removes heads that are settled. `settling.settle` does all that has to follow."""
        self._count_all(name, heads, state)
        self._heads.remove_all(object_ids)
        if state is not APPLIED:  # which no failed head becomes
            self.failed.put_all({head.message_id: None for head in heads if head.state in NEEDS_OPERATOR})

    def advance(self, object_id: ObjectId, queue: VersionQueue) -> Head:
        """Makes the next queued version the head. It stays BEHIND until it is classified."""
        version = self.queued.require(queue.first_id)
        rest = VersionQueue(version.next_id, queue.last_id, queue.length - 1) if version.next_id else None
        self._queued.put(queue.first_id, None)
        self._heads.put(
            object_id, head := Head(queue.first_id, version.op, version.parents, BEHIND, version.stored_note, rest)
        )
        return head

    def discard_unadmitted(self, name: str, messages: int) -> None:
        self._count(name, NEW, DISCARDED, messages)

    def supersede_late(self, object_id: ObjectId, message: Head) -> None:
        """For a message that is being admitted, and never becomes a head."""
        if self.observer:
            self.observer.settled([object_id], [message], SUPERSEDED)
        self._count(object_id.name, NEW, SUPERSEDED)
        self.release_frames([message])

    # Changes that leave the state as it is.

    def set_note(self, object_id: ObjectId, message_id: int, note: Note) -> None:
        """For a head or a queued version."""
        if version := self.queued.get(message_id):
            self._queued.put(message_id, replace(version, stored_note=note or None))
        else:
            self._heads.put(object_id, replace(self.heads.require(object_id), stored_note=note or None))

    def set_op(self, object_id: ObjectId, op: int) -> None:
        self._heads.put(object_id, replace(self.heads.require(object_id), op=op))

    def set_parents(self, object_id: ObjectId, parents: Objects, note: Note) -> None:
        self._heads.put(object_id, replace(self.heads.require(object_id), parents=parents, stored_note=note or None))

    # Frames and batches.

    def release_frames(self, heads: Iterable[Head]) -> None:
        """For messages that have settled."""
        numbers = [head.message_id >> POSITION_BITS for head in heads]
        # A key with many versions settles them one by one, and making a Counter costs more than the rest of that.
        for number, settled in (Counter(numbers) if len(numbers) > 1 else dict.fromkeys(numbers, 1)).items():
            frame = self.frames.require(number)
            if frame.unsettled > settled:
                self.frames.put(number, replace(frame, unsettled=frame.unsettled - settled))
                self.effects.thinned_frames.add(number)
            else:
                self.frames.put(number, None)
                self.effects.freed_frames.append(frame)

    def open_batch(self, batch: Batch) -> None:
        self.batches[batch.id] = self.effects.opened_batches[batch.id] = batch
        if batch.message_ids:
            self.running.update(batch.object_ids)

    def close_batch(self, batch: Batch) -> None:
        self.effects.closed_batches[batch.id] = self.batches.pop(batch.id)
        self.effects.opened_batches.pop(batch.id, None)
        if batch.message_ids:
            self.running.difference_update(batch.object_ids)
