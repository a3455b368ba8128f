"""Chooses between the log and triggers, and then stands for the one that is chosen.

The database itself shows which kind a reader has. A move installs the new kind and then removes the old. No table's
version is the same under both, so all are reconciled, wherever a crash interrupts the move.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import Capture, Entry, LogBatch, LogPosition, TriggerStep
from restante.connectors.sql.postgres import obstacles
from restante.connectors.sql.postgres.capture import TriggerCapture
from restante.connectors.sql.postgres.log_capture import LogCapture
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table, Version
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.faults.logs import log
from restante.runtime.ports.target import Row
from restante.topology.errors import Unavailable, UsageError
from restante.topology.tables import CaptureKind

_WAY_OUT = 'Change that, or use triggers: `--capture triggers`, or capture="triggers" in a topology.'


class ChosenCapture(Capture):
    can_skip = True

    def __init__(self, reader: SqlReader, name: str, wanted: str) -> None:
        super().__init__(reader, name)
        self._wanted = wanted
        self._triggers, self._log = TriggerCapture(reader, name), LogCapture(reader, name)
        self._chosen: TriggerCapture | LogCapture | None = None
        self._provided: Capture | None = None  # the kind for which the other has been removed
        self._reason = ""  # for triggers
        self.kind = wanted

    @staticmethod
    def names(reader: SqlReader) -> list[str]:
        return sorted({*TriggerCapture.names(reader), *LogCapture.names(reader)})

    @property
    def _active(self) -> Capture:
        """Until `follow` has chosen, the kind that is installed."""
        if self._chosen:
            return self._chosen
        has_log = self._log.is_installed()
        is_log = has_log and (self._wanted == CaptureKind.LOG or not self._triggers.is_installed())
        return self._log if is_log else self._triggers

    def _choose(self, tables: Sequence[Table], keys: Mapping[str, Sequence[str]]) -> tuple[str, dict[str, str]]:
        """Why the log is not to be used at all, and why not for single tables."""
        if self._wanted == CaptureKind.TRIGGERS:
            return "that was asked for", {}
        server, has_log = obstacles.Server.of(self.reader), self._log.is_installed()
        if has_log and server.is_standby:
            raise Unavailable(f"{self.reader.database} is a standby.")
        reason = server.lasting_obstacle() if has_log else server.obstacle_to_installing()
        if not (reason or self._wanted) and server.is_strict:
            reason = obstacles.STRICTNESS
        refused = {} if reason else obstacles.of_tables(self.reader, tables, keys)
        if not (reason or refused or self._wanted) and self._triggers.is_installed():
            reason = "it has them already, and the log has not been asked for"
        return reason, refused

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"Changes to {self.reader.database} cannot be captured from the log, because {reason}. {_WAY_OUT}"
        )

    def check(self, tables: Sequence[Table]) -> None:
        self._check(tables, {})

    def _check(self, tables: Sequence[Table], keys: Mapping[str, Sequence[str]]) -> None:
        if self._wanted == CaptureKind.LOG:
            with self.reader.reading():
                reason, refused = self._choose(tables, keys)
                if reason or (refused and not self._log.is_installed()):  # else only those tables are held
                    raise self._refusal(reason or ", and ".join(refused.values()))

    def follow(self, bounds: Sequence[BoundTable]) -> dict[str, str]:
        if self._chosen is self._triggers:
            return {}
        with self.reader.reading():
            reason, refused = self._choose([bound.table for bound in bounds], _keys(bounds))
        if self._wanted != CaptureKind.LOG:
            self._reason = reason or next(iter(refused.values()), "")
        elif reason:
            self._log.close()
            raise self._refusal(reason)
        if not self._chosen:
            self._chosen = self._triggers if self._reason else self._log
            self.kind = self._chosen.kind
        if self._chosen is self._triggers:
            return {}
        return {
            name: f"The table {name!r} cannot be captured from the log, because {why}. {_WAY_OUT}"
            for name, why in refused.items()
        }

    @property
    def _other(self) -> TriggerCapture | LogCapture:
        return self._triggers if self._chosen is self._log else self._log

    def install(self, bounds: Sequence[BoundTable]) -> None:
        self._check([bound.table for bound in bounds], _keys(bounds))
        refused = self.follow(bounds)
        self._active.install([bound for bound in bounds if bound.table.name not in refused])
        if self._other.is_installed():
            self._other.uninstall()

    def provide_log(self) -> None:
        if self._reason and self._chosen is self._log:
            self._triggers.provide_log()
            self._log.close()
            self._chosen, self.kind = self._triggers, self._triggers.kind
            log.warning("%s", self.description())
        self._active.provide_log()
        if self._chosen and self._provided is not self._chosen:
            if (other := self._other).is_installed():
                with self.reader.reading(is_patient=False):
                    steps = other.steps([])
                if other.try_to_apply(steps):
                    return
                other.uninstall()
            self._provided = self._chosen

    def state(self) -> object:
        is_moving = self._provided is not (self._triggers if self._reason else self._log)
        return object() if is_moving else self._active.state()

    def description(self) -> str:
        if self._chosen is self._log:
            return self._log.description()
        return f"Capturing changes with triggers, because {self._reason}."

    def warnings(self) -> list[str]:
        is_strict = self._chosen is self._log and obstacles.Server.of(self.reader).is_strict
        return [*self._log.warnings(), *[f"Take care: {obstacles.STRICTNESS} until Restante sees it."] * is_strict]

    def uninstall(self) -> list[str]:
        return [*self._log.uninstall(), *self._triggers.uninstall()]

    def find_log(self) -> bool:
        return self._active.find_log()

    def tokens(self) -> dict[str, int]:
        return self._triggers.tokens() if self._chosen is self._triggers else {}

    def steps(self, bounds: Sequence[BoundTable]) -> list[TriggerStep]:
        return self._active.steps(bounds)

    def apply(self, steps: Sequence[TriggerStep]) -> None:
        self._active.apply(steps)

    def try_to_apply(self, steps: Sequence[TriggerStep]) -> dict[str, str]:
        return self._active.try_to_apply(steps)

    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        return self._active.versions(bounds)

    def start(self, position: LogPosition) -> None:
        self._active.start(position)

    def has_news(self, position: LogPosition) -> bool:
        return self._active.has_news(position)

    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        return self._active.take(position, skipping)

    def take_all(self, position: LogPosition) -> Iterator[LogBatch]:
        return self._active.take_all(position)

    def pass_all(self, position: LogPosition) -> Iterator[None]:
        return self._active.pass_all(position)

    def key_query(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> str:
        return self._active.key_query(table, entries, marks)

    def changed_keys(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> list[Row]:
        return self._active.changed_keys(table, entries, marks)

    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None:
        self._active.advance(position, entries)

    def confirm(self, position: LogPosition) -> None:
        self._active.confirm(position)

    def skip_idle(self, position: LogPosition) -> bool:
        return self._active.skip_idle(position)

    def note(self, label: str) -> None:
        self._active.note(label)

    def last_id(self) -> int:
        return self._active.last_id()

    def is_read_up_to(self, position: LogPosition, id_: int) -> bool:
        return self._active.is_read_up_to(position, id_)

    def poll_exactly(self) -> None:
        self._log.poll_exactly()

    def watched(self) -> list[int]:
        return self._log.watched()

    def retained_bytes(self) -> int | None:
        return self._active.retained_bytes()

    def problems(self) -> list[str]:
        return self._log.problems()

    def close(self) -> None:
        self._log.close()


def _keys(bounds: Sequence[BoundTable]) -> dict[str, Sequence[str]]:
    return {bound.table.name: bound.key for bound in bounds}
