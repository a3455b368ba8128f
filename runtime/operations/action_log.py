"""Reads the log of what operators did. `Review` writes it. An entry names objects and fields, and never a value."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from restante.runtime.ledger import commands
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node
from restante.runtime.store.records import Entry

Action = dict[str, Any]
MOST_NAMED = 100  # objects in one entry


def newest(context: NodeContext, most: int, skipped: int = 0) -> tuple[list[Action], int]:
    """Those before the `skipped` newest, oldest first; and how many there are in all."""
    with context.node.read() as txn:
        total = node.ACTIONS.totals(txn).get("", 0)
        entries = islice(node.ACTIONS.entries(txn, ""), max(0, total - skipped - most), max(0, total - skipped))
        return [without_fields(each).value for each in entries], total


def without_fields(action: Entry) -> Entry:
    """Release 0.1 stored an edited message's fields, which stay until the store is next cleaned."""
    if "before" not in action.value:
        return action
    return action._replace(value={name: value for name, value in action.value.items() if name != "before"})


class Discards:
    def __init__(self, context: NodeContext) -> None:
        with context.node.read() as txn:
            actions = (entry.value for entry in node.ACTIONS.entries(txn, ""))
            self._actions = [action for action in actions if action["did"] in (commands.DISCARD, commands.ACCEPT)]

    def _at(self, places: Sequence[str]) -> list[Action]:
        return [action for action in reversed(self._actions) if not set(action["places"]).isdisjoint(places)]

    def of(self, title: str, places: Sequence[str]) -> Action | None:
        """The last that names the object."""
        return next((action for action in self._at(places) if title in action.get("objects", ())), None)

    def has_unnamed(self, places: Sequence[str]) -> bool:
        return any(action.get("count", 0) > len(action.get("objects", ())) for action in self._at(places))
