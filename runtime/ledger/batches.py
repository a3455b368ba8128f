"""What the deferral actor hands to a processing worker, and what the worker reports."""

from collections.abc import Mapping, Sequence

from restante.runtime.ledger.outcomes import Outcome, StillRunning
from restante.runtime.ledger.queues import Timer, TimerQueue
from restante.runtime.messages.object_ids import ObjectIds
from restante.runtime.messages.structs import Opaque, Record, reader, replace

SEVERAL_CYCLES = -2  # stands for the op in a CycleBatch that holds more than one
_APPLY, _CYCLE, _LOOKUP = range(3)


class _Header(Record, kw_only=True, frozen=True):
    id: int
    worker_index: int  # names the worker, and its receipt in the target
    kind: int


class _Batch(_Header, kw_only=True, frozen=True):
    name: str
    op: int
    priority: int
    object_ids: ObjectIds
    message_ids: Sequence[int] = ()
    frame_ids: Mapping[int, int] = {}  # by frame number: where the local pool has the messages
    ordered: bool = False  # a message may depend on an earlier one, so the first that is not applied ends the batch
    redelivered: Sequence[int] = ()  # message ids


class ApplyBatch(_Batch, kw_only=True, frozen=True):
    """Messages of one class and op."""

    kind: int = _APPLY
    in_doubt: Sequence[int] | None = None  # the positions of markers whose row may be somebody else's
    edits: Mapping[int, bytes] | None = None  # by message id: a frame of one message, in place of the stored one


class CycleBatch(_Batch, kw_only=True, frozen=True):
    """Rows that wait for each other, and are applied in one transaction."""

    kind: int = _CYCLE
    ops: Sequence[int]
    edits: Mapping[int, bytes] | None = None


class FiredTimers(Record, frozen=True):
    queue: TimerQueue
    timers: Sequence[Timer]
    deletes: int = 0  # that had been applied by then


class LookupBatch(_Batch, kw_only=True, frozen=True):
    """Asks the target whether parents exist, whether failed deletes are free (the op DELETE), or for rows' versions."""

    kind: int = _LOOKUP
    fired: FiredTimers
    edits: None = None  # each batch is stored with the same number of fields


MessageBatch = ApplyBatch | CycleBatch
Batch = MessageBatch | LookupBatch

_read_header = reader(_Header)
_read_apply, _read_cycle, _read_lookup = reader(ApplyBatch), reader(CycleBatch), reader(LookupBatch)


def read_batch(stored: object) -> Batch:
    kind = _read_header(stored).kind
    return _read_apply(stored) if kind == _APPLY else _read_cycle(stored) if kind == _CYCLE else _read_lookup(stored)


class Outage(Record, frozen=True):
    """The target is away, and the worker pauses."""

    until: float
    reason: str
    seconds: float = 0.0
    resumes: int = 0  # that the worker knew of; a later one clears the pause


class Report(Record, frozen=True):
    batch_id: int
    outcomes: Mapping[int, Outcome]  # by message id, and every other message was applied; for a lookup by position
    seconds: float = 0.0
    serial: int = 0  # of the receipt, if the batch committed one
    outage: Outage | None = None
    found: Sequence[int] = ()  # for a lookup: the positions of the objects that exist, or of the deletes that are free
    memos: Mapping[int, bytes] | None = None  # what handlers remembered: by message id, or for a lookup by position
    follow_ups: Mapping[int, Sequence[Opaque]] | None = None  # what handlers published, by message id
    unanswered: Sequence[int] = ()  # for a lookup: the positions of those for which it raised or died

    @property
    def still_running(self) -> set[int]:
        return {message_id for message_id, outcome in self.outcomes.items() if isinstance(outcome, StillRunning)}

    @property
    def is_final(self) -> bool:
        return not self.still_running

    def corrected_by(self, interim: "Report") -> "Report":
        """For a crash report: it speaks only for the messages that a later interim report left running."""
        running = interim.still_running
        outcomes = {message_id: each for message_id, each in interim.outcomes.items() if message_id not in running}
        outcomes |= {message_id: each for message_id, each in self.outcomes.items() if message_id in running}
        return replace(
            self,
            outcomes=outcomes,
            memos={**(self.memos or {}), **(interim.memos or {})},
            follow_ups={**(self.follow_ups or {}), **(interim.follow_ups or {})},
        )


read_report = reader(Report)
