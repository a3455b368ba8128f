"""Asks receivers' tables for an object's row, since Restante does not keep every key that it has applied."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from restante.runtime.faults.text import error_line
from restante.runtime.messages.frames import Key
from restante.runtime.ports.target import Fault
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import TopologyError

_PATIENCE = 3.0


class Row(NamedTuple):
    key: Key | None = None  # the first reading that has one
    error: str = ""  # why the target cannot say


class RowFinder:
    """A target may be away or locked, so each is asked by a thread, and by no second one while that is stuck."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._turns = {receiver: threading.Lock() for receiver in context.app.receivers}

    def find(self, name: str, readings: Mapping[str, Sequence[Key]]) -> dict[str, Row]:
        """`readings` are those of one key, by receiver. One that has no table with a key for the class is left out."""
        mappings = {receiver: self._context.app.receivers[receiver].tables.get(name) for receiver in readings}
        asked = [receiver for receiver, mapping in mappings.items() if mapping and not mapping.is_keyless]
        found = dict.fromkeys(asked, Row(error=f"it has not answered within {_PATIENCE:g} s"))

        def ask(receiver: str) -> None:
            if self._turns[receiver].acquire(timeout=_PATIENCE):
                try:
                    found[receiver] = self._row(receiver, name, readings[receiver])
                except Exception as error:
                    found[receiver] = Row(error=error_line(error))
                finally:
                    self._turns[receiver].release()

        threads = [threading.Thread(target=ask, args=(receiver,), daemon=True) for receiver in asked]
        deadline = time.monotonic() + _PATIENCE
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return dict(found)

    def _row(self, receiver: str, name: str, keys: Sequence[Key]) -> Row:
        """The readings go singly, since a column may take 7 for '7', and may refuse a type that it cannot hold."""
        context, declared = self._context, self._context.app.receivers[receiver]
        with closing(context.open_target(declared, context)) as target:
            for key in keys:
                target.begin_reading()
                try:
                    if target.find(declared.tables[name], context.codecs[name].key_rows([key])):
                        return Row(key)
                except Exception as error:
                    if len(keys) == 1 or isinstance(error, TopologyError) or target.fault(error) is not Fault.REFUSED:
                        raise
                target.rollback()
        return Row()
