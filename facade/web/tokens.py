"""Who may use the console, and who may publish as which source. Tokens are kept in the data folder."""

import hmac
import os
import re
import secrets

from restante.runtime.stages.context import NodeContext
from restante.runtime.store.node import META
from restante.topology.errors import UsageError, brief, choices

_SHORTEST = 16


def variable_of(source: str | None) -> str:
    return "RESTANTE_CONSOLE_TOKEN" if source is None else f"RESTANTE_TOKEN_{re.sub('[^A-Z0-9]', '_', source.upper())}"


class Tokens:
    """Each token has an owner: a source's name, or None for the console. The environment overrides a stored one."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self.owners: list[str | None] = [None, *context.app.sources]
        self._given = {owner: text for owner in self.owners if (text := os.environ.get(variable_of(owner), "").strip())}
        for owner, text in self._given.items():
            if len(text) < _SHORTEST or list(self._given.values()).count(text) > 1:
                raise UsageError(f"{variable_of(owner)} needs {_SHORTEST} characters or more, and a value of its own.")
            if not (text.isascii() and text.isprintable()):
                raise UsageError(f"{variable_of(owner)} has a character that no HTTP header can carry; use ASCII.")

    def _known(self, owner: str | None) -> str | None:
        with self._context.node.read() as txn:
            return self._given.get(owner) or META.get(txn, ("token", owner))

    def of(self, owner: str | None, *, renew: bool = False) -> str:
        """The owner's token, which is made on first use."""
        if owner not in self.owners:
            raise UsageError(f"{brief(owner)} is no source here. {choices(owner, self._context.app.sources)}")
        if renew and owner in self._given:
            raise UsageError(f"That token comes from {variable_of(owner)}; change it there.")
        with self._context.node.write() as txn:
            if renew or not META.get(txn, ("token", owner)):
                META.put(txn, ("token", owner), secrets.token_hex(24))
        return self._known(owner) or ""

    def admits(self, owner: str | None, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        known = self._known(owner) if owner in self.owners else None
        return bool(known and scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), known.encode()))
