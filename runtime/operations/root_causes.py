"""Finds what holds messages up: failures, objects that are missing, and receivers that stand still."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from restante.runtime.faults.text import counted
from restante.runtime.ledger import causes
from restante.runtime.ledger.causes import Cause, Tracer
from restante.runtime.ledger.transitions import BEHIND, RUNNABLE
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.error_groups import ErrorGroup, ErrorGroups, Symptom
from restante.runtime.operations.findings import Finding, app_arguments
from restante.runtime.operations.ledger_view import LedgerView, view
from restante.runtime.operations.standstills import Standstill, standstills
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.why import Why
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node, unformed
from restante.runtime.store.damage import DamagedStore, naming_damage
from restante.runtime.store.unformed import Address, SourceFailure

FAILED, RETRIED, MISSING, OTHER = "failed", "retrying", "missing", "other"  # the kinds of root that is an object


@dataclass
class Causes:
    largest: list[Finding] = field(default_factory=list)
    total: int = 0  # that were seen
    is_sampled: bool = False
    is_traced: bool = True  # False while only the counts are known
    held: Counter[str] = field(default_factory=Counter)  # messages, by the kind of their root
    standstills: list[Standstill] = field(default_factory=list)


def root_causes(
    context: NodeContext,
    receivers: Sequence[str],
    most: int = 20,
    *,
    status: Status | None = None,
    app_name: str = "APP",
    exact: bool = False,
) -> Causes:
    """Those that hold the most messages. A file that is damaged is left out, and noted in the status."""
    status = status or StatusReader(context.app).inspect()
    search = _Search(context, status, app_name, most, exact)
    for receiver in [None, *receivers]:
        try:
            search.at_sources() if receiver is None else search.at_receiver(receiver)
        except DamagedStore as error:
            status.note_damage(error)
    found = search.found
    found.largest = [finding for _, finding in sorted(search.ranked, key=lambda each: -each[0])[:most]]
    return found


@dataclass
class _Search:
    context: NodeContext
    status: Status
    app_name: str
    most: int
    exact: bool
    found: Causes = field(default_factory=Causes)
    ranked: list[tuple[int, Finding]] = field(default_factory=list)  # each after the messages that it accounts for

    def __post_init__(self) -> None:
        self._why, self._app = Why(self.context, self.app_name), app_arguments(self.context.app, self.app_name)

    def at_sources(self) -> None:
        groups, firsts = ErrorGroups(), dict[Symptom, tuple[Address, SourceFailure]]()
        with naming_damage(self.context.node.path), self.context.node.read() as txn:
            every = causes.interval(node.UNFORMED.count(txn), exact=self.exact)
            for address, failure in unformed.items(txn, every):
                groups.add(symptom := Symptom(address.source, address.name, False, failure.error), every)
                firsts.setdefault(symptom, (address, failure))
        self.found.is_sampled |= every > 1
        self.found.total += len(largest := groups.largest_first())
        for group in largest[: self.most]:
            is_alone = group.messages == every
            own = (
                self._why.unformed(*firsts[group.members[0]]) if is_alone else self._of_group(group, FAILED, every == 1)
            )
            self.ranked.append((1 if is_alone else group.messages, own))

    def at_receiver(self, receiver: str) -> None:
        own = self.status.receivers[receiver]
        stills = standstills(receiver, own, self._app)
        if any(counts[state] for counts in own.classes.values() for state in ("waiting", "retrying", "failed")):
            with view(self.context, receiver) as seen:
                self._trace(seen, stills)
        self.found.standstills += stills
        self.found.total += len(stills)
        self.ranked += [(each.finding.holds, each.finding) for each in stills]

    def _trace(self, seen: LedgerView, stills: list[Standstill]) -> None:
        ledger, tracer = seen.ledger, Tracer(seen.ledger)
        roots = tracer.roots(exact=self.exact)
        self.found.is_sampled |= tracer.has_sampled
        queued = seen.unadmitted([each.object_id for each in roots if not ledger.heads.get(each.object_id)])
        alone: list[Cause] = []
        erring: dict[str, dict[Symptom, list[Cause]]] = {FAILED: defaultdict(list), RETRIED: defaultdict(list)}
        for root in roots:
            object_id, head = root.object_id, ledger.heads.get(root.object_id)
            if object_id in queued or object_id in ledger.running or (head and head.state in (*RUNNABLE, BEHIND)):
                # What is on its way is no cause, unless its receiver stands still.
                for still in islice((each for each in stills if each.stops(object_id.name)), 1):
                    still.finding.holds += root.holds
                    still.finding.is_exact &= root.is_exact
                continue
            if head and (kind := head.state.word) in erring:
                erring[kind][Symptom(seen.receiver, object_id.name, head.op != PUT, head.note.error)].append(root)
            else:
                kind = OTHER if head or ledger.present.get(object_id) is not None else MISSING
                alone.append(root)
            self.found.held[kind] += root.holds
        for kind, own in erring.items():
            alone += self._group(kind, own)
        self.found.total += len(alone)
        for root in tracer.largest(alone, self.most):
            finding = self._why.describe(seen, tracer, root.object_id, search=False)
            finding.holds, finding.is_exact = root.holds, root.is_exact
            self.ranked.append((root.holds + (finding.state == FAILED), finding))

    def _group(self, state: str, roots: dict[Symptom, list[Cause]]) -> list[Cause]:
        """Counts those with one error as one cause, and returns the others."""
        groups, alone = ErrorGroups(), list[Cause]()
        for symptom, own in roots.items():
            groups.add(symptom, sum(root.stands_for for root in own))
        for group in groups.largest_first():
            if len(members := [root for symptom in group.members for root in roots[symptom]]) == 1:
                alone += members
                continue
            count = max(group.messages, len(members))
            finding = self._of_group(
                group._replace(messages=count), state, {root.stands_for for root in members} == {1}
            )
            finding.holds, finding.is_exact = sum(root.holds for root in members), members[0].is_exact
            self.ranked.append((count + finding.holds, finding))
            self.found.total += 1
        return alone

    def _of_group(self, group: ErrorGroup, state: str, is_exact: bool) -> Finding:
        place, name, is_delete, error = group.symptom
        title = counted(group.messages, f"{name} {'delete' if is_delete else 'message'}", is_exact=is_exact)
        finding = Finding(
            place, name, None, title[0].upper() + title[1:], state, f"are retrying: {error}", group=group.id
        )
        if state == FAILED:
            finding.text = f"have failed: {error}"
            finding.remedy = f"restante errors {self._app} retry --group {group.id}"
        return finding


def stranded_by(context: NodeContext, discarded: Sequence[tuple[str, ObjectId]]) -> tuple[int, bool]:
    """How many messages wait for those of these objects, at these receivers or sources, and whether that is all."""
    count, is_all = 0, True
    for receiver in context.app.receivers:
        if own := [
            object_id if place == receiver else _at_receiver(context, place, object_id)
            for place, object_id in discarded
            if place == receiver or place in context.layout.sources_of(receiver, object_id.name)
        ]:
            with view(context, receiver) as seen:
                more, is_whole = Tracer(seen.ledger).stranded_by(own)
            count, is_all = count + more, is_all and is_whole
    return count, is_all


def _at_receiver(context: NodeContext, source: str, object_id: ObjectId) -> ObjectId:
    is_per_source = context.app.classes[object_id.name].scope == "source"
    return ObjectId.of(object_id.name, object_id.key, source if is_per_source else None)
