"""Takes the steps that lock a user's table, without holding up its users for more than a moment."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle

from restante.connectors.sql.capture.base import Capture, Entry, TriggerStep
from restante.connectors.sql.reader import Altered, Locked, SqlReader
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.faults.logs import log
from restante.runtime.ports.target import Row
from restante.topology.errors import RestanteError, UsageError

# The table's writers queue behind a request for its lock. The long wait outlasts transactions that always overlap.
_LOCK_MILLISECONDS = (200, 200, 200, 1000)
_PAUSE_SECONDS = 0.5  # in which they catch up
_QUIET_ATTEMPTS = 3
_PATIENCE_SECONDS = 60


class LockingCapture(Capture):
    can_skip = True
    subject: str  # what a step changes, as it stands before a table's name

    def __init__(self, reader: SqlReader, name: str) -> None:
        super().__init__(reader, name)
        self._waits: dict[str, Iterator[int]] = defaultdict(lambda: cycle(_LOCK_MILLISECONDS))

    def _take(self, step: TriggerStep) -> None:
        """A transaction that locked several tables would hold up their writers while it waited for the last, and could
        deadlock with them."""
        with self.reader.writing():
            self.reader.run("; ".join([f"SET LOCAL lock_timeout = {next(self._waits[step.table])}", *step.statements]))
        del self._waits[step.table]

    def apply(self, steps: Sequence[TriggerStep]) -> None:
        for step in steps:
            self._take_when_free(step)

    def _take_when_free(self, step: TriggerStep) -> None:
        deadline, attempts = time.monotonic() + _PATIENCE_SECONDS, 0
        while True:
            try:
                return self._take(step)
            except Locked:
                if time.monotonic() > deadline:
                    raise RestanteError(
                        f"The {self.subject} {step.table!r} could not be changed in {_PATIENCE_SECONDS} s without "
                        "holding up its users: it always had a long transaction open. End that, or choose a quieter "
                        "time, and run this command again."
                    ) from None
                if (attempts := attempts + 1) == _QUIET_ATTEMPTS:
                    log.warning("Waiting for the open transactions on %r to end, to change its capture.", step.table)
                time.sleep(_PAUSE_SECONDS)

    def try_to_apply(self, steps: Sequence[TriggerStep]) -> dict[str, str]:
        problems: dict[str, str] = {}
        for step in steps:
            try:
                if step.table not in problems and (step.is_needed or not problems):
                    self._take(step)
            except (Locked, Altered):
                problems[step.table] = "It has a long transaction open."
            except UsageError as error:
                problems[step.table] = str(error)
        return problems

    @abstractmethod
    def key_source(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> tuple[list[str], str]:
        """SQL for each value of the keys, and for where they come from."""

    def key_query(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> str:
        values, rest = self.key_source(table, entries, marks)
        return f"SELECT {', '.join(values)} {rest}"

    def changed_keys(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> list[Row]:
        values, rest = self.key_source(table, entries, marks)
        with self.reader.attempting():
            return self.reader.run(f"SELECT {table.key_terms(values)} {rest}")
