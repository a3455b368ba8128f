"""Answers "why has this not arrived?", for one object or for all that is stuck."""

import shlex
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from restante.runtime.ledger import left_out, waiters
from restante.runtime.ledger.causes import Tracer
from restante.runtime.ledger.ledger import FOUND, Ledger
from restante.runtime.ledger.lifecycle import CHAIN, NOTE, OP, ORPHANED, STATE, WORDS, ObjectId, title
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, Key
from restante.runtime.operations.reading import LedgerView, key_text, view
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node

_LONGEST_CHAIN = 20


@dataclass
class Finding:
    """Where one object stands at one receiver, or at its source."""

    place: str
    name: str
    key: str
    title: str
    state: str  # a message's state, or "missing", "unknown" or "registered"
    text: str  # completes a sentence that begins with the title
    remedy: str = ""
    holds: int = 0  # other messages
    is_exact: bool = True
    chain: list["Finding"] = field(default_factory=list)  # what it waits for, down to the root

    @property
    def sentence(self) -> str:
        text = f"{self.title} {self.text}".rstrip(".")
        held = f"{'' if self.is_exact else 'about '}{self.holds:,} message{'s' * (self.holds != 1)}"
        if not self.holds:
            return f"{text}."
        return f"{text} and holds {held}." if self.state == "missing" else f"{text}. It holds {held}."

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "sentence": self.sentence, "chain": [link.as_json() for link in self.chain]}


class Causes(NamedTuple):
    largest: list[Finding]
    total: int  # that were seen
    is_sampled: bool


def _blocked_by(ledger: Ledger, row: ObjectId) -> str:
    """Names a message that the target refuses for this row: by a reference, or by a unique value."""
    for object_id in islice(waiters.of(ledger, row), _LONGEST_CHAIN):
        if (head := ledger.heads.get(object_id)) and (note := head[NOTE]) and note.get("kind") == "Blocked":
            return f"{'' if head[OP] == PUT else 'the delete of '}{title(object_id)}"
    return ""


