"""All failed messages of a node in little memory, to group, filter and page without reading the stores again."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from restante.runtime.ledger.records import FailureRecord
from restante.runtime.ledger.transitions import NEEDS_OPERATOR
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.error_groups import ErrorGroup, ErrorGroups, Symptom
from restante.runtime.operations.failures import failure_id
from restante.runtime.operations.ledger_view import view
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, unformed
from restante.runtime.store.damage import naming_damage

_A_STEP = 2048


class Indexed(NamedTuple):
    symptom: Symptom
    object_id: ObjectId
    number: int
    attempts: int
    failed_at: float | None
    is_at_source: bool

    @property
    def id(self) -> str:
        return failure_id(self.symptom.place, self.object_id, self.number)


class Filter(NamedTuple):
    place: str | None = None
    name: str | None = None
    text: str | None = None  # part of the error
    group: str | None = None


class FailureIndex:
    """Another thread may ask it while it is being filled."""

    def __init__(self) -> None:
        self.is_whole = False
        self._failures: list[Indexed] = []
        self._symptoms: dict[Symptom, Symptom] = {}  # so that equal ones share their memory
        self._groups = ErrorGroups()

    def fill(self, context: NodeContext) -> Iterator["FailureIndex"]:
        """Yields itself after each part."""
        failures = _read(context)
        while some := list(islice(failures, _A_STEP)):
            for place, object_id, is_delete, number, record, is_at_source in some:
                symptom = Symptom(place, object_id.name, is_delete, record.error)
                self._groups.add(symptom := self._symptoms.setdefault(symptom, symptom))
                at = record.history[-1].at if record.history else None
                self._failures.append(
                    Indexed(symptom, object_id, number, record.attempts + record.crashes, at, is_at_source)
                )
            yield self
        # So a row keeps its position while others fail, whatever part of the ledger each is read from.
        self._failures = sorted(self._failures, key=lambda each: (each.symptom.place, each.number))
        self.is_whole = True
        yield self

    def matching(self, wanted: Filter) -> list[Indexed]:
        failures, text = list(self._failures), (wanted.text or "").casefold()
        if not any(wanted):
            return failures
        symptoms = {
            each
            for each in (self._groups.members(wanted.group) if wanted.group else list(self._symptoms))
            if wanted.place in (None, each.place) and wanted.name in (None, each.name) and text in each.error.casefold()
        }
        return [each for each in failures if each.symptom in symptoms]

    def groups(self, failures: list[Indexed]) -> list[ErrorGroup]:
        return self._groups.largest_first(Counter(each.symptom for each in failures))


def _read(context: NodeContext) -> Iterator[tuple[str, ObjectId, bool, int, FailureRecord, bool]]:
    with naming_damage(context.node.path), context.node.read() as txn:
        for address, failure in unformed.items(txn):
            yield address.source, address.object_id, False, failure.position, failure, True
    for receiver in context.app.receivers:
        with context.pool(receiver).read() as txn:
            summary = local_pool.read_summary(txn)
        if any(summary.count(name, *NEEDS_OPERATOR) for name in summary.counts):
            with view(context, receiver) as seen:
                object_ids = (object_id for _, object_id in seen.ledger.failed.items())
                while some := list(islice(object_ids, _A_STEP)):
                    for object_id, head in zip(some, map(seen.ledger.heads.read_ahead(some), some)):
                        if head and head.state in NEEDS_OPERATOR:
                            yield receiver, object_id, head.op != PUT, head.message_id, head.note, False
