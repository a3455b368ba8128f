"""Remembers how each unread file of a class has looked, and so tells whose turn it is."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from restante.connectors.folders import watching
from restante.connectors.folders.lateness import Turn
from restante.connectors.folders.rotation import first_name
from restante.connectors.folders.watching import Found, Stamp
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import safe

_PATIENCE = 60.0  # seconds for which a file may be unfinished before `status` shows it
_NEVER = float("inf")


class _Sighting(NamedTuple):
    stamp: Stamp
    since: float
    quiet_at: float  # if it stays as it is
    turn: Turn  # as it was first seen, however it has grown since
    restless_since: float  # from then on it has never been quiet for long enough
    is_growing: bool  # it has grown, or stops in a line
    next_look: float = 0
    problem: str = ""  # why it cannot be read, as long as it stays as it is


def _sighting(file: Found, before: _Sighting | None, now: float) -> _Sighting:
    if before and before.stamp == file.stamp and before.since <= now:  # the clock may have been set back
        return before
    turn, restless_since = Turn(safe(file.name), file.stamp.modified_ns, file.stamp.changed_ns), now
    if before and before.stamp.inode == file.stamp.inode and before.stamp.size < file.stamp.size:
        turn = before.turn
    if before and before.since <= now < before.quiet_at:
        restless_since = before.restless_since
    quiet = watching.quiet_seconds(file)
    is_growing = turn.modified_ns != file.stamp.modified_ns or quiet > file.drop.settle
    return _Sighting(file.stamp, now, now + quiet, turn, restless_since, is_growing)


class Sightings:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._by_name: dict[str, _Sighting] = {}
        self._in_turn: list[Found] = []

    def problems(self) -> list[str]:
        return [each.problem for each in self._by_name.values() if each.problem]

    def has_caught_up(self) -> bool:
        return all(each.problem for each in self._by_name.values())

    def turn(self, file: Found) -> Turn:
        return self._by_name[file.name].turn

    def forget(self, file: Found) -> None:
        del self._by_name[file.name]

    def put_off(self, file: Found, problem: str, seconds: float = _NEVER) -> None:
        seen = self._by_name[file.name]
        self._by_name[file.name] = seen._replace(problem=problem, next_look=self._clock() + seconds)

    def update(self, unread: Sequence[Found], stored_turn: Callable[[Found], Turn | None]) -> list[Found]:
        """Returns the files whose turn has to be stored: they are being written, and others stand behind them."""
        before, now = self._by_name, self._clock()
        self._by_name = {file.name: _sighting(file, before.get(file.name), now) for file in unread}
        inodes = {file.stamp.inode for file in unread}
        for name, seen in before.items():
            if seen.is_growing and seen.stamp.inode not in inodes:
                log.warning("%s went away while it was growing, before its last rows were read.", safe(name))
        for file in unread:
            if file.name not in before and (turn := stored_turn(file)):
                self._by_name[file.name] = self._by_name[file.name]._replace(turn=turn)
        self._keep_behind_rotations(unread)
        logs = {first_name(file.name) for file in unread}
        self._in_turn = sorted(unread, key=lambda file: (self.turn(file).modified_ns, file.name in logs, file.name))
        return [file for file in self._in_turn[:-1] if self._by_name[file.name].is_growing]

    def _keep_behind_rotations(self, unread: Sequence[Found]) -> None:
        """The turn that a log has kept belongs to rows that may since have gone to a numbered file."""
        for file in unread:
            seen = self._by_name.get(name := first_name(file.name) or "")
            if seen and seen.turn.modified_ns <= file.stamp.modified_ns:
                own = Turn(seen.turn.name, seen.stamp.modified_ns, seen.stamp.changed_ns)
                self._by_name[name] = seen._replace(turn=own)

    def finished(self, pause: float) -> Iterator[tuple[Found, list[Found]]]:
        """The files that may be read now, in turn. With each come the unfinished ones that it overtakes."""
        writers = cache(watching.open_for_writing)  # once is enough: a write after the listing shows in the stamp
        overtaken: list[Found] = []
        for file in self._in_turn:
            seen, now = self._by_name[file.name], self._clock()
            if now < seen.quiet_at:
                if seen.since < seen.restless_since + _PATIENCE:
                    return  # newer files must not overtake it
                self.put_off(file, f"{file.name} is not read, since it keeps changing.", 0)
            elif now >= seen.next_look:
                if not (obstacle := watching.unfinished(file, writers)):
                    yield file, overtaken
                    overtaken = []
                    continue
                is_overdue = now > seen.since + _PATIENCE
                self.put_off(file, f"{file.name} is not read, since {obstacle}." if is_overdue else "", pause)
            if seen.next_look != _NEVER:
                overtaken.append(file)
