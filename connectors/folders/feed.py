"""The feed of one class's dropped files.

Invariants:

1. One file is read at a time, from a copy that is on disk before the cursor names it.
2. The cursor counts that file's rows, and commits with their messages and failures.
3. No row is published before the whole file has been found readable.
4. What is known of finished files is stored by name, by digest and by inode, outside the cursor.
5. That a file was refused or held is stored before any later file is read.
"""

from collections.abc import Generator, Iterator, Sequence
from itertools import starmap
from typing import Any

from restante.connectors.commits import Part, joined
from restante.connectors.folders import copies, keys, problems, watching
from restante.connectors.folders.lateness import PassedOver, Turn, is_late
from restante.connectors.folders.rotation import Rotations, first_name, is_packed
from restante.connectors.folders.sightings import Sightings
from restante.connectors.folders.versions import Content, Hold, Named, Read, Skip, Version, decide, decide_renamed
from restante.connectors.folders.watching import Found, Stamp
from restante.runtime.faults.halving import isolating
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import safe
from restante.runtime.files.content import Batch, opener_of
from restante.runtime.files.reading import FileReader, located, open_reader
from restante.runtime.files.tables import FlawedCell
from restante.runtime.messages.documents import Malformed
from restante.runtime.messages.drafts import Drafter
from restante.runtime.messages.structs import Record, reader, replace
from restante.runtime.operations.published_rows import StoredPublishedRows
from restante.runtime.ports.source import Forked, Pulled, Undecodable
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.folder import Folder
from restante.topology.errors import InvalidMessage
from restante.topology.files import files_feed
from restante.topology.sources import Source

_FILES_A_SECOND = 1000  # a folder with more is listed less often


class Reading(Record, frozen=True):
    """The file whose copy is being read."""

    name: str
    pattern: str
    version: Version
    done: int  # rows
    is_next_cut: bool


class Cursor(Record, frozen=True):
    serial: int = 0  # of commits, which tells whether one that was in doubt went through
    newest: str = ""  # the digest of the last file that had rows
    reading: Reading | None = None
    latest: Turn | None = None  # of the last file that had rows and was not late
    has_listed: bool = False


_cursor, _version, _passed_over, _named = reader(Cursor), reader(Version), reader(PassedOver), reader(Named)


