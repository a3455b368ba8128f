"""Moves one source's scheduled messages into its outbox when they are due.

A cancel that committed before the due time wins. So the cancels that are still on their way to the store are brought
in first, and only what was due when that began is fired.
"""

from collections.abc import Sequence
from typing import Protocol

from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import schedule, schedule_restores
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import META
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.schedule import DAMAGED, DUE, STATE
from restante.topology.errors import DamagedRecord, StoreError

_FIRE, _REPORT_DAMAGE = "fire", "report damage"
_RESTORED = (
    "the data folder was restored or copied, so some may have been sent already, under other idempotency keys. "
    "Cancel those with `restante scheduled APP cancel CLASS KEY`, and send the rest with "
    "`restante resume APP --accept`."
)


class Held(StoreError):
    """Due messages have to wait. As for a store that fails, `status` shows why, and they are tried again."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(f"Scheduled messages of {source!r} are due, and wait: {reason}")


class CancelPath(Protocol):
    """A way on which committed cancels reach the node's store only later."""

    def rests_until(self) -> float:
        """When `catch_up` is next worth calling, or 0 for now."""

    def catch_up(self, due: float) -> float | None:
        """Returns a time, `due` or later, before which every cancel is in the store. None if that takes longer."""

    def forget(self) -> None:
        """Nothing is due, so what `catch_up` has found is of no more use. After a clock step it could mislead."""


class Firing:
    def __init__(self, context: NodeContext, outbox: Outbox, paths: Sequence[CancelPath] = ()) -> None:
        self._context = context
        self._outbox = outbox
        self.source = source = outbox.source
        self._paths = paths
        self._routed = {name for own, name in context.layout.routes if own == source}
        self.rank: Rank = (0, 0)  # of the most urgent class that is due

    def _firsts(self, txn: Txn) -> dict[str, float]:
        """Each class's next due time. Messages of a class that no route carries stay where they are."""
        own = [name for source, name in schedule.totals(txn) if source == self.source and name in self._routed]
        return {name: due for name in own if (due := schedule.next_due(txn, [(self.source, name)])) is not None}

    def due(self, txn: Txn) -> dict[str, float]:
        tasks = {}
        if DAMAGED.count(txn) and STATE.get(txn, ("damage", self.source)) == META.get(txn, "accepts", 0):
            tasks[_REPORT_DAMAGE] = 0.0
        now, rank = self._context.clock(), self._context.layout.rank
        firsts = self._firsts(txn) if DUE.count(txn) else {}
        if all(due > now for due in firsts.values()):
            for path in self._paths:
                path.forget()
        if firsts:
            self.rank = max((rank(name) for name, due in firsts.items() if due <= now), default=(0, 0))
            tasks[_FIRE] = max([min(firsts.values()), *(path.rests_until() for path in self._paths)])
        return tasks

    def run(self, task: str) -> set[str]:
        """Fires a frame's worth. Returns the classes that got messages."""
        if task == _REPORT_DAMAGE:
            raise DamagedRecord(
                f"Scheduled messages of {self.source!r} were damaged, and have not been sent. Restore the data "
                "folder, or give them up with `restante resume APP --accept`."
            )
        node, clock = self._context.node, self._context.clock
        with node.read() as txn:
            firsts = self._firsts(txn)
            if schedule_restores.may_have_fired(txn, [(self.source, name) for name in firsts]):
                raise Held(self.source, _RESTORED)
        if not firsts or (due := min(firsts.values())) > (until := clock()):
            return set()
        for path in self._paths:
            if (caught_up := path.catch_up(due)) is None:
                return set()
            until = min(until, caught_up)
        # Messages leave the outbox only by a later commit, which puts this one on disk.
        with node.write(is_repeatable=True) as txn:
            now, damaged = clock(), DAMAGED.count(txn)  # the clock may have been set back meanwhile
            fired = self._outbox.fire(txn, firsts, min(until, now), now)
            if DAMAGED.count(txn) > damaged:
                STATE.put(txn, ("damage", self.source), META.get(txn, "accepts", 0))
        return fired
