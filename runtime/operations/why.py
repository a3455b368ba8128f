"""Answers "why has this not arrived?" for one object."""

import shlex
from collections.abc import Callable, Iterator
from itertools import islice

from restante.runtime.ledger import asking, filtered_parents, lateness, waiters
from restante.runtime.ledger.causes import Tracer
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import FOUND, Answer, Head, Kind
from restante.runtime.ledger.transitions import (
    APPLIED,
    DISCARDED,
    FILTERED_OUT,
    LOST,
    NEEDS_OPERATOR,
    ORPHANED,
    RUNNABLE,
)
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.scales import version_text
from restante.runtime.operations import action_log
from restante.runtime.operations.findings import Finding, app_arguments, finding_of, object_arguments
from restante.runtime.operations.ledger_view import LedgerView, unadmitted, view
from restante.runtime.operations.rows import RowFinder
from restante.runtime.operations.schedule_status import Fate, fates
from restante.runtime.operations.status import UNSETTLED
from restante.runtime.operations.time_text import time_text
from restante.runtime.scheduling.pool import KeyLane
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import latest, node, registered_keys, unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.unformed import Address, SourceFailure

_LONGEST_CHAIN = 20
_NEVER = "has never arrived"
_PRECEDENCE = {**dict.fromkeys(("registered", *UNSETTLED), 0), "scheduled": 1}  # any other state comes after these


def _arguments(options: list[str], object_id: ObjectId) -> str:
    return object_arguments(object_id.name, object_id.key, options)


def _is_registered(txn: Txn, lane: KeyLane, key: Key) -> bool:
    return any(key in registered_keys.Registered(*entry.value).keys for entry in node.REGISTERED.entries(txn, lane))


def _stranded_child(ledger: Ledger, object_id: ObjectId, head: Head) -> ObjectId | None:
    """For either side of a cycle between a child and the delete of a parent that never was here."""
    if asking.never_had(ledger, head):
        return object_id
    children = islice(waiters.of(ledger, object_id), _LONGEST_CHAIN) if head.op == DELETE else ()
    heads = ((child, ledger.heads.get(child)) for child in children)
    return next((child for child, own in heads if own and asking.never_had(ledger, own) == object_id), None)


def _blocked_by(ledger: Ledger, row: ObjectId) -> str:
    """Names a message that the target refuses for this row: by a reference, or by a unique value."""
    for object_id in islice(waiters.of(ledger, row), _LONGEST_CHAIN):
        if (head := ledger.heads.get(object_id)) and head.note.kind == Kind.BLOCKED:
            return f"{'' if head.op == PUT else 'the delete of '}{object_id.title}"
    return ""


def _describe_version(ledger: Ledger, object_id: ObjectId, finding: Finding) -> None:
    """For a class with `version=`, the ledger knows how an object's last message has ended."""
    plan, version = ledger.plan.classes.get(object_id.name), lateness.newest(ledger, object_id)
    if not (plan and plan.scale):
        return
    last = None if ledger.heads.get(object_id) else ledger.last_versions.get(object_id)
    if last and last.row_version is not None:
        own, row = (version_text(plan.scale, each) for each in (last.version, last.row_version))
        finding.state = "applied"
        finding.text = f"was in the table with {plan.scale.field} {row}, which superseded its last message, with {own}"
        return
    if last and finding.state in ("missing", "unknown"):
        if last.op == DELETE and last.state is APPLIED:
            finding.text = "has been deleted"
        elif last.op == FILTERED and last.state in (APPLIED, FILTERED_OUT):
            finding.text = "is left out by the route's filter"
        elif last.state is APPLIED and not plan.remembered:
            finding.state, finding.text = "applied", "is applied"
    if finding.state == "missing" and finding.text.startswith(_NEVER):
        finding.text += ", or was discarded"
    if version is not None:
        least = version_text(plan.scale, version)
        finding.text = f"{finding.text.rstrip('.')} (a message whose {plan.scale.field} is before {least} is too late)"


def _describe_row(finding: Finding, has_row: bool | str) -> None:
    _, bracket, remark = finding.text.partition(" (")
    if isinstance(has_row, str):
        finding.text += f" (its table could not be asked: {has_row})"
    elif has_row and finding.state == "unknown":
        finding.state, finding.text = "applied", f"is in the table, and has no unsettled message{bracket}{remark}"
    elif has_row is False and finding.state == "applied":
        finding.state, finding.text = "missing", "was applied, and its row has since gone from the table"
    elif has_row is False:
        finding.state, finding.text = "absent", f"is not in the table, and has no unsettled message{bracket}{remark}"


