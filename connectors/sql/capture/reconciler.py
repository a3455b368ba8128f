"""Runs the reconciliations of several tables in the order that their references need, and paces them."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from restante.connectors.sql.capture.progress import Progress
from restante.connectors.sql.capture.reconciliation import FeedContext, Reconciliation, Steps
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.full_checks import FullChecks
from restante.connectors.sql.reader import Altered, Locked
from restante.runtime.ports.source import Pulled
from restante.runtime.ports.target import Row
from restante.topology.errors import Unavailable, UsageError

_PAUSE_FACTOR = 4  # a table pauses so many times as long as its reconciliation took
_RETRY_SECONDS = 1.0


class Reconciler:
    """Tables go by the names of their classes. `errors` is the feed's, and says why a table's last read failed."""

    def __init__(self, feed: FeedContext, errors: dict[str, str], full_checks: FullChecks) -> None:
        self._feed = feed
        self._errors = errors
        self._full_checks = full_checks
        self.running: dict[str, Reconciliation] = {}
        self._paused_until: dict[str, float] = {}
        self._seconds: dict[str, float] = {}  # that each table's last reconciliation took

    @property
    def seconds_for_all(self) -> float:
        return sum(self._seconds.values())

    def is_paused(self, name: str) -> bool:
        return self._paused_until.get(name, 0) > time.monotonic()

    def end_pause(self, name: str) -> None:
        self._paused_until.pop(name, None)

    def note_sent(self, name: str, keys: Sequence[Row]) -> None:
        """The feed has sent these rows, so a reconciliation that is under way must leave them alone."""
        if name in self.running:
            self.running[name].note_logged(keys)

    def give_up(self, name: str) -> None:
        if reconciliation := self.running.pop(name, None):
            reconciliation.close()

    def give_up_all(self) -> None:
        for name in list(self.running):
            self.give_up(name)

    def steps(self, tables: Sequence[TableRows], copied: Mapping[str, Progress]) -> Steps[None]:
        """`tables` has parents first. All puts go in that order, and then all deletes in the opposite one."""
        self.running = {rows.codec.name: Reconciliation(rows, copied[rows.codec.name], self._feed) for rows in tables}
        names, seconds = list(self.running), defaultdict[str, float](float)
        for phase, order in ((Reconciliation.puts, names), (Reconciliation.deletes, names[::-1])):
            for name in order:
                began = time.monotonic()
                yield from self._until_given_up(name, phase)
                seconds[name] += time.monotonic() - began
        for name in self.running:
            self._errors.pop(name, None)
            self._paused_until[name] = time.monotonic() + _PAUSE_FACTOR * seconds[name]
        self._seconds |= seconds
        self.give_up_all()
        yield Pulled()

    def _until_given_up(self, name: str, phase: Callable[[Reconciliation], Steps[None]]) -> Steps[None]:
        if not (reconciliation := self.running.get(name)):
            return
        try:
            for step in phase(reconciliation):
                yield step
                if name not in self.running:
                    return
        except (Unavailable, UsageError) as error:
            if self._feed.is_one_off:
                raise
            if not isinstance(error, Locked | Altered):
                self._errors[name] = f"The table {reconciliation.rows.mapping.table!r} cannot be compared: {error}"
            self.give_up(name)
            self._paused_until[name] = time.monotonic() + _RETRY_SECONDS
            self._full_checks.ask()
