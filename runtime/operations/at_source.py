"""Retries, edits and discards what has failed at a source.

What could not be decoded keeps its position among its source's messages. If a later message of its object has been
accepted, it is superseded.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.messages.drafts import Drafter
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.structs import replace
from restante.runtime.operations import failed_rows
from restante.runtime.ports.source import id_of
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.decoding import DecoderDied, Decoding
from restante.runtime.publishing.sql_outbox import OUTBOX, Contents
from restante.runtime.scheduling.pool import KeyLane
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node, registered_keys, unformed
from restante.runtime.store.deliveries import Decoded
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.unformed import DELIVERY, Address, Received, SourceFailure
from restante.topology.errors import InvalidMessage, UsageError

DONE, SUPERSEDED, FAILED, DISCARDED = "done", unformed.SUPERSEDED, "failed", "discarded"
_A_COMMIT = 256
_Retried = Contents | Decoded | UsageError | None
_UNNUMBERED = "An earlier release stored it, and did not note whether newer versions of its object came after it."


class Shown(NamedTuple):
    """A failure as the operator saw it. Another may have taken its address since."""

    number: int
    address: Address


class AtSource:
    def __init__(self, context: NodeContext, *, force: bool = False, is_in_cluster: bool = False) -> None:
        """`force` also lets in a message that may be a repeat, or older than its object's present version."""
        self._context = context
        self._force = force
        self._is_in_cluster = is_in_cluster  # which a decoder's crash would end
        self._outboxes: dict[str, Outbox] = {}
        self._readers: dict[tuple[str, bool], JsonReader] = {}

    def discard(self, shown: Sequence[Shown]) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        for page in _pages(shown):
            self._open_outboxes({each.address.source for each in page if each.address.name == DELIVERY})
            with self._context.node.write() as txn:
                for each, failure in _standing(txn, page).items():
                    if each.address.name == DELIVERY and failure.received:  # a repeat would overwrite what came since
                        self._outboxes[each.address.source].remember(txn, failure.received.id, self._context.clock())
                    unformed.remove(txn, each.address, failure)
                    unformed.count(txn, each.address.source, each.address.name, DISCARDED, 1)
                    outcomes[DONE] += 1
        return outcomes

    def retry(self, shown: Sequence[Shown]) -> Counter[str]:
        """Oldest first, so that no version is skipped without need."""
        outcomes: Counter[str] = Counter()
        for page in _pages(sorted(shown, key=lambda each: each.number)):
            with self._context.node.read() as txn:
                failures = _standing(txn, page)
            outcomes += self._commit({each: self._decoded(each.address, failure) for each, failure in failures.items()})
        return outcomes

    def edit(self, shown: Shown, message: Any) -> Counter[str]:
        """For a decoder, `message` is another body. If it rejects that too, the failure stays as it is."""
        with self._context.node.read() as txn:
            if not (failure := _standing(txn, [shown]).get(shown)):
                return Counter()
        assert failure.received
        self._refuse_doubtful(failure, failure.received)
        if shown.address.name != DELIVERY:
            return self._commit({shown: self._contents(shown.address, failure.received, message)})
        decoded = self._decode(shown.address.source, replace(failure.received, body=message, is_tombstone=False))
        if decoded.error is not None:
            raise InvalidMessage(f"The decoder rejects that body, so nothing was changed. {error_line(decoded.error)}")
        return self._commit({shown: decoded})

    def _decode(self, source: str, received: Received) -> Decoded:
        return Decoding(self._context.app, source, Drafter(self._context.codecs, source)).decode(received)

    def _refuse_doubtful(self, failure: SourceFailure, received: Received) -> None:
        doubt = _UNNUMBERED if failure.number is None else received.doubt
        if doubt and not self._force:
            raise InvalidMessage(f"{doubt} Discard it, or add --force to `restante errors` to apply it all the same.")

    def _decoded(self, address: Address, failure: SourceFailure) -> _Retried:
        """What today's code makes of the bytes, or None for a key that has to be formed again."""
        if not (received := failure.received):
            return None
        (source, name, _), app = address, self._context.app
        try:
            self._refuse_doubtful(failure, received)
            if failed_rows.is_row(address, received):
                return self._contents(address, received, failed_rows.message_of(self._context, address, received))
            if name == OUTBOX:
                contents = sql_outbox.decode(received.body, app.classes)
                return self._decode(source, contents.undecoded) if contents.undecoded else contents
            if name == DELIVERY and self._is_in_cluster and failure.kind == DecoderDied.__name__:
                return UsageError(failure.error)
            if name == DELIVERY:
                return self._decode(source, received)
            listener = app.sources[source].listeners.get(received.listener)
            ignore_unknown = bool(listener and listener.ignore_unknown)
            if (kind := (name, ignore_unknown)) not in self._readers:
                self._readers[kind] = JsonReader(self._context.codecs[name], ignore_unknown=ignore_unknown)
            return self._contents(address, received, self._readers[kind].message(received.body))
        except UsageError as error:
            return error

    def _contents(self, address: Address, received: Received, message: Any) -> Contents:
        (source, name, _), id_ = address, received.id
        listeners = self._context.app.sources[source].listeners
        listener = listeners.get(received.listener)
        if listener and listener.id_field:
            id_ = id_of(name, getattr(message, listener.id_field))
        return Contents(Drafter(self._context.codecs, source).drafts([message], [id_]), [])

    def _open_outboxes(self, sources: set[str]) -> None:
        for source in sources - self._outboxes.keys():
            self._outboxes[source] = Outbox(self._context.node, self._context.app, source)

    def _commit(self, decoded: dict[Shown, _Retried]) -> Counter[str]:
        context, sources = self._context, {each.address.source for each in decoded}
        self._open_outboxes(sources)
        with context.node.write() as txn:
            failures = _standing(txn, list(decoded))
            outcomes = Counter(self._settle(txn, each, failure, decoded[each]) for each, failure in failures.items())
        for pool in [context.layout.sending, *map(context.layout.formation, sources)]:
            for worker in pool.workers:
                context.folder.ring(worker)
        return outcomes

    def _settle(self, txn: Txn, shown: Shown, failure: SourceFailure, contents: _Retried) -> str:
        (source, name, key), now, outcome = shown.address, self._context.clock(), DONE
        if isinstance(contents, UsageError):
            node.UNFORMED.put(txn, shown.address, replace(failure, error=str(contents), attempts=failure.attempts + 1))
            return FAILED
        if isinstance(contents, Decoded):
            if (error := contents.error) is not None:
                self._context.on_error(error)
                again = replace(
                    failure, error=error_line(error), kind=type(error).__name__, traceback=error_trace(error)
                )
                node.UNFORMED.put(txn, shown.address, replace(again, attempts=failure.attempts + 1))
                return FAILED
            outbox, id_ = self._outboxes[source], contents.received.id
            contents = Contents(() if outbox.is_repeat(txn, id_, contents.drafts, now) else contents.drafts, [])
            outbox.remember(txn, id_, now)
        if contents is None:
            registered_keys.register(txn, KeyLane(source, name, failure.only), [key], now)
        else:
            for kind, keys in contents.registered:
                registered_keys.register(txn, KeyLane(source, kind), keys, now)
            for draft in contents.drafts:
                kind = draft.frame.label.name
                superseded, resent = self._outboxes[source].append_late(txn, draft, shown.number, now)
                unformed.count(txn, source, kind, SUPERSEDED, superseded)
                if kind in self._context.app.sources[source].formed:  # the other receivers lack that newer version
                    registered_keys.register(txn, KeyLane(source, kind), resent, now)
                outcome = SUPERSEDED if superseded else outcome
        unformed.remove(txn, shown.address, failure)
        return outcome


def _pages(shown: Sequence[Shown]) -> list[Sequence[Shown]]:
    return [shown[start : start + _A_COMMIT] for start in range(0, len(shown), _A_COMMIT)]


def _standing(txn: Txn, shown: Sequence[Shown]) -> dict[Shown, SourceFailure]:
    failures = ((each, unformed.get(txn, each.address)) for each in shown)
    return {each: failure for each, failure in failures if failure and failure.position == each.number}