class Why:
    def __init__(self, context: NodeContext, app_name: str = "APP", rows: RowFinder | None = None) -> None:
        """With `rows`, a table is asked for the row of an object that has no unsettled message."""
        self._context = context
        self._rows = rows
        self._discards: action_log.Discards | None = None
        self._app_name, self._app = app_name, app_arguments(context.app, app_name)

    def _command(self, verb: str, object_id: ObjectId, endpoint: str) -> str:
        options = ["--at", endpoint, *(["--source", object_id.source] if object_id.source else [])]
        return f"restante errors {self._app} {verb} {_arguments(options, object_id)}"

    def about(
        self, name: str, keys: list[Key], receivers: list[str], also: Callable[[LedgerView], None] = lambda seen: None
    ) -> list[Finding]:
        """`keys` are the readings of one key. The first finding is of the message that is next to be applied.

        `also` gets each ledger while it is open, since to open one is most of the cost.
        """
        findings = [finding for key in keys for finding in self._at_sources(name, key)]
        at_receivers: dict[str, list[Finding]] = {}
        for receiver in receivers:
            if not (sources := self._context.layout.sources_of(receiver, name)):
                continue
            scopes = sources if self._context.app.classes[name].scope == "source" else [None]
            with view(self._context, receiver) as seen:
                tracer = Tracer(seen.ledger)
                object_ids = (ObjectId.of(name, key, scope) for key in keys for scope in scopes)
                at_receivers[receiver] = [self._traced(seen, tracer, object_id) for object_id in object_ids]
                also(seen)
        self._ask_tables(name, keys, {each: own for each, own in at_receivers.items() if len(own) == len(keys)})
        for own in at_receivers.values():
            findings += [finding for finding in own if finding.state not in ("unknown", "absent")] or own[:1]
        findings += self._for_other_nodes(name, keys)
        self._mention_undecoded(name, findings)
        later = [
            finding_of(fate.source, ObjectId.of(name, key), fate.state, fate.text)
            for key in keys
            for fate in self._fates(list(self._context.app.sources), name, key)
        ]
        return sorted([*findings, *later], key=lambda each: _PRECEDENCE.get(each.state, 2))

    def _for_other_nodes(self, name: str, keys: list[Key]) -> Iterator[Finding]:
        object_ids = [ObjectId.of(name, key) for key in keys]
        for receiver, other in self._context.layout.remote.items():
            for object_id in unadmitted(self._context, receiver, object_ids):
                yield finding_of(receiver, object_id, "queued", f"is queued here, until the node {other!r} takes it")

    def _mention_undecoded(self, name: str, findings: list[Finding]) -> None:
        """Nobody knows which object those are about."""
        with self._context.node.read() as txn:
            streams = ((source, each) for source in self._context.app.sources for each in (name, latest.ANY_CLASS))
            count = sum(latest.WATCHED.get(txn, stream, 0) for stream in streams)
        for finding in findings if count else ():
            if finding.state in ("unknown", "absent", "missing"):
                finding.text += f" (it may be in what could not be decoded, of which `errors` lists {count:,})"

    def _ask_tables(self, name: str, keys: list[Key], findings: dict[str, list[Finding]]) -> None:
        """`findings` has one for each key at each receiver."""
        asked: dict[str, dict[Key, Finding]] = {}
        for receiver, own in findings.items():
            if all(each.state in ("unknown", "applied") for each in own):
                known = {key: each for key, each in zip(keys, own) if each.state == "applied"}
                asked[receiver] = known or dict(zip(keys, own))
        rows = self._rows.find(name, {each: list(own) for each, own in asked.items()}) if self._rows else {}
        for receiver, row in rows.items():
            for key, finding in asked[receiver].items():
                if row.key in (None, key):
                    _describe_row(finding, row.error or row.key is not None)

    def _fates(self, sources: list[str], name: str, key: Key) -> list[Fate]:
        with self._context.node.read() as txn:
            return fates(txn, sources, name, key)

    def _traced(self, seen: LedgerView, tracer: Tracer, object_id: ObjectId) -> Finding:
        finding, chain = self.describe(seen, tracer, object_id, search=True), tracer.chain(object_id)[1:]
        if len(chain) > _LONGEST_CHAIN:
            finding.text += f" (the chain has {len(chain):,} links; the middle is left out)"
            del chain[_LONGEST_CHAIN // 2 : -_LONGEST_CHAIN // 2]
        finding.chain = [self.describe(seen, tracer, link, search=link is chain[-1]) for link in chain]
        return finding

    def unformed(self, address: Address, failure: SourceFailure) -> Finding:
        finding = finding_of(address.source, address.object_id, "failed", f"could not be formed: {failure.error}")
        finding.remedy = self._command("retry", address.object_id, address.source)
        return finding

    def _at_sources(self, name: str, key: Key) -> list[Finding]:
        findings = []
        with self._context.node.read() as txn:
            lanes = [lane for lane in registered_keys.lanes(txn) if lane.name == name]
            for source in self._context.app.sources:
                address, own = Address(source, name, key), (lane for lane in lanes if lane.source == source)
                if found := next((lane for lane in own if _is_registered(txn, lane, key)), None):
                    how = f"is asked for by {found.only!r}" if found.is_requested else "is registered"
                    findings.append(
                        finding_of(source, address.object_id, "registered", f"{how}, and waits for its former")
                    )
                elif failure := unformed.get(txn, address):
                    findings.append(self.unformed(address, failure))
        return findings

    def describe(self, seen: LedgerView, tracer: Tracer, object_id: ObjectId, *, search: bool) -> Finding:
        """`search` also looks for it among the messages that are not admitted yet, which takes longer."""
        finding = finding_of(seen.receiver, object_id)
        if head := seen.ledger.heads.get(object_id):
            self._describe_head(seen, tracer, object_id, head, finding)
            if head.queue and search:
                behind = f"{head.queue.length:,} later of its messages wait behind it"
                finding.text = f"{finding.text.rstrip('.')}; {behind}"
            if head.state in NEEDS_OPERATOR:
                _describe_version(seen.ledger, object_id, finding)
            return finding
        if search and seen.unadmitted([object_id]):
            finding.state, finding.text = "queued", "is queued" + self._standstill(seen, finding)
        else:
            self._describe_settled(seen, object_id, finding)
            _describe_version(seen.ledger, object_id, finding)
            if finding.state == "missing":
                self._describe_schedule(seen.receiver, object_id, finding)
            if finding.state in ("missing", "unknown") and seen.ledger.present.get(object_id) is None:
                self._describe_loss(seen, object_id, finding)
        return finding

    def _describe_loss(self, seen: LedgerView, object_id: ObjectId, finding: Finding) -> None:
        """The ledger keeps nothing of a message that was given up. Its counts and the log of actions tell."""
        if (last := seen.ledger.last_versions.get(object_id)) and last.state is not DISCARDED:
            return
        summary, name = seen.ledger.summary, object_id.name
        places = [seen.receiver, *self._context.layout.sources_of(seen.receiver, name)]
        self._discards = discards = self._discards or action_log.Discards(self._context)
        is_awaited = finding.text.startswith(_NEVER)
        if action := discards.of(object_id.title, places):
            discard = f"a message of it was discarded by {action['by']} at {time_text(action['at'])}"
            finding.text = f"is missing: {discard}" if is_awaited else f"{finding.text} ({discard})"
        elif is_awaited and "discarded" not in finding.text:
            may_be_discarded = summary.count(name, DISCARDED) and discards.has_unnamed(places)
            others = ", or was discarded" * bool(may_be_discarded) + ", or was lost" * bool(summary.count(name, LOST))
            finding.text = finding.text.replace(_NEVER, _NEVER + others, 1)

    def _describe_schedule(self, receiver: str, object_id: ObjectId, finding: Finding) -> None:
        """For an object that others wait for."""
        sources = [object_id.source] if object_id.source else self._context.layout.sources_of(receiver, object_id.name)
        found = self._fates(sources, object_id.name, object_id.key)
        if fate := next((each for each in found if each.state == "scheduled"), None):
            finding.state, finding.text = fate.state, fate.text
            now = f"restante scheduled {self._app} now {_arguments(['--source', fate.source], object_id)}"
            finding.remedy = f"wait, or {now}"
        elif fate := next((each for each in found if each.state != "fired"), None):
            finding.text += f" (it {fate.text})"

    def _describe_settled(self, seen: LedgerView, object_id: ObjectId, finding: Finding) -> None:
        """For an object that has no unsettled message."""
        ledger = seen.ledger
        known, plan = ledger.present.get(object_id), ledger.plan.classes.get(object_id.name)
        if ledger.filtered_parents.get(object_id) and known is None:
            finding.state, finding.text = "filtered", "is left out by the route's filter"
            retry = " (or retry its children once they have failed)" if plan and plan.suppliers else ""
            finding.remedy = f"let it through where= and publish it again{retry}, or leave its children out too"
        elif blocked := _blocked_by(ledger, object_id):
            finding.state, finding.text = "applied", f"is in the way of {blocked}, with no message that changes it"
            retry = f"restante errors {self._app} retry --all"
            finding.remedy = f"change or delete it at its source; or do so in the target, and then {retry}"
        elif known is None and ledger.waiters.get(object_id) and (account := asking.account_of(ledger, object_id)):
            finding.state, finding.text = "missing", account
            finding.remedy = self._after_asking(seen, object_id)
        elif ledger.waiters.get(object_id):
            finding.state = "missing"
            finding.text = _NEVER if known is None else "was applied, and has not changed since"
            if known is None and object_id.name in ledger.summary.counted:
                finding.text += ", or has been deleted"
            if known is None and filtered_parents.may_be_forgotten(ledger, object_id):
                finding.text += ", or was left out by the route's filter long ago"
            finding.remedy = self._publishing(seen.receiver, object_id)
            if known is None and plan and plan.suppliers and ledger.summary.is_paused(object_id.name):
                finding.text += ", and is not fetched while it is paused"
                finding.remedy = f"restante resume {self._app} --at {shlex.quote(seen.receiver)}"
        elif self._is_synced(seen.receiver, object_id.name):  # most of its rows never were messages
            finding.state, finding.text = "unknown", "has no unsettled message"
        elif known is not None:
            finding.state, finding.text = "applied", "was in the target already" if known is FOUND else "is applied"
        elif plan and not plan.remembered:
            settled = "is in the table" if plan.is_table else "was applied"
            finding.state, finding.text = "unknown", f"has no unsettled message: it {settled}, or was never sent"
        else:
            finding.state, finding.text = "unknown", "was never sent, or has been deleted or discarded"

    def _is_synced(self, receiver: str, name: str) -> bool:
        declared = self._context.app.receivers.get(receiver)
        return bool(declared and (mapping := declared.tables.get(name)) and mapping.mirror)

    def _describe_head(
        self, seen: LedgerView, tracer: Tracer, object_id: ObjectId, head: Head, finding: Finding
    ) -> None:
        note, finding.state = head.note, head.state.word
        if object_id in seen.ledger.running:
            finding.state, text = "queued", "is being applied" + self._standstill(seen, finding)
        elif head.state in RUNNABLE:
            text = "is queued" + self._standstill(seen, finding)
        elif blocker := tracer.blocker(object_id):
            waits = "has failed by waiting too long for" if head.state is ORPHANED else "waits for"
            reason = f" ({note.error})" if note.kind == Kind.BLOCKED else ""
            if note.possible_child == blocker:
                reason = ", whose present parents this receiver does not know"
            text = f"{waits} {blocker.title}{reason}"
        elif head.state in NEEDS_OPERATOR:
            text, finding.remedy = f"has failed: {note.error}", self._command("retry", object_id, seen.receiver)
            if note.kind == Kind.CYCLE and (child := _stranded_child(seen.ledger, object_id, head)):
                finding.remedy = self._command("discard", child, seen.receiver)
        else:
            text = f"is {finding.state}" + (f": {note.error}" if note.error else "")
        subject = {DELETE: "has a delete that ", FILTERED: "has left the filter, and its removal "}.get(head.op, "")
        finding.text = subject + text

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

    def _after_asking(self, seen: LedgerView, parent: ObjectId) -> str:
        request, publishing = seen.ledger.requests.require(parent), self._publishing(seen.receiver, parent)
        if request.error:
            return "mend its source or its former"
        if request.awaited:
            nodes = sorted({each.node for each in map(self._context.app.whole.sources.get, request.awaited) if each})
            if elsewhere := [each for each in nodes if self._context.app.bus and each != self._context.app.node]:
                return f"see that this node and {' and '.join(map(repr, elsewhere))} are running"
            return "" if self._context.folder.is_running() else f"restante run {self._app}"
        if request.answer is Answer.ABSENT:
            return "make it at its source and retry its children, or discard their messages that refer to it"
        return publishing

    def _publishing(self, receiver: str, object_id: ObjectId) -> str:
        source = object_id.source or next(iter(self._context.layout.sources_of(receiver, object_id.name)), "")
        return (
            f"restante publish {shlex.join([self._app_name, source, object_id.name])} FILE"
            if source
            else "add it to the target"
        )
