"""What the deferral actor hands to a processing worker, and what the worker reports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restante.runtime.ledger.lifecycle import ObjectId

APPLY, TOGETHER, LOOKUP = range(3)
CYCLES = -2  # the op of a TOGETHER batch that holds more than one


class Batch(NamedTuple):
    id: int
    worker_index: int  # names the worker, and its receipt in the target
    kind: int
    name: str
    op: int
    priority: int
    object_ids: Sequence[ObjectId]
    message_ids: Sequence[int]
    frames: Mapping[int, int]  # where the local pool keeps the frame of each turn
    ordered: bool = False  # a message may depend on an earlier one, so the first trouble ends the batch
    redelivered: Sequence[int] = ()
    extra: Any = None  # TOGETHER: each message's op. LOOKUP: the timers that asked. APPLY: markers in doubt.
    edits: Mapping[int, bytes] | None = None  # frames of one message, which stand in for stored ones


RETURNED, MAYBE, RUNNING, ERROR, CRASHED, NEEDS, BLOCKED = range(7)
ABSENT, DROPPED, PASSED, REFUSED, RELINKED, KNOTTED, BUSY, IN_DOUBT = range(7, 15)
"""What became of a message that was not applied:

RETURNED  not started                      NEEDS    the handler raised MissingParent
MAYBE     started, with an unknown result  BLOCKED  another row has to change first
RUNNING   still the worker's               ABSENT   a parent that was applied is not in the target
ERROR     the call raised                  DROPPED  lost, as its promise allows
CRASHED   the worker died in the call      PASSED, REFUSED  by the filter, for an undecided message
RELINKED  its class has changed since it was stored, and it has other parents now
KNOTTED   its cycle of rows cannot be applied even together, until one of them changes
BUSY      another transaction holds a lock that it needs, which uses no attempt
IN_DOUBT  it is a marker, and would remove a row that this route may not have brought
"""


class Trouble(NamedTuple):
    outcome: int
    error: str = ""
    kind: str = ""
    traceback: str = ""
    # ERROR: attempts and pauses, if it may be retried. CRASHED: the call's size. RELINKED: a frame and its parents.
    # ABSENT: an object. NEEDS and BLOCKED: objects, of which `error` speaks as {}.
    detail: Any = None


class Outage(NamedTuple):
    until: float
    reason: str
    seconds: float = 0.0
    resumes: int = 0  # that the worker knew of; a later one clears the pause


class Report(NamedTuple):
    batch: int
    troubles: Mapping[int, Trouble]  # by message id; every other message of the batch was applied
    seconds: float = 0.0
    serial: int = 0  # of the receipt, if the batch committed one
    outage: Outage | None = None
    found: Sequence[int] = ()  # LOOKUP: the positions of the objects that exist, or of the deletes that are free
    memos: Mapping[int, bytes] | None = None  # what was remembered: by message id, or for a LOOKUP by position
    follow_ups: Mapping[int, Sequence[Any]] | None = None  # stored drafts, by message id
    unanswered: Sequence[int] = ()  # LOOKUP: the positions of those for which it raised or died

    @property
    def is_final(self) -> bool:
        return not any(trouble.outcome == RUNNING for trouble in self.troubles.values())

    def after(self, interim: "Report") -> "Report":
        """A will, corrected by what an interim report had settled."""
        running = {message_id for message_id, trouble in interim.troubles.items() if trouble.outcome == RUNNING}
        troubles = {
            message_id: trouble for message_id, trouble in interim.troubles.items() if message_id not in running
        }
        return self._replace(
            troubles=troubles
            | {message_id: trouble for message_id, trouble in self.troubles.items() if message_id in running},
            memos={**(self.memos or {}), **(interim.memos or {})},
            follow_ups={**(self.follow_ups or {}), **(interim.follow_ups or {})},
        )

    @classmethod
    def read(cls, record: Sequence[Any]) -> "Report":
        report = cls(*record)
        troubles = {message_id: Trouble(*trouble) for message_id, trouble in record[1].items()}
        return report._replace(troubles=troubles, outage=report.outage and Outage(*report.outage))
