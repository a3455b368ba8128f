"""What the receiver's rules need to know of the topology, as plain data."""

from collections.abc import Mapping
from typing import NamedTuple


class ClassPlan(NamedTuple):
    priority: int
    depth: int
    is_table: bool
    latest_wins: bool
    per_source: bool
    cyclic: bool  # its objects could form a cycle
    has_children: bool
    remembered: bool  # whether `present` records its objects; nobody asks about some
    findable: bool  # the target can be asked whether one exists
    holds_parents: bool  # an update or delete holds back the delete of the previous version's parents
    riders: bool  # several messages of one object may share a batch
    largest_batch: int
    defer: tuple[tuple[int, tuple[float, ...]], ...]  # attempts and pauses, for a put and for a delete


class Plan(NamedTuple):
    workers: int
    classes: Mapping[str, ClassPlan]  # those that are routed to the receiver
