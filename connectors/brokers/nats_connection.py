"""A connection to NATS, for the bus and for listeners.

Credentials and TLS come from the variables of the `nats` command: NATS_CREDS, NATS_USER with NATS_PASSWORD, NATS_TOKEN,
NATS_CA, and NATS_CERT with NATS_KEY.
"""

import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from nats.aio.client import Client

from restante.topology.brokers import Broker
from restante.topology.names import fingerprint, slug

_CHECK_SECONDS = 2.0


def token(name: str) -> str:
    """A name as one part of a subject or a stream's name."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    return f"{slug(name, '-')[:40]}-X{fingerprint(name.encode(), 6)}"


def _credentials() -> dict[str, Any]:
    variable, context = os.environ.get, None
    if variable("NATS_CA") or variable("NATS_CERT"):
        context = ssl.create_default_context(cafile=variable("NATS_CA"))
        if certificate := variable("NATS_CERT"):
            context.load_cert_chain(certificate, variable("NATS_KEY"))
    names = {"user_credentials": "NATS_CREDS", "user": "NATS_USER", "password": "NATS_PASSWORD", "token": "NATS_TOKEN"}
    return {"tls": context, **{option: variable(name) for option, name in names.items()}}


class Connection:
    """It never reconnects. `Background` starts over instead, which also recreates what a server has lost."""

    def __init__(self) -> None:
        self.client = Client()
        self._error: Exception | None = None
        self._ended = anyio.Event()

    @asynccontextmanager
    async def opened(self, broker: Broker, inbox: str) -> AsyncIterator[Client]:
        servers = [each if "://" in each else f"nats://{each}" for each in broker.location.split(",")]
        try:
            await self.client.connect(
                servers,
                error_cb=self._on_error,
                closed_cb=self._on_close,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=2,
                connect_timeout=2,
                inbox_prefix=inbox,
                **_credentials(),
            )
            self._error, self._ended = None, anyio.Event()
            yield self.client
        except Exception as error:
            raise self._error or error from None
        finally:
            with suppress(Exception), anyio.move_on_after(1, shield=True):
                await self.client.close()

    async def _on_error(self, error: Exception) -> None:
        self._error = error
        self._ended.set()

    async def _on_close(self) -> None:
        self._ended.set()

    def check(self) -> None:
        if self._ended.is_set():
            raise ConnectionError("the connection was closed")

    async def rest(self) -> None:
        """Sleeps for a moment, and raises if the connection fails meanwhile."""
        with anyio.move_on_after(_CHECK_SECONDS):
            await self._ended.wait()
        self.check()


async def acknowledge_all(client: Client, replies: Iterable[str]) -> None:
    for reply in replies:
        await client.publish(reply)