class Why:
    def __init__(self, context: NodeContext, app_name: str = "APP") -> None:
        self._context = context
        self._app = shlex.quote(app_name)

    def _command(self, verb: str, object_id: ObjectId, place: str) -> str:
        words = [object_id[0], key_text(object_id[1])]
        dashes = "-- " if any(word.startswith("-") for word in words) else ""
        options = ["--at", place, *(["--source", object_id[2]] if object_id[2:] else [])]
        return f"restante errors {self._app} {verb} {shlex.join(options)} {dashes}{shlex.join(words)}"

    def about(self, name: str, keys: list[Key], receivers: list[str]) -> list[Finding]:
        """`keys` are the readings of one key. Findings at sources come first."""
        findings = [finding for key in keys for finding in self._at_sources(name, key)]
        for receiver in receivers:
            if not (sources := self._context.layout.sources_of(receiver, name)):
                continue
            scopes = [(source,) for source in sources] if self._context.app.classes[name].scope == "source" else [()]
            with view(self._context, receiver) as seen:
                tracer = Tracer(seen.ledger)
                all_ = [self._traced(seen, tracer, (name, key, *scope)) for key in keys for scope in scopes]
            findings += [finding for finding in all_ if finding.state != "unknown"] or all_[:1]
        return findings

    def _traced(self, seen: LedgerView, tracer: Tracer, object_id: ObjectId) -> Finding:
        finding, chain = self._describe(seen, tracer, object_id, search=True), tracer.chain(object_id)[1:]
        if len(chain) > _LONGEST_CHAIN:
            finding.text += f" (the chain has {len(chain):,} links; the middle is left out)"
            del chain[_LONGEST_CHAIN // 2 : -_LONGEST_CHAIN // 2]
        finding.chain = [self._describe(seen, tracer, link, search=link is chain[-1]) for link in chain]
        return finding

    def causes(self, receivers: list[str], most: int = 20, *, exact: bool = False) -> Causes:
        """The root causes that hold the most messages."""
        findings, is_sampled = [], False
        with self._context.node.read() as txn:
            total = node.UNFORMED.count(txn)
            for ((source, *object_id), note), _ in zip(node.UNFORMED.items(txn), range(most)):
                findings.append(self._unformed(source, tuple(object_id), note))
        for receiver in receivers:
            with view(self._context, receiver) as seen:
                tracer = Tracer(seen.ledger)
                causes, count = tracer.causes(most, exact=exact)
                total, is_sampled = total + count, is_sampled or tracer.has_sampled
                for cause in causes:
                    findings.append(finding := self._describe(seen, tracer, cause.object_id, search=False))
                    finding.holds, finding.is_exact = cause.holds, cause.is_exact
        return Causes(sorted(findings, key=lambda finding: -finding.holds)[:most], total, is_sampled)

    def _unformed(self, source: str, object_id: ObjectId, note: dict[str, Any]) -> Finding:
        text = f"could not be formed: {note['error']}"
        return Finding(
            source,
            object_id[0],
            key_text(object_id[1]),
            title(object_id),
            "failed",
            text,
            self._command("retry", object_id, source),
        )

    def _at_sources(self, name: str, key: Key) -> list[Finding]:
        findings = []
        with self._context.node.read() as txn:
            lanes = [lane for lane in node.REGISTERED.totals(txn) if lane[1] == name]
            for source in self._context.app.sources:
                entries = (entry for lane in lanes if lane[0] == source for entry in node.REGISTERED.entries(txn, lane))
                if any(key in entry.value[1] for entry in entries):
                    text = "is registered, and waits for its former"
                    findings.append(Finding(source, name, key_text(key), title((name, key)), "registered", text))
                elif note := node.UNFORMED.get(txn, (source, name, key)):
                    findings.append(self._unformed(source, (name, key), note))
        return findings

    def _describe(self, seen: LedgerView, tracer: Tracer, object_id: ObjectId, *, search: bool) -> Finding:
        ledger, place = seen.ledger, seen.receiver
        finding = Finding(place, object_id[0], key_text(object_id[1]), title(object_id), "", "")
        head, known, plan = (
            ledger.heads.get(object_id),
            ledger.present.get(object_id),
            ledger.plan.classes.get(object_id[0]),
        )
        if head is None:
            queued = (
                [source for source in seen.queued_sources(*object_id[:2]) if object_id[2:] in ((), (source,))]
                if search
                else []
            )
            if queued:
                finding.state, finding.text = "queued", "is queued" + self._standstill(seen, finding)
            elif ledger.left_out.get(object_id) and known is None:
                finding.state, finding.text = "filtered", "is left out by the route's filter"
                finding.remedy = "let it through where= and publish it again, or leave its children out too"
            elif blocked := _blocked_by(ledger, object_id):
                finding.state, finding.text = "applied", f"is in the way of {blocked}, with no message that changes it"
                retry = f"restante errors {self._app} retry --all"
                finding.remedy = f"change or delete it at its source; or do so in the target, and then {retry}"
            elif ledger.waiters.get(object_id):
                finding.state = "missing"
                finding.text = "has never arrived" if known is None else "was applied, and has not changed since"
                if known is None and object_id[0] in ledger.summary.tracked:
                    finding.text += ", or has been deleted"
                if known is None and left_out.may_be_forgotten(ledger, object_id):
                    finding.text += ", or was left out by the route's filter long ago"
                finding.remedy = self._publishing(place, object_id)
            elif known is not None:
                finding.state, finding.text = "applied", "was in the target already" if known is FOUND else "is applied"
            elif plan and not plan.remembered:
                settled = "is in the table" if plan.is_table else "was applied"
                finding.state, finding.text = "unknown", f"has no unsettled message: it {settled}, or was never sent"
            else:
                finding.state, finding.text = "unknown", "was never sent, or has been deleted or discarded"
            return finding

        note, finding.state = head[NOTE] or {}, WORDS[head[STATE]]
        subject = {DELETE: "has a delete that ", FILTERED: "has left the filter, and its removal "}.get(head[OP], "")
        if object_id in ledger.running:
            finding.state, finding.text = "queued", "is being applied" + self._standstill(seen, finding)
        elif finding.state == "queued":
            finding.text = "is queued" + self._standstill(seen, finding)
        elif blocker := tracer.blocker(object_id):
            waits = "has failed by waiting too long for" if head[STATE] == ORPHANED else "waits for"
            reason = f" ({note['error']})" if note.get("kind") == "Blocked" else ""
            if note.get("stranger") == blocker:
                reason = ", whose present parents this receiver does not know"
            finding.text = f"{waits} {title(blocker)}{reason}"
        elif finding.state == "failed":
            finding.text, finding.remedy = f"has failed: {note['error']}", self._command("retry", object_id, place)
        else:
            finding.text = f"is {finding.state}" + (f": {note['error']}" if "error" in note else "")
        finding.text = subject + finding.text
        if head[CHAIN] and search:
            finding.text += f"; {head[CHAIN][2]:,} later of its messages wait behind it"
        return finding

    def _standstill(self, seen: LedgerView, finding: Finding) -> str:
        summary, at = seen.ledger.summary, shlex.quote(seen.receiver)
        if summary.halt:
            finding.remedy = f"restante resume {self._app} --at {at} --accept"
            return f", but the receiver is halted. {summary.halt}"
        if summary.is_paused(finding.name):
            finding.remedy = f"restante resume {self._app} --at {at}"
            return ", but paused"
        if summary.outage:
            return f", but the target is away: {summary.outage}"
        if not self._context.folder.is_running():
            finding.remedy = f"restante run {self._app}"
            return ", but the cluster is not running"
        return ""

    def _publishing(self, receiver: str, object_id: ObjectId) -> str:
        source = next(iter(object_id[2:] or self._context.layout.sources_of(receiver, object_id[0])), "")
        return (
            f"restante publish {self._app} {shlex.join([source, object_id[0]])} FILE"
            if source
            else "add it to the target"
        )
