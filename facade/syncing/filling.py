"""Has forks of the command fill the target's tables from one snapshot, and then make what was postponed."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from restante.actors.forks import Died, Forks
from restante.connectors.sql.bulk import planning
from restante.connectors.sql.bulk.base import Definition, Extent
from restante.connectors.sql.bulk.copier import Copier, Ends
from restante.connectors.sql.bulk.journal import Journal
from restante.connectors.sql.bulk.planning import Part, Schedule
from restante.connectors.sql.bulk.restoring import Removed, Restorer
from restante.topology.errors import Unavailable, UsageError

Job = TypeVar("Job")
_TICK_SECONDS = 0.1


class Crew:
    """Deals jobs to forks. `tick` is called several times a second while they work."""

    def __init__(self, forks: Forks[Any], tick: Callable[[], None]) -> None:
        self._forks, self._tick = forks, tick
        self.everyone = range(len(forks))

    def deal(
        self, among: Iterable[int], function: Callable[..., Any], take: Callable[[], Job | None]
    ) -> Iterator[tuple[Job, Any]]:
        """Yields each job with its result, until none is under way and `take` gives none."""
        idle, busy = sorted(among, reverse=True), dict[int, Job]()
        while True:
            while idle and (job := take()) is not None:
                busy[fork := idle.pop()] = job
                self._forks.start(fork, function, job)
            if not busy:
                return
            for fork, value in self._forks.answers(list(busy), _TICK_SECONDS):
                idle.append(fork)
                yield busy.pop(fork), value
            self._tick()

    def each(self, among: Iterable[int], function: Callable[..., Any], jobs: Iterable[Job]) -> list[tuple[Job, Any]]:
        return list(self.deal(among, function, partial(next, iter(jobs), None)))

    def call(self, fork: int, function: Callable[..., Any], *arguments: object) -> Any:
        self._forks.start(fork, function, *arguments)
        while not (answers := list(self._forks.answers([fork], _TICK_SECONDS))):
            self._tick()
        return answers[0].value


def _by_table(definitions: Iterable[Definition], rows: Mapping[str, int]) -> list[list[Definition]]:
    """Those of one table would wait for each other's locks. The largest goes first, so that all end together."""
    groups: dict[str, list[Definition]] = {}
    for each in definitions:
        groups.setdefault(each.table, []).append(each)
    return sorted(groups.values(), key=lambda group: -rows.get(group[0].table, 0))


def restore(crew: Crew, journal: Journal) -> Removed:
    """Makes all that the journal's run has postponed. The forks' state is a Restorer."""
    definitions = journal.postponed()
    rows = {table: sum(part.rows for part in parts) for table, parts in journal.parts().items()}
    indexes, keys = [each for each in definitions if not each.parent], [each for each in definitions if each.parent]
    removed = sum(
        (own for _, own in crew.each(crew.everyone, Restorer.make_indexes, _by_table(indexes, rows))), Removed()
    )
    if keys:
        crew.call(0, Restorer.add_keys, keys)
        if not all(is_valid for _, is_valid in crew.each(crew.everyone, Restorer.validate, _by_table(keys, rows))):
            removed += crew.call(0, Restorer.remove_orphans, keys)
        crew.call(0, Restorer.note_keys, keys)
    return removed


class Work(NamedTuple):
    """Tables go by the source's names."""

    tables: Mapping[str, Ends]
    made: Collection[str]  # just now, so that their indexes and keys may wait
    resumed: Collection[str]  # these have rows of an earlier snapshot


@dataclass
class Tally:
    copied: Counter[str] = field(default_factory=Counter)  # by table: the rows that this command has brought
    done: Counter[str] = field(default_factory=Counter)  # also those that were there
    left: Counter[str] = field(default_factory=Counter)  # an estimate
    parts: Counter[str] = field(default_factory=Counter)  # that are left
    unsure: set[str] = field(default_factory=set)  # the tables that may differ from the snapshot's


