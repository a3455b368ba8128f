"""What the deferral actor hands to a processing worker, and what the worker reports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restante.runtime.rules.lifecycle import Obj

APPLY, TOGETHER, LOOKUP = range(3)


class Batch(NamedTuple):
    id: int
    slot: int  # names the worker, and its receipt in the target
    kind: int
    name: str
    op: int
    priority: int
    objs: Sequence[Obj]
    mids: Sequence[int]
    frames: Mapping[int, int]  # where the local pool keeps the frame of each turn
    ordered: bool = False  # a message may depend on an earlier one, so the first trouble ends the batch
    redelivered: Sequence[int] = ()
    extra: Any = None  # TOGETHER: each message's op. LOOKUP: the timers that asked.
    edits: Mapping[int, bytes] | None = None  # frames of one message, which stand in for stored ones


RETURNED, MAYBE, RUNNING, ERROR, CRASHED, NEEDS, BLOCKED, ABSENT, DROPPED, PASSED, REFUSED = range(11)
"""What became of a message that was not applied:

RETURNED  not started                      NEEDS    the handler raised MissingParent
MAYBE     started, with an unknown result  BLOCKED  another row has to change first
RUNNING   still the worker's               ABSENT   a parent that was applied is not in the target
ERROR     the call raised                  DROPPED  lost, as its promise allows
CRASHED   the worker died in the call      PASSED, REFUSED  by the filter, for an undecided message
"""


class Trouble(NamedTuple):
    outcome: int
    error: str = ""
    kind: str = ""
    traceback: str = ""
    detail: Any = None  # ERROR: attempts and pauses, if it may be retried. CRASHED: the call's size. Else an object.


class Outage(NamedTuple):
    until: float
    reason: str


class Report(NamedTuple):
    batch: int
    troubles: Mapping[int, Trouble]  # by message id; every other message of the batch was applied
    seconds: float = 0.0
    serial: int = 0  # of the receipt, if the batch committed one
    outage: Outage | None = None
    found: Sequence[int] = ()  # LOOKUP: the positions of the objects that exist

    @property
    def is_final(self) -> bool:
        return not any(trouble.outcome == RUNNING for trouble in self.troubles.values())

    @classmethod
    def read(cls, record: Sequence[Any]) -> "Report":
        report = cls(*record)
        troubles = {mid: Trouble(*trouble) for mid, trouble in record[1].items()}
        return report._replace(troubles=troubles, outage=report.outage and Outage(*report.outage))
