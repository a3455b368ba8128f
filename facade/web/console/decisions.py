"""Retries and discards, in two steps: the first says what would happen, and the second acts on just those messages."""

import secrets
import threading
from typing import Any, NamedTuple

from restante.runtime.faults.text import counted
from restante.runtime.ledger import commands
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations import outcome_text
from restante.runtime.operations.review import Review
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import UsageError

_OPEN = 8  # proposals that are kept
_NAMED = 5


class Chosen(NamedTuple):
    place: str
    object_id: ObjectId
    number: int
    is_delete: bool

    @property
    def title(self) -> str:
        return f"{'the delete of ' * self.is_delete}{self.object_id.title} at {self.place}"


class Decisions:
    def __init__(self, context: NodeContext, review: Review) -> None:
        self._context = context
        self._review = review
        self._proposals: dict[str, tuple[str, list[Chosen]]] = {}
        self._lock = threading.Lock()

    def propose(self, verb: str, chosen: list[Chosen]) -> dict[str, Any]:
        if not chosen:
            raise UsageError("No such message is failed any more, so nothing was changed.")
        with self._lock:
            kept = list(self._proposals.items())[1 - _OPEN :]
            self._proposals = dict([*kept, (id_ := secrets.token_hex(8), (verb, chosen))])
        what, remarks = chosen[0].title if len(chosen) == 1 else counted(len(chosen), "message"), []
        if verb == commands.DISCARD:
            stranding = outcome_text.stranding(self._context, [(each.place, each.object_id) for each in chosen])
            remarks.append(stranding or "No other message is left waiting by that.")
            if deletes := sum(each.is_delete for each in chosen):
                remarks.append(f"The target keeps the object of {counted(deletes, 'delete')}.")
            if any(each.mirror for end in self._context.app.receivers.values() for each in end.tables.values()):
                remarks.append(
                    "The copy then differs from its source, until the row changes or `verify --repair` runs."
                )
        named = [each.title for each in chosen[:_NAMED]] * (len(chosen) > 1)
        named += [f"and {len(chosen) - _NAMED:,} more"] * (len(chosen) > _NAMED)
        question = f"Retry {what}?" if verb == commands.RETRY else f"Discard {what} for good?"
        return {"proposal": id_, "count": len(chosen), "question": question, "remarks": remarks, "named": named}

    def decide(self, proposal: str) -> str:
        with self._lock:
            if not (found := self._proposals.pop(proposal, None)):
                raise UsageError("That question has been answered, or has lapsed; choose the messages again.")
        verb, chosen = found
        standing = self._review.standing((each.place, each.object_id, each.number) for each in chosen)
        text = outcome_text.of_decision(self._context, verb, self._review.decide(verb, standing))
        gone = len(chosen) - len(standing)
        return text + f" No longer failed, and left alone: {gone:,}." * bool(gone)
