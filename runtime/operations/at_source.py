"""Retries, edits and discards what has failed at a source.

What could not be decoded keeps its place. If a later message of its object has been accepted, it is superseded.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from restante.runtime.messages.drafts import Drafter
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.ports.source import id_of
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.sql_outbox import OUTBOX, Contents
from restante.runtime.scheduling.pool import Lane
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node, registry, unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.unformed import Address, Note
from restante.topology.errors import InvalidMessage, UsageError

DONE, SUPERSEDED, FAILED, DISCARDED = "done", "superseded", "failed", "discarded"
_A_COMMIT = 256
_NO_PLACE = "An earlier release stored it, and did not note whether newer versions of its object came after it."


class Shown(NamedTuple):
    """A failure as the operator saw it. Another may have taken its address since."""

    number: int
    address: Address


class AtSource:
    def __init__(self, context: NodeContext, *, force: bool = False) -> None:
        """`force` also lets in a message that may be a repeat, or older than its object's present version."""
        self._context = context
        self._force = force
        self._outboxes: dict[str, node.Outbox] = {}
        self._readers: dict[tuple[str, bool], JsonReader] = {}

    def discard(self, shown: Sequence[Shown]) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        for page in _pages(shown):
            with self._context.node.write() as txn:
                for each, note in _standing(txn, page).items():
                    unformed.remove(txn, each.address, note)
                    unformed.count(txn, *each.address[:2], DISCARDED, 1)
                    outcomes[DONE] += 1
        return outcomes

    def retry(self, shown: Sequence[Shown]) -> Counter[str]:
        """Oldest first, so that no version is skipped without need."""
        outcomes: Counter[str] = Counter()
        for page in _pages(sorted(shown, key=lambda each: each.number)):
            with self._context.node.read() as txn:
                notes = _standing(txn, page)
            outcomes += self._commit({each: self._decoded(each.address, note) for each, note in notes.items()})
        return outcomes

    def edit(self, shown: Shown, message: Any) -> Counter[str]:
        with self._context.node.read() as txn:
            if not (note := _standing(txn, [shown]).get(shown)):
                return Counter()
        self._refuse_doubtful(note)
        return self._commit({shown: self._contents(shown.address, note, message)})

    def _refuse_doubtful(self, note: Note) -> None:
        doubt = note["received"].get("doubt") if unformed.has_place(note) else _NO_PLACE
        if doubt and not self._force:
            raise InvalidMessage(f"{doubt} Discard it, or add --force to `restante errors` to apply it all the same.")

    def _decoded(self, address: Address, note: Note) -> Contents | UsageError | None:
        """What today's code makes of the bytes, or None for a key that has to be formed again."""
        if not (received := note.get("received")):
            return None
        (source, name, _), app = address, self._context.app
        try:
            self._refuse_doubtful(note)
            if name == OUTBOX:
                return sql_outbox.decode(received["body"], app.classes)
            listener = app.sources[source].listeners.get(received["listener"])
            if (kind := (name, bool(listener and listener.ignore_unknown))) not in self._readers:
                self._readers[kind] = JsonReader(self._context.codecs[name], ignore_unknown=kind[1])
            return self._contents(address, note, self._readers[kind].message(received["body"]))
        except UsageError as error:
            return error

    def _contents(self, address: Address, note: Note, message: Any) -> Contents:
        (source, name, _), id_ = address, note["received"]["id"]
        listeners = self._context.app.sources[source].listeners
        listener = listeners.get(note["received"]["listener"])
        if listener and listener.id_field:
            id_ = id_of(name, getattr(message, listener.id_field))
        return Contents(Drafter(self._context.codecs, source).drafts([message], [id_]), [])

    def _commit(self, decoded: dict[Shown, Contents | UsageError | None]) -> Counter[str]:
        context, sources = self._context, {each.address[0] for each in decoded}
        for source in sources - self._outboxes.keys():
            self._outboxes[source] = node.Outbox(context.node, context.app, source)
        with context.node.write() as txn:
            notes = _standing(txn, list(decoded))
            outcomes = Counter(self._settle(txn, each, note, decoded[each]) for each, note in notes.items())
        for pool in [context.layout.sending, *map(context.layout.formation, sources)]:
            for worker in pool.workers:
                context.folder.ring(worker)
        return outcomes

    def _settle(self, txn: Txn, shown: Shown, note: Note, contents: Contents | UsageError | None) -> str:
        (source, name, key), now, outcome = shown.address, self._context.clock(), DONE
        if isinstance(contents, UsageError):
            node.UNFORMED.put(txn, shown.address, {**note, "error": str(contents), "attempts": note["attempts"] + 1})
            return FAILED
        if contents is None:
            registry.register(txn, Lane(source, name, note["only"]), [key], now)
        else:
            for kind, keys in contents.registered:
                registry.register(txn, Lane(source, kind), keys, now)
            for draft in contents.drafts:
                kind = draft.frame.label.name
                superseded, resent = self._outboxes[source].append_late(txn, draft, shown.number, now)
                unformed.count(txn, source, kind, SUPERSEDED, superseded)
                if kind in self._context.app.sources[source].formed:  # the other receivers lack that newer version
                    registry.register(txn, Lane(source, kind), resent, now)
                outcome = SUPERSEDED if superseded else outcome
        unformed.remove(txn, shown.address, note)
        return outcome


def _pages(shown: Sequence[Shown]) -> list[Sequence[Shown]]:
    return [shown[start : start + _A_COMMIT] for start in range(0, len(shown), _A_COMMIT)]


def _standing(txn: Txn, shown: Sequence[Shown]) -> dict[Shown, Note]:
    notes = ((each, node.UNFORMED.get(txn, each.address)) for each in shown)
    return {each: note for each, note in notes if note and unformed.number_of(note) == each.number}
