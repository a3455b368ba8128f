"""What the receiver's rules need to know of the topology, as plain data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restante.runtime.messages.frames import DELETE
from restante.topology.versioning import Scale


class WaitBudget(NamedTuple):
    """How often a missing object is looked for, and the seconds in between."""

    attempts: int
    pauses: tuple[float, ...]
    asks: bool = False  # its source is asked for it too


class CallPlan(NamedTuple):
    """How the puts, or the deletes, of a class are applied."""

    in_bulk: bool  # one call takes a whole batch
    is_concurrent: bool  # the calls of a batch run side by side
    wait_budget: WaitBudget


class ClassPlan(NamedTuple):
    priority: int
    revision: int
    depth: int  # how many classes lie above it
    is_table: bool
    table: str
    is_transactional: bool  # a call that is not recorded as applied has had no effect
    latest_wins: bool
    per_source: bool
    cyclic: bool  # its objects could form a cycle
    ancestors: tuple[str, ...]  # other classes that are routed here
    has_children: bool
    remembered: bool  # `present` records its objects, since some rule asks about them
    key_log_bytes: int  # the longest log of a table's keys while no rule asks, or 0 if they are not kept
    findable: bool  # the target can be asked whether one exists
    holds_parents: bool  # an update or delete holds back the delete of the previous version's parents
    recorded_parents: tuple[str, ...]  # the classes of those parents that `present` keeps with an object
    deleted_parents: tuple[str, ...]  # parent classes with a delete handler, which no target's row will hold back
    has_found_parents: bool  # one of those has `exists`, so the target may have had objects of this class too
    children_first: bool  # the source is known to name its deletes after those of their children
    holding_children: tuple[str, ...]  # the classes whose messages hold back its deletes
    guards_children: bool  # a handler writes its children, so a row that leaves the filter waits for their messages
    is_filtered: bool
    rivals: tuple[str, ...]  # the sources that share a table's keys, if their routes filter differently
    skips_freely: bool  # it and its ancestors are tables, so any version may supersede another: cycles are applied
    chains_versions: bool  # several messages of one object may share a batch
    largest_batch: int
    batch_seconds: float
    put: CallPlan
    delete: CallPlan
    scale: Scale | None = None  # of its `version=`
    suppliers: tuple[str, ...] = ()  # the sources that can be asked for one of its objects
    has_former: bool = False  # one of them answers with users' code, and not from a table
    is_once: bool = False
    has_states: bool = False  # its messages are read from tables, where quick changes arrive as one

    def calls(self, op: int) -> CallPlan:
        return self.delete if op == DELETE else self.put


class Plan(NamedTuple):
    workers: int
    classes: Mapping[str, ClassPlan]  # those that are routed to the receiver
    calls_at_once: Sequence[int]  # for each worker, or 0 if it makes one call at a time
    rate: float | None  # calls a second

    @property
    def is_concurrent(self) -> bool:
        return any(self.calls_at_once)

    @property
    def urgency(self) -> int:
        """The highest priority."""
        return max((each.priority for each in self.classes.values()), default=1)

    @property
    def has_priorities(self) -> bool:
        return len({each.priority for each in self.classes.values()}) > 1
