"""Capture from PostgreSQL's write-ahead log, through a publication and a replication slot.

Whatever may have left a change out of the stream changes the table's version: a new slot, an altered publication, or a
table that was out of it for a while.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import Entry, LogBatch, LogPosition, StreamMark, TriggerStep, label_of
from restante.connectors.sql.postgres import retention
from restante.connectors.sql.postgres.keys import given_keys
from restante.connectors.sql.postgres.locking import LockingCapture
from restante.connectors.sql.postgres.log_reading import LogReading
from restante.connectors.sql.postgres.published_tables import OWN_PUBLICATION, PublishedTables
from restante.connectors.sql.postgres.slot import Slot
from restante.connectors.sql.reader import Locked, SqlReader
from restante.connectors.sql.schema import Version, tag
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.faults.logs import log
from restante.topology.tables import CaptureKind

_QUIET_SECONDS = 1.0  # of waiting for a new slot
_GIGABYTE = 2**30
_PUBLICATIONS = f"""
SELECT DISTINCT substring(name FROM '^{OWN_PUBLICATION}') FROM (SELECT pubname FROM pg_publication
    UNION SELECT slot_name FROM pg_replication_slots WHERE database = current_database()) AS each (name)
WHERE name ~ '^{OWN_PUBLICATION}' ORDER BY 1"""
_STATE = """
SELECT count(*), sum(xmin::text::bigint), current_setting('synchronous_standby_names')
FROM (SELECT xmin FROM pg_publication UNION ALL SELECT xmin FROM pg_publication_rel) AS each"""


class LogCapture(LockingCapture):
    kind = CaptureKind.LOG
    subject = "publication of"

    def __init__(self, reader: SqlReader, name: str) -> None:
        super().__init__(reader, name)
        self._found: Slot | None = None
        self._bounds: dict[int, BoundTable] = {}  # by the oid of each part
        self._stream = ""  # the one that the versions are of
        self._reading: LogReading | None = None
        self._is_exact = False
        self._end = 0  # of the log, when it was last looked at
        self._warnings: list[str] = []

    @staticmethod
    def names(reader: SqlReader) -> list[str]:
        return sorted({name.rpartition("_")[0] for (name,) in reader.run(_PUBLICATIONS)})

    def _publications(self) -> tuple[str, list[str]]:
        """The name for a new one, and those that are there. One topology may be deployed in several schemas."""
        own, is_anywhere = f"{self.name}_{tag(self.reader.home())}", self.reader.database.all_schemas
        names = (name for (name,) in self.reader.run(_PUBLICATIONS))
        return own, [name for name in names if name == own or (is_anywhere and name.startswith(self.name))]

    @property
    def _slot(self) -> Slot:
        if not self._found:
            own, found = self._publications()
            self._found = Slot(self.reader, found[0] if found and own not in found else own)
        return self._found

    def is_installed(self) -> bool:
        return bool(self._publications()[1])

    def find_log(self) -> bool:
        return self.is_installed()

    def _waiting(self) -> str:
        return f"The replication slot waits for the transactions that are open on the server of {self.reader.database}."

    def provide_log(self) -> None:
        self._slot.publication.provide()  # first, since a slot cannot decode what is older than its publication
        if not self._slot.provide(_QUIET_SECONDS):
            raise Locked(self._waiting())

    def install(self, bounds: Sequence[BoundTable]) -> None:
        slot = self._slot
        try:
            slot.publication.provide()
            with self.reader.reading():
                steps = self.steps(bounds)
            self.apply(steps)  # before the slot, so that a failure leaves nothing that keeps the log
            if not slot.provide(_QUIET_SECONDS):
                log.warning("%s", self._waiting())
                while not slot.provide(_QUIET_SECONDS):
                    pass
            self._warnings = retention.bound(self.reader)
        finally:
            slot.close()

    def description(self) -> str:
        return f"Capturing changes from the log, through the replication slot {self._slot.name}."

    def warnings(self) -> list[str]:
        return self._warnings

    def uninstall(self) -> list[str]:
        self.close()
        for name in (found := self._publications()[1]):
            self._remove(name)
        return ["the replication slot and its publication"] * bool(found)

    def _remove(self, publication: str) -> None:
        slot = Slot(self.reader, publication)
        try:
            slot.drop()
        finally:
            slot.close()
        retention.unbound(self.reader)
        with self.reader.reading():
            steps = slot.publication.steps([])
        self.apply(steps)
        self.write([f"DROP PUBLICATION IF EXISTS {publication}"])

    def steps(self, bounds: Sequence[BoundTable]) -> list[TriggerStep]:
        return self._slot.publication.steps([bound.table for bound in bounds])

    def state(self) -> object:
        state = self._slot.state()
        self._end = state.end
        return state.stream, self.reader.run(_STATE)

    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        """The stream is read for these tables from now on."""
        publication = self._slot.publication
        members, self._stream = PublishedTables(self.reader).members(publication.name), self._slot.state().stream
        self._bounds = {oid: bound for bound in bounds for oid in bound.table.stores.values()}
        if self._reading:
            self._reading.follow(self._bounds)
        common, versions = (self._stream, publication.version()), {}
        for table in (bound.table for bound in bounds):
            parts = [members[oid].version for oid in table.stores.values() if oid in members]
            versions[table.name] = replace(table.version, shape=tag(table.version.shape, common, parts))
        return versions

    def start(self, position: LogPosition) -> None:
        self.close()
        position.serial, position.taken = None, []  # of triggers that it may have had
        earlier = position.stream.partition(" ")[0]
        if earlier.startswith(self.name) and earlier != self._slot.publication.name:  # its schema had another name
            self._remove(earlier)

    def _from(self, position: LogPosition) -> LogReading:
        if self._stream and position.stream != self._stream:
            position.stream, position.mark, position.owed = self._stream, StreamMark(), []
        reading = self._reading
        if not reading or (reading.stream, reading.passed) != (position.stream, position.mark):
            if reading:
                reading.close()
            self._reading = reading = LogReading(self._slot, position)
            reading.follow(self._bounds)
        return reading

    def has_news(self, position: LogPosition) -> bool:
        reading = self._from(position)
        return reading.has_news() or (self._is_exact and reading.has_commits())

    def poll_exactly(self) -> None:
        self._is_exact = True

    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        return self._from(position).take(skipping)

    def take_all(self, position: LogPosition) -> Iterator[LogBatch]:
        return self._from(position).take_all()

    def pass_all(self, position: LogPosition) -> Iterator[None]:
        if self._from(position).pass_all(position):
            yield

    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None:
        self._from(position).advance(position, entries)

    def skip_idle(self, position: LogPosition) -> bool:
        (reading := self._from(position)).poll()
        return reading.move(position)

    def confirm(self, position: LogPosition) -> None:
        if self._reading and self._reading.stream == position.stream:
            self._reading.receiver.confirm(position.mark.lsn)

    def key_source(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> tuple[list[str], str]:
        labels, keys = {label_of(table.bound) + mark for mark in marks}, list[object]()
        for entry in entries:
            if entry.label in labels:
                keys += entry.keys
        return given_keys(table.bound, keys, self._slot.codec)

    def note(self, label: str) -> None:
        reader, publication = self.reader, self._slot.publication
        with reader.writing():
            ((lsn,),) = reader.run(f"SELECT pg_logical_emit_message(true, '{publication.name}', '') - '0/0'")
            remarks = publication.remarks()
            reader.run(publication.remarking(replace(remarks, notes=remarks.notes | {label: int(lsn)})))

    def last_id(self) -> int:
        self._slot.flush(end := self._slot.state().end)
        return end

    def is_read_up_to(self, position: LogPosition, id_: int) -> bool:
        return position.mark.lsn >= id_ and not position.owed

    def watched(self) -> list[int]:
        return self._reading.watched() if self._reading and not self._is_exact else []

    def retained_bytes(self) -> int | None:
        return self._slot.state().retained_bytes

    def problems(self) -> list[str]:
        if self._found and self._found.is_being_made:
            return [self._waiting()]
        passed = self._reading.passed.lsn if self._reading else 0
        if passed and (gigabytes := (self._end - passed) // _GIGABYTE) > 0:
            return [
                f"The server of {self.reader.database} keeps over {gigabytes} GB of its log that have yet to be read. "
                "If that grows, make room on its disk, or end the capture with `restante uninstall`."
            ]
        return []

    def close(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = None
        if self._found:
            self._found.close()
