"""Asks receivers' tables for an object's row, since Restante does not keep every key that it has applied."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing

from restante.runtime.faults.text import error_line
from restante.runtime.messages.frames import Key
from restante.runtime.stages.context import NodeContext

_PATIENCE = 3.0
Rows = set[Key] | str  # the keys that have one, or why the target cannot say


class RowFinder:
    """A target may be away or locked, so each is asked by a thread, and by no second one while that is stuck."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._turns = {receiver: threading.Lock() for receiver in context.app.receivers}

    def find(self, receivers: Sequence[str], name: str, keys: Sequence[Key]) -> dict[str, Rows]:
        """For those of the receivers that write the class to a table with a key."""
        mappings = {receiver: self._context.app.receivers[receiver].tables.get(name) for receiver in receivers}
        asked = [receiver for receiver, mapping in mappings.items() if mapping and not mapping.is_keyless]
        found: dict[str, Rows] = dict.fromkeys(asked, f"it has not answered within {_PATIENCE:g} s")
        threads = [threading.Thread(target=self._ask, args=(each, name, keys, found), daemon=True) for each in asked]
        deadline = time.monotonic() + _PATIENCE
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return dict(found)

    def _ask(self, receiver: str, name: str, keys: Sequence[Key], found: dict[str, Rows]) -> None:
        context, declared = self._context, self._context.app.receivers[receiver]
        if not self._turns[receiver].acquire(timeout=_PATIENCE):
            return
        try:
            with closing(context.open_target(declared, context)) as target:
                target.begin_reading()
                positions = target.find(declared.tables[name], context.codecs[name].key_rows(keys))
                found[receiver] = {keys[at] for at in positions}
        except Exception as error:
            found[receiver] = error_line(error)
        finally:
            self._turns[receiver].release()