class Filling:
    """One attempt, under one snapshot. The forks' state is a Copier."""

    def __init__(self, crew: Crew, journal: Journal, work: Work, tally: Tally) -> None:
        self._crew, self._journal, self._work, self._tally = crew, journal, work, tally
        self._sql = {name: ends.twin.table.sql for name, ends in work.tables.items()}

    def run(self, *, shares_snapshot: bool) -> None:
        crew, tally = self._crew, self._tally
        snapshot = crew.call(0, Copier.begin, "")
        extents: dict[str, Extent] = crew.call(0, Copier.extents)
        tally.unsure = self._work.tables.keys() - extents.keys()
        parents, checked = self._parents(self._postpone(extents))
        parts = self._parts(extents, checked)
        lanes = self._join(snapshot, len(parts) + len(self._work.resumed)) if shares_snapshot else [0]
        schedule = Schedule(parts, parents, checked)
        for part, rows in crew.deal(lanes, Copier.copy, schedule.take):
            schedule.finish(part)
            tally.left[part.table] -= part.rows
            tally.parts[part.table] -= 1
            tally.copied[part.table] += rows or 0
            tally.done[part.table] += rows or 0
            if rows is None:
                tally.unsure.add(part.table)
        doubtful = [name for name in self._work.resumed if name not in tally.unsure]
        tally.unsure.update(name for name, is_equal in crew.each(lanes, Copier.is_equal, doubtful) if not is_equal)
        for lane in lanes:  # the source need not keep old rows while the target builds
            crew.call(lane, Copier.end)
        removed = restore(crew, self._journal)
        lost = Counter({name: removed[sql] for name, sql in self._sql.items() if sql in removed})
        tally.copied -= lost
        tally.unsure.update(lost)

    def _postpone(self, extents: Mapping[str, Extent]) -> list[Definition]:
        made, writer = [name for name in self._work.made if name in extents], self._journal.writer
        definitions = writer.definitions([self._work.tables[name].twin.table for name in made])
        if chosen := planning.postponed(definitions, {self._sql[name]: extents[name].rows for name in made}):
            with suppress(UsageError), writer.db.writing():  # something needs one of them, so all stay
                self._journal.postpone(chosen)
        return self._journal.postponed()

    def _parents(self, postponed: Sequence[Definition]) -> tuple[planning.Parents, planning.Parents]:
        """By the target's foreign keys: all of them, and those that are on."""
        names = {ends.twin.table.name: name for name, ends in self._work.tables.items()}
        off = Counter((each.table, each.parent) for each in postponed)
        parents, checked = {}, {}
        for name, ends in self._work.tables.items():
            parents[name] = own = Counter(
                names[key.parent] for key in ends.twin.table.foreign_keys if key.parent in names
            )
            checked[name] = [up for up, count in own.items() if count > off[self._sql[name], self._sql[up]]]
        return parents, checked

    def _parts(self, extents: Mapping[str, Extent], checked: planning.Parents) -> list[Part]:
        finished, parts = self._journal.parts(), list[Part]()
        for name, extent in extents.items():
            done = (part.span for part in finished.get(self._sql[name], ()))
            # A row may refer to any other of its table, which then has to be in the same transaction.
            parts += planning.parts_of(name, extent, done, is_whole=name in checked[name])
        tally = self._tally
        tally.done = Counter(
            {name: sum(part.rows for part in finished.get(sql, ())) for name, sql in self._sql.items()}
        )
        tally.left, tally.parts = Counter(), Counter(part.table for part in parts)
        for part in parts:
            tally.left[part.table] += part.rows
        return parts

    def _join(self, snapshot: str, jobs: int) -> list[int]:
        """The forks that have the snapshot. A server may allow fewer connections than there are forks."""
        lanes = [0]
        for fork in self._crew.everyone[1:jobs]:
            try:
                self._crew.call(fork, Copier.begin, snapshot)
            except Died:
                raise
            except (Unavailable, UsageError):
                self._crew.everyone = range(fork)
                break
            lanes.append(fork)
        return lanes
