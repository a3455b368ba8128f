"""What `status` and `why` say of scheduled messages."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from restante.runtime.messages.frames import Key
from restante.runtime.operations.time_text import time_text
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import schedule
from restante.runtime.store.lmdb_file import Txn


@dataclass
class ScheduleStatus:
    """The scheduled messages of one source and class."""

    source: str
    name: str
    scheduled: int
    next_due: float | None
    ended: schedule.Counts
    is_routed: bool

    def overdue(self, now: float) -> float | None:
        """Seconds since the first fell due, if it has and can be sent."""
        return now - self.next_due if self.is_routed and self.next_due is not None and self.next_due <= now else None

    def as_json(self) -> dict[str, Any]:
        due = None if self.next_due is None else time_text(self.next_due)
        own = {"source": self.source, "name": self.name, "scheduled": self.scheduled, "next_due": due}
        return own | self.ended._asdict()


class Fate(NamedTuple):
    """Where an object's scheduled messages stand at one source."""

    source: str
    state: str  # "scheduled", or that of an Outcome
    text: str  # completes a sentence that begins with the object's title


def is_routed(layout: Layout, stream: Stream) -> bool:
    return stream[0] in layout.app.sources and stream in layout.routes


def schedule_statuses(txn: Txn, layout: Layout) -> list[ScheduleStatus]:
    totals, ended = schedule.totals(txn), schedule.counts(txn)
    return [
        ScheduleStatus(
            *stream,
            totals.get(stream, 0),
            schedule.next_due(txn, [stream]),
            ended.get(stream, schedule.Counts()),
            is_routed(layout, stream),
        )
        for stream in sorted(totals.keys() | (ended.keys() & layout.routes.keys()))
    ]


def fates(txn: Txn, sources: Iterable[str], name: str, key: Key) -> list[Fate]:
    """For each source, what is still scheduled, and then how the last one before that ended."""
    found = []
    for source in sources:
        if waiting := schedule.of_object(txn, (source, name), key):
            text = f"{'has a delete that ' * waiting[0].is_delete}is scheduled for {time_text(waiting[0].due)}"
            more = f", with {len(waiting) - 1:,} more until {time_text(waiting[-1].due)}" * (len(waiting) > 1)
            found.append(Fate(source, "scheduled", text + more))
        if outcome := schedule.last_outcome(txn, (source, name), key):
            found.append(Fate(source, outcome.state, _outcome_text(outcome)))
    return found


def _outcome_text(outcome: schedule.Outcome) -> str:
    text = f"had a message scheduled for {time_text(outcome.due)}, which was "
    if outcome.state == "damaged":
        return text + "damaged, and has not been sent"
    if outcome.cancel_at is None:
        return text + "sent"
    if outcome.state == "cancelled":
        return text + f"cancelled at {time_text(outcome.cancel_at)}"
    return text + f"sent; a cancel at {time_text(outcome.cancel_at)} came too late"
