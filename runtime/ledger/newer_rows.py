"""Asks a table for the versions of rows whose messages are waiting. One that its row supersedes need not wait.

A worker compares each message that it gets. But an old event may wait for a parent that is long gone, and an old delete
for children that are there to stay.
"""

from collections.abc import Sequence

from restante.runtime.ledger.batches import LookupBatch, Report
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.outcomes import Outdated
from restante.runtime.ledger.queues import Timer
from restante.runtime.ledger.readiness import classify
from restante.runtime.ledger.settling import settle_outdated
from restante.runtime.ledger.transitions import PARKED
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.scales import is_older


def _is_parked(ledger: Ledger, object_id: ObjectId) -> bool:
    head = ledger.heads.get(object_id)
    return head is not None and head.state in PARKED and object_id not in ledger.running


def worth_asking_for(ledger: Ledger, due: Sequence[Timer]) -> list[ObjectId]:
    named = dict.fromkeys(object_id for timer in due for object_id in timer.object_ids)
    return [object_id for object_id in named if _is_parked(ledger, object_id)]


def after_lookup(ledger: Ledger, batch: LookupBatch, report: Report) -> None:
    """The answer may be old. That does no harm, since a row's version never goes back."""
    for at, outcome in report.outcomes.items():
        if isinstance(outcome, Outdated) and _is_parked(ledger, object_id := batch.object_ids[at]):
            own = ledger.versions.get(ledger.heads.require(object_id).message_id)
            if own is not None and is_older(own, outcome.row_version):
                settle_outdated(ledger, object_id, outcome.row_version)
    classify(ledger)
