"""Takes in a webhook's request: verifies it, decodes it and stores it, in the process that serves it.

Decoding is not left to a worker, since a message that the source publishes after the answer would then overtake it.
"""

import fcntl
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

from restante.runtime.faults import calling
from restante.runtime.faults.logs import log
from restante.runtime.publishing.decoding import (
    CRASHES,
    DecoderDied,
    Decoding,
    fields_of,
    fingerprint,
    rejected,
    without_secrets,
)
from restante.runtime.store.deliveries import Decoded
from restante.runtime.store.unformed import Received
from restante.topology.decoders import Decoder, Headers
from restante.topology.errors import Unavailable

T = TypeVar("T")
_DESCRIBES = re.compile(r"^(content-|ce-)|(\bid|time|timestamp|date|type|event|topic|delivery|version|domain)$")


class _Watched(Headers):
    """Notes which headers a verifier asks for by name. Whatever they are called, they may hold its secret."""

    def __init__(self, fields: dict[str, str | None], path: str) -> None:
        super().__init__(fields, subject=path)
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> str:
        self.asked.add(name.lower())
        return super().__getitem__(name)

    @property
    def secrets(self) -> set[str]:
        names = self.asked - {"idempotency-key"}
        has_copied_all = len(self) > 2 and self.asked.issuperset(self)  # as libraries do, which says nothing
        return set() if has_copied_all else {name for name in names if not _DESCRIBES.search(name)}


def verified(name: str, webhook: Decoder, body: bytes, pairs: Iterable[tuple[Any, Any]]) -> Received | None:
    """The request without its secrets, if the verifier returns True. Raises Unavailable if that does, or hangs."""
    verify, headers = webhook.verify, _Watched(fields := fields_of(pairs), webhook.origin)
    assert verify
    if not (call := _within(webhook.timeout, lambda: calling.call(verify, body, headers))):
        raise Unavailable(f"verify= of {webhook.origin} ran past its timeout")
    if isinstance(error := call.exception(), Unavailable):
        raise error
    if error is not None:
        did = f"raised {type(error).__name__}"  # its text may quote the secret, or the right signature
    elif (result := call.result()) is not True:
        did = "returned False" if result is False else f"returned a {type(result).__name__}, and only True lets one in"
    else:
        kept = fields | dict.fromkeys(headers.secrets & fields.keys())
        sender_id = fields.get("webhook-id") or fields.get("idempotency-key")
        return without_secrets(Received(name, body, None, headers=kept, subject=webhook.origin, sender_id=sender_id))
    log.warning("A request to %s was refused: verify= %s.", webhook.origin, did)
    return None


def decode_here(decoding: Decoding, received: Received, folder: Path) -> Decoded:
    """Decodes in a process that no supervisor watches."""
    with _counting_crashes(folder / f"decoding-{fingerprint(received):x}") as crashes:
        if crashes >= CRASHES:
            return rejected(received, DecoderDied.of(timed_out=False))
        call = _within(decoding.decoders[received.listener].timeout, lambda: decoding.decode(received))
    return call.result() if call else rejected(received, DecoderDied.of(timed_out=True))


@contextmanager
def _counting_crashes(path: Path) -> Iterator[int]:
    """Yields how often the block was begun and not ended. The file has a byte for each time."""
    with open(path, "ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_counted_elsewhere = True  # by a repeat that is being decoded right now
        else:
            is_counted_elsewhere = False
        if is_counted_elsewhere:
            yield 0
            return
        crashes = os.fstat(file.fileno()).st_size
        file.write(b"!")
        try:
            yield crashes
        finally:
            file.truncate(0)  # for a repeat that has opened it already
            path.unlink(missing_ok=True)


def _within(seconds: float, function: Callable[[], T]) -> Future[T] | None:
    """The finished call, or None. Python cannot end a thread, so one that hangs is left, and keeps no exit waiting."""
    call: Future[T] = Future()

    def run() -> None:
        try:
            call.set_result(function())
        except BaseException as error:
            call.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=(run,), name="restante webhook", daemon=True)
    thread.start()
    thread.join(seconds)
    return call if call.done() else None
