"""Decides when each store is cleaned with no operator: daily, or weekly while writers would have to wait for long.

Nothing that goes wrong here reaches the cluster. It is logged, and tried again later.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line
from restante.runtime.operations.cleaning import Cleaning, Pool, last_cleaned, pools
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node

DAY = 23 * 3600.0  # a little short, so that a job which runs daily cleans each time
WEEK = 7 * DAY
LARGE_BYTES = 128 * 2**20  # of live records
_LOOK_SECONDS = 3600.0
_BEGAN = "cleanings began"  # stands for the last cleaning of a store that has had none


def begin(context: NodeContext) -> None:
    """For each start of a cluster."""
    with context.node.read() as txn:
        has_begun = node.META.get(txn, _BEGAN) is not None
    if not has_begun:
        with context.node.write() as txn:
            node.META.put(txn, _BEGAN, context.clock())


class DailyCleaning:
    def __init__(self, context: NodeContext, *, has_drained: bool = False) -> None:
        """A run that `has_drained` may be the only one, so a store's first cleaning is then due at once."""
        self._context = context
        self._has_drained = has_drained
        self._pause = Pause()
        self._round: Iterator[object] = iter(())

    def due(self) -> list[Pool | None]:
        """None stands for the node's store."""
        context, due = self._context, []
        for pool in (*pools(context), None):
            now = context.clock()
            with context.node.read() as txn:
                last, began = last_cleaned(txn, pool), node.META.get(txn, _BEGAN, now)
            age = abs(now - (began if last is None else last))  # a clock that was set back must not put it off for ever
            if age >= DAY or (last is None and self._has_drained):
                if age >= WEEK or (pool.file if pool else context.node).sizes().live <= LARGE_BYTES:
                    due.append(pool)
        return due

    def advance(self) -> None:
        """Beside a running cluster. Returns when it would have to wait for a receiver."""
        if next(self._round, None) is None and not self._pause.holds(now := self._context.clock()):
            self._pause, self._round = Pause.of(_LOOK_SECONDS, now), self._clean(is_stopped=False)
            next(self._round, None)

    def run_stopped(self) -> None:
        """The caller has the folder's lock."""
        list(self._clean(is_stopped=True))

    def _clean(self, *, is_stopped: bool) -> Iterator[object]:
        due: list[Pool | None] = []
        with _logged(self._context.folder.store):
            due = self.due()
        for pool in due:
            with _logged((pool.file if pool else self._context.node).path):
                yield from Cleaning(self._context, is_stopped=is_stopped).of(pool)


@contextmanager
def _logged(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(
            "Settled messages could not be erased from %s; that will be tried again. %s", path, error_line(error)
        )
