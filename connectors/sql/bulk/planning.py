"""The rules of the first copy: its parts, their order, and the indexes and keys that wait for the rows. No I/O."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from restante.connectors.sql.bulk.base import Definition, Extent, Span

PART_BYTES = 16 * 2**20  # one transaction of the target, and so the most that a kill undoes for each worker
_WORTH_POSTPONING = 5000  # rows
Parents = Mapping[str, Collection[str]]


class Part(NamedTuple):
    table: str
    span: Span
    rows: int  # an estimate


def parts_of(table: str, extent: Extent, done: Iterable[Span], *, is_whole: bool) -> Iterator[Part]:
    """Covers what is not `done`. With `is_whole`, in as few parts as can."""
    start, end = extent.span
    length = max(1, end - start)
    step = length if is_whole else max(1, -(-length // -(-max(1, extent.size) // PART_BYTES)))
    for taken in [*sorted(done), Span(end, end)]:
        for at in range(start, stop := min(taken.start, end), step):
            span = Span(at, min(at + step, stop))
            yield Part(table, span, extent.rows * (span.end - span.start) // length)
        start = max(start, taken.end)


def ancestors(table: str, parents: Parents) -> set[str]:
    found, pending = set[str](), [table]
    while pending:
        new = set(parents.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def postponed(definitions: Sequence[Definition], rows: Mapping[str, int]) -> list[Definition]:
    """What to make after the rows, of the tables in `rows`.

    Rows may have to be taken out again before a postponed definition can be made. So no foreign key that stays may
    refer to a table which has one.
    """
    keys = [each for each in definitions if each.parent]
    parents: dict[str, set[str]] = {}
    for key in keys:
        parents.setdefault(key.table, set()).update({key.parent} - {key.table})
    large = {table for table, count in rows.items() if count >= _WORTH_POSTPONING}
    lines = {table: ancestors(table, parents) for table in rows}
    # No order suits tables that refer to each other, however small they are.
    roots = large | {table for table, line in lines.items() if table in line}
    loose = {table for table, line in lines.items() if roots & {table, *line}}
    while held := loose & {key.parent for key in keys if not (key.making and key.table in loose)}:
        loose -= held
    return [
        each for each in definitions if each.making and each.table in loose and (each.parent or each.table in large)
    ]


class Schedule:
    """Hands out parts, parents first. A table waits only for the parents that its keys check meanwhile."""

    def __init__(self, parts: Iterable[Part], parents: Parents, checked: Parents) -> None:
        self._waiting: dict[str, deque[Part]] = {}
        for part in parts:
            self._waiting.setdefault(part.table, deque()).append(part)
        self._unfinished = Counter({table: len(own) for table, own in self._waiting.items()})
        lines = {table: ancestors(table, parents) | {table} for table in self._waiting}
        self._waiting = dict(sorted(self._waiting.items(), key=lambda pair: len(lines[pair[0]])))
        # In a cycle nobody could begin. A part that comes too early is refused, and left to the comparison.
        self._awaited = {
            table: [up for up in checked.get(table, ()) if table not in lines.get(up, ())] for table in lines
        }

    def take(self) -> Part | None:
        for table, own in self._waiting.items():
            if not any(self._unfinished[up] for up in self._awaited[table]):
                if len(own) == 1:
                    del self._waiting[table]
                return own.popleft()
        return None

    def finish(self, part: Part) -> None:
        self._unfinished[part.table] -= 1