class DroppedFiles:
    def __init__(self, context: NodeContext, source: Source, name: str) -> None:
        self._name = name
        self._feed = files_feed(name)
        self._source = source
        self._known = StoredPublishedRows(context, source.name)
        self._drafter = Drafter(context.codecs, source.name)
        self._copy = Folder(context.app.data_dir).files / keys.of_name(f"{source.name} {name}")
        self._cursor = Cursor()
        self._run: Iterator[Pulled] | None = None
        self._offered: Pulled | None = None  # yielded, and not known to be stored
        self._sightings = Sightings(context.clock)
        self._folder_problems: list[str] = []
        self._rotations = Rotations()
        self._rotated: dict[str, str] = {}  # by a log's name, a file outside the pattern with rows that come first
        self._listed = 0

    def problems(self) -> list[str]:
        own = list(dict.fromkeys([*self._folder_problems, *self._sightings.problems()]))
        return own if len(own) <= 20 else [*own[:19], f"{len(own) - 19:,} more {self._feed} are not read."]

    def has_caught_up(self) -> bool:
        return self._sightings.has_caught_up()

    def pause(self) -> float:
        shortest = min(drop.settle for drop in self._source.drops[self._name])
        return max(min(1.0, shortest), 0.1, self._listed / _FILES_A_SECOND)

    def pull(self, stored: Any) -> Iterator[tuple[Pulled, Cursor]]:
        """A run outlasts a commit that fails, so that a full store does not have a long file parsed over and over."""
        cursor = Cursor() if stored is None else _cursor(stored)
        if self._offered and cursor.serial == self._cursor.serial - 1:
            yield self._offered, self._cursor
        elif cursor != self._cursor or self._run is None:
            self._cursor, self._run = cursor, self._steps()
        try:
            for pulled in self._run or ():
                if any(pulled) or self._cursor != cursor:
                    self._cursor = cursor = replace(self._cursor, serial=self._cursor.serial + 1)
                    self._offered = pulled
                else:
                    self._offered = None
                yield pulled, self._cursor
        except Exception:
            self._run = self._offered = None
            raise
        self._run = self._offered = None

    def _steps(self) -> Iterator[Pulled]:
        """Each step changes `_cursor` before it yields what is to be stored with that."""
        if reading := self._cursor.reading:
            self._check_copy(reading)
            yield from self._read(reading)
        files, self._folder_problems = watching.listing(self._source.drops[self._name])
        self._listed = len(files)
        yield from self._look_for_rotated(files)
        for file in self._sightings.update(self._unread(files), self._stored_turn):
            yield from self._pass_over(file, self._passed(file))
        for file, overtaken in self._sightings.finished(self.pause()):
            for other in overtaken:
                yield from self._pass_over(other, self._passed(other))
            yield from self._take(file)
        self._copy.unlink(missing_ok=True)

    def _look_for_rotated(self, files: Sequence[Found]) -> Iterator[Pulled]:
        """What lies outside the pattern at the first start was never asked for, such as an old backup."""
        outside = self._rotations.outside(self._source.drops[self._name], files)
        if not self._cursor.has_listed:
            self._cursor = replace(self._cursor, has_listed=True)
            earlier = {keys.earlier(each.digest): True for each in outside if not each.is_listed}
            yield Pulled(sent=[(self._feed, earlier)] if earlier else ())
        self._rotated = {
            each.log: each.name
            for each in outside
            if not any(self._known.look_up(self._feed, [each.digest, keys.earlier(each.digest)]))
        }
        self._folder_problems += starmap(problems.rotated, self._rotated.items())

    def _unread(self, listed: Sequence[Found]) -> list[Found]:
        files = [file for file in listed if not is_packed(file.name)]
        versions = self._known.look_up(self._feed, [keys.of_name(file.name) for file in files])
        return [file for file, last in zip(files, versions) if not last or _version(last).stamp != file.stamp]

    def _passed(self, file: Found) -> PassedOver | None:
        (noted,) = self._known.look_up(self._feed, [keys.passed_over(safe(file.name))])
        return _passed_over(noted) if noted else None

    def _stored_turn(self, file: Found) -> Turn | None:
        """A file that is held for being late has none, since it may be touched."""
        passed = self._passed(file)
        return passed.turn if passed and not (passed.held_digest or passed.was_read) else None

    def _take(self, file: Found) -> Iterator[Pulled]:
        (stored,) = self._known.look_up(self._feed, [keys.of_name(file.name)])
        last, passed = stored and _version(stored), self._passed(file)
        family = first_name(file.name) or file.name
        try:
            if rotated := self._rotated.get(family) or self._rotations.left_behind(file, last):
                self._sightings.put_off(file, problems.rotated(family, rotated), 5)  # with no turn, as it may rotate
                return
            if not (copied := self._copied(file, last)):
                return
            content, verdict = copied
            if isinstance(verdict, Hold):
                self._sightings.put_off(file, problems.repeated(file, verdict))
                return
            is_unchanged = last and last.digest == content.digest
            rows = last.rows if is_unchanged else (yield from self._count(file))
            may_be_cut = not file.drop.trusts_open_line and watching.ends_in_a_line(self._copy, file)
            if may_be_cut and isinstance(verdict, Read):
                self._sightings.put_off(file, problems.MAY_BE_CUT.format(name=file.name))
                yield from self._pass_over(file, passed)
                return
        except Malformed as error:
            self._sightings.put_off(file, f"{located(file.name, 1, error)} Nothing of it was read.")
            yield from self._pass_over(file, passed)
            return
        except OSError as error:
            self._sightings.put_off(file, f"{file.name} cannot be read, or copied to the data folder: {error}.", 5)
            if not isinstance(error, FileNotFoundError):
                yield from self._pass_over(file, passed)
            return
        if isinstance(verdict, Read) and rows > verdict.start:
            is_touched = passed and passed.is_touched(content.digest, file.stamp.modified_ns)
            is_new = is_touched or (passed and passed.was_read and verdict.start > 0)  # appended rows are new
            own, latest = self._sightings.turn(file), self._cursor.latest
            turn = passed.turn if passed and not is_new else own
            if not is_late(turn, latest, has_waited=bool(passed or file.drop.marker) and not is_new):
                self._cursor = replace(self._cursor, latest=own)
            elif latest and file.drop.late == "hold":
                self._sightings.put_off(file, problems.LATE.format(name=file.name, latest=latest.name))
                held = PassedOver(turn, content.digest, file.stamp.modified_ns)
                yield Pulled(sent=[(self._feed, {keys.passed_over(safe(file.name)): held})])
                return
        self._sightings.forget(file)
        known: dict[str, Any] = {}
        if passed and (isinstance(verdict, Read) or not passed.was_read):
            known[keys.passed_over(safe(file.name))] = None
        if last and last.rows and not is_unchanged and not content.extends:
            known[keys.replaced(file.name)] = last
        yield from self._begin(file, content, rows, verdict, known)

    def _copied(self, file: Found, last: Version | None) -> tuple[Content, Read | Skip | Hold] | None:
        """None if the file has changed meanwhile."""
        if not (content := copies.take(file, self._copy, last)):
            return None
        (twin,) = self._known.look_up(self._feed, [content.digest])
        verdict = decide(safe(file.name), content, last, twin, self._cursor.newest, file.drop.repeats)
        if isinstance(verdict, Read):
            for former in sorted(self._formers(file), key=lambda each: -each.version.rows):
                version = former.version
                if former.name != safe(file.name) and version.rows > verdict.start and version.size < content.size:
                    if not (compared := copies.take(file, self._copy, version)):
                        return None
                    if compared.extends:
                        return compared, decide_renamed(compared, former, file.drop.repeats)
        return content, verdict

    def _formers(self, file: Found) -> Iterator[Named]:
        """What the file's first rows may have been read as: its inode, its log, or that log's last numbered copy."""
        log_name = first_name(file.name)
        own = [keys.of_inode(file)]
        if not log_name or file.drop.repeats == "skip":  # dated files that each hold all rows so far are no log
            own.append(keys.last_copy(log_name or file.name))
        yield from map(_named, filter(None, self._known.look_up(self._feed, own)))
        if log_name:
            versions = self._known.look_up(self._feed, [keys.of_name(log_name), keys.replaced(log_name)])
            yield from (Named(safe(log_name), _version(each)) for each in versions if each)

    def _pass_over(self, file: Found, passed: PassedOver | None) -> Iterator[Pulled]:
        if not passed or passed.was_read:
            turn = passed.turn if passed else self._sightings.turn(file)
            yield Pulled(sent=[(self._feed, {keys.passed_over(safe(file.name)): PassedOver(turn)})])

    def _count(self, file: Found) -> Generator[Pulled, None, int]:
        rows = 0
        for _, batch in self._batches(file.name, file.drop.pattern):
            rows += len(batch.rows)
            yield Pulled()  # lets the worker's other feeds take a turn
        return rows

    def _begin(
        self, file: Found, content: Content, rows: int, verdict: Read | Skip, known: dict[str, Any]
    ) -> Iterator[Pulled]:
        version, name = Version(tuple(file.stamp), content.size, content.digest, rows), safe(file.name)
        known[keys.of_name(file.name)] = version
        if isinstance(verdict, Skip):
            if verdict.same_as != name:
                log.warning("%s is skipped: it equals %s, which has been read.", name, verdict.same_as)
        elif rows:
            known[content.digest], known[keys.of_inode(file)] = name, Named(name, version)
            if log_name := first_name(file.name):
                known[keys.last_copy(log_name)] = Named(name, version)
            reading = Reading(name, file.drop.pattern, version, verdict.start, verdict.is_first_cut)
            self._cursor = replace(self._cursor, newest=content.digest, reading=reading)
        yield Pulled(sent=[(self._feed, known)])
        if self._cursor.reading:
            yield from self._read(self._cursor.reading)

    def _check_copy(self, reading: Reading) -> None:
        """A store that was restored from a backup comes without the copy."""
        if copies.digest_of(self._copy) != reading.version.digest:
            files, _ = watching.listing(self._source.drops[self._name])
            taken = (copies.take(file, self._copy, None) for file in files if safe(file.name) == reading.name)
            if not any(content and content.digest == reading.version.digest for content in taken):
                raise self._halt(reading, "neither the file nor its copy in the data folder is as it was")

    def _halt(self, reading: Reading, cause: str) -> Forked:
        error = Forked(
            f"{reading.done:,} of the {reading.version.rows:,} rows of {reading.name} were read, and now {cause}. "
            "Put that right, or run `restante resume APP --accept` to go on without the rest."
        )
        error.cursor = replace(self._cursor, reading=None)
        return error

    def _batches(self, name: str, pattern: str) -> Iterator[tuple[FileReader, Batch]]:
        codec, options = self._drafter.codec(self._name), self._source.file_options(self._name, pattern)
        with self._copy.open("rb") as copy:
            file = open_reader(name, opener_of(copy), codec, options, isolates=True)
            yield from ((file, batch) for batch in file.batches())

    def _read(self, reading: Reading) -> Iterator[Pulled]:
        passed, stamp = 0, Stamp(*reading.version.stamp)
        turn = Turn(reading.name, stamp.modified_ns, stamp.changed_ns)
        flawed = {keys.passed_over(reading.name): PassedOver(turn, was_read=True)}
        try:
            for file, batch in self._batches(reading.name, reading.pattern):
                rest = range(max(0, reading.done - passed), len(batch.rows))
                passed += len(batch.rows)
                if not rest:
                    yield Pulled()
                    continue
                for size, drafts, failed in joined(self._parts(reading, file, batch, rest)):
                    reading = replace(reading, done=reading.done + size, is_next_cut=False)
                    self._cursor = replace(self._cursor, reading=reading)
                    if failed:
                        yield Pulled([(self._name, failed)], drafts, sent=[(self._feed, flawed)])
                    else:
                        yield Pulled((), drafts)
        except Malformed as error:  # the class or the options have changed since the file was checked
            raise self._halt(reading, f"it cannot be read ({error})") from None
        self._cursor = replace(self._cursor, reading=None)
        yield Pulled()

    def _parts(self, reading: Reading, file: FileReader, batch: Batch, rest: range) -> Iterator[Part]:
        def attempt(some: Sequence[int]) -> Part:
            return Part(len(some), self._drafter.drafts(file.messages(batch.rows[some[0] : some[-1] + 1])), {})

        def blame(at: int, error: InvalidMessage) -> Part:
            text, body = located(reading.name, batch.lines[at], error, file), file.excerpt(batch.rows[at])
            doubt = "The spreadsheet had no value in a cell of this row." if isinstance(error, FlawedCell) else ""
            failure = Undecodable(text, f"{self._feed} {reading.pattern}", body, None, doubt=doubt)
            return Part(1, [], {f"{reading.name}:{batch.lines[at]}": failure})

        if reading.is_next_cut:
            yield blame(rest[0], InvalidMessage(problems.WAS_CUT))
            rest = rest[1:]
        if rest:
            yield from isolating(rest, attempt, InvalidMessage, blame)
