"""Sends a publisher's calls to a cluster's HTTP API.

Each request has a random idempotency key, under which it is sent again until there is an answer. The server keeps its
first answer with the key, so a retry neither publishes twice nor takes its own messages for duplicates.
"""

import os
import random
import re
import secrets
import ssl
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import quote

import msgspec
import urllib3
from urllib3 import exceptions

from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.text import safe
from restante.runtime.messages.drafts import Accepted, Drafter
from restante.runtime.messages.outline import outline_of
from restante.runtime.ports.outbox import Unreachable
from restante.runtime.publishing import wire
from restante.runtime.publishing.calls import Call
from restante.runtime.store.ids import ANSWER_SECONDS
from restante.topology.errors import (
    CommitInDoubt,
    InvalidMessage,
    MessageTooLarge,
    RestanteError,
    StoreFull,
    UsageError,
    brief,
)

_NO_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # as two releases of OpenSSL say it
_PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2)
_LONGEST_TIMEOUT = ANSWER_SECONDS / 2
_SHORTEST_ATTEMPT = 1.0  # seconds; an attempt that is cut shorter would only leave its outcome in doubt
_ANSWER_BYTES = 2**20
_KEPT_CONNECTIONS = 16


class _Setback(NamedTuple):
    """An attempt that is worth another."""

    reason: str
    may_have_landed: bool


class Remote:
    def __init__(
        self, topology: str, source: str, drafter: Drafter, url: str | None, token: str | None, timeout: float
    ) -> None:
        self._url = _checked_url(url)
        if not (isinstance(token, str) and re.fullmatch("[ -~]+", token := token.strip())):
            raise UsageError(f"url= needs token=, the ASCII text that `restante token APP {source}` prints.")
        if not (isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT):
            raise UsageError(f"timeout= is {brief(timeout)}; give seconds, above 0 and up to {_LONGEST_TIMEOUT:,.0f}.")
        self._topology = topology
        self._source = source
        self._token = token
        self._timeout = timeout
        self._outlines = cache(lambda name: outline_of(drafter.codec(name)))
        self._pools: dict[int, urllib3.PoolManager] = {}  # by process, since a fork must not use its parent's sockets

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.clear()

    def commit(self, call: Call) -> Accepted:
        """Unless it raises CommitInDoubt, an error means that none landed."""
        body, key = wire.encode(self._topology, call, self._outlines), secrets.token_hex(16)
        positions = [at for draft in call.drafts for at in draft.positions]
        deadline, is_in_doubt, earlier = time.monotonic() + self._timeout, False, 0
        while True:
            try:
                outcome = self._attempt(body, key, positions, deadline - time.monotonic())
            except RestanteError as error:
                if is_in_doubt:
                    raise self._doubt(str(error)) from None
                raise
            if not isinstance(outcome, _Setback):
                return outcome
            is_in_doubt |= outcome.may_have_landed
            pause = backoff(_PAUSES, earlier) * random.uniform(0.5, 1)
            if time.monotonic() + pause > deadline:
                break
            time.sleep(pause)
            earlier += 1
        if is_in_doubt:
            raise self._doubt(outcome.reason)
        raise Unreachable(
            f"{self._url} has not taken the call within timeout={self._timeout:g} s: {outcome.reason.rstrip('.')}. "
            "Check that `restante run APP --http` serves that address, and try again."
        )

    def _doubt(self, reason: str) -> CommitInDoubt:
        return CommitInDoubt(
            f"{self._url} has not confirmed the call: {reason.rstrip('.')}. It may stand or not, so publish those "
            "messages again only with their ids."
        )

    def _attempt(self, body: bytes, key: str, positions: list[int], seconds: float) -> Accepted | _Setback:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": wire.MEDIA_TYPE, "Idempotency-Key": key}
        try:
            response = self._pool().request(
                "POST",
                f"{self._url}/sources/{quote(self._source, '')}",
                body=body,
                headers=headers,
                timeout=urllib3.Timeout(total=max(seconds, _SHORTEST_ATTEMPT)),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            if len(data := response.read(_ANSWER_BYTES)) == _ANSWER_BYTES:
                response.close()
        except exceptions.HTTPError as error:
            reason = self._shown(str(error))
            if isinstance(error, exceptions.SSLError) and isinstance(error.args[0], ssl.SSLCertVerificationError):
                raise UsageError(f"{self._url} is not trusted: {reason}. Name its CA in SSL_CERT_FILE.") from None
            if isinstance(error, exceptions.SSLError) and getattr(error.args[0], "reason", "") in _NO_TLS:
                raise UsageError(f"{self._url} does not answer with TLS; give http://, or the proxy's port.") from None
            return _Setback(reason, not isinstance(error, exceptions.ConnectTimeoutError))
        if response.status != 200:
            return self._refused(response.status, data, positions)
        with suppress(msgspec.DecodeError, IndexError):
            answer = msgspec.json.decode(data, type=wire.Answer)
            if answer.accepted + len(answer.duplicates) == len(positions):
                cancelled = {positions[at]: count for at, count in answer.cancelled.items()}
                return Accepted([positions[at] for at in answer.duplicates], cancelled)
        raise UsageError(f"{self._url} answered 200, but not as Restante does; check url=.")

    def _refused(self, status: int, data: bytes, positions: list[int]) -> _Setback:
        try:
            refused = msgspec.json.decode(data, type=wire.Refused)
        except (msgspec.DecodeError, UnicodeDecodeError):  # a proxy has answered
            refused = wire.Refused(f"It answered {status}, and not as Restante does; check url=, and any proxy.")
        text = self._shown(refused.error)
        if refused.is_full:
            raise StoreFull(text)
        if status in (408, 429) or status >= 500:
            return _Setback(text, status >= 500)
        if status == 401:
            raise UsageError(f"{self._url} refuses token=; give what `restante token APP {self._source}` prints there.")
        if status in (413, 422):
            position = positions[refused.item] if 0 <= refused.item < len(positions) else 0
            raise (MessageTooLarge if status == 413 else InvalidMessage)(text, position)
        raise UsageError(f"{self._url} refuses the request. {text}")

    def _shown(self, text: str) -> str:
        return safe(text.replace(self._token, "***"))

    def _pool(self) -> urllib3.PoolManager:
        if (pool := self._pools.get(os.getpid())) is None:
            self._pools = {os.getpid(): (pool := urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS))}
        return pool


def _checked_url(url: str | None) -> str:
    """The error does not show the URL, which may be the console's link with its token."""
    with suppress(exceptions.LocationParseError):
        parts = urllib3.util.parse_url(url if isinstance(url, str) else "")
        if parts.scheme in ("http", "https") and parts.host and not (parts.auth or parts.query or parts.fragment):
            return parts._replace(query=None, fragment=None).url.rstrip("/")
    raise UsageError(
        "url= must be the address of `restante run APP --http`, such as http://127.0.0.1:8080, "
        "with no user, query or fragment. The token goes into token=."
    )
