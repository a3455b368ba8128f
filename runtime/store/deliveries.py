"""Stores what a decoder has made of deliveries: each one's messages together, or else its bytes as failed.

A repeat is recognised by the id of the whole delivery. So it adds nothing, even if today's decoder makes more of it.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace, safe
from restante.runtime.messages.drafts import Draft, regrouped
from restante.runtime.store import unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import UNFORMED
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.unformed import DELIVERY, SUPERSEDED, Address, Received, SourceFailure
from restante.topology.errors import RestanteError


class Decoded(NamedTuple):
    received: Received  # with the id by which a repeat is recognised, and with no secrets
    drafts: Sequence[Draft] = ()
    error: BaseException | None = None


def accept(txn: Txn, outbox: Outbox, deliveries: Iterable[Decoded], now: float) -> None:
    """Keeps their order, also between a failure and the messages around it."""
    drafts: list[Draft] = []
    has_failures = bool(UNFORMED.count(txn))

    def flush() -> None:
        outbox.append(txn, regrouped(drafts), now)
        drafts.clear()

    for received, own, error in deliveries:
        if outbox.is_repeat(txn, received.id, own, now):
            continue
        if error is not None:
            flush()
            _keep_as_failed(txn, outbox, received, error, now)
            has_failures = True
            continue
        if has_failures and (failed := _failure_of(txn, outbox.source, received)):
            # The repeat of a failed delivery is as old as the first, and must not overwrite what has come since.
            flush()
            address, failure = failed
            for draft in own:
                superseded, _ = outbox.append_late(txn, draft, failure.position, now)
                unformed.count(txn, outbox.source, draft.frame.label.name, SUPERSEDED, superseded)
            unformed.remove(txn, address, failure)
        else:
            drafts.extend(own)
        outbox.remember(txn, received.id, now)
    flush()


def _failure_of(txn: Txn, source: str, received: Received) -> tuple[Address, SourceFailure] | None:
    failure = unformed.get(txn, address := _address(source, received))
    return (address, failure) if failure and failure.received and failure.received.id == received.id else None


def _address(source: str, received: Received) -> Address:
    _, _, origin = received.listener.partition(" ")
    parts = received.id[1:] if isinstance(received.id, tuple) else [secrets.token_hex(8)]
    names = (part.hex() if isinstance(part, bytes) else part for part in parts)
    return Address(source, DELIVERY, "/".join([origin, *names]))


def _keep_as_failed(txn: Txn, outbox: Outbox, received: Received, error: BaseException, now: float) -> None:
    failure = SourceFailure(
        error=error_line(error),
        kind=type(error).__name__,
        traceback="" if isinstance(error, RestanteError) else error_trace(error),
        attempts=1,
        only="",
        received=received,
    )
    outbox.require_room(txn, len(received.body))
    unformed.put(txn, address := _address(outbox.source, received), failure.with_event(now, "failed"), now)
    log.error("%s could not be decoded at %r: %s", safe(str(address.key)), outbox.source, failure.error)
