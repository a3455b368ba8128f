"""Tells whether a table and its copy have the same rows, with no notes on single rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.bulk.base import BulkReader
from restante.connectors.sql.comparison import Fingerprinter


def _total(pieces: Iterable[tuple[int, int]], on_rows: Callable[[int], None]) -> tuple[int, int]:
    count = total = 0
    for rows, digest in pieces:
        count, total = count + rows, total + digest
        on_rows(rows)
    return count, total


def _computed_here(fingerprinter: Fingerprinter) -> Iterator[tuple[int, int]]:
    for page in fingerprinter.table.pages():
        yield len(page), sum(hash((name, state)) for name, state, _ in fingerprinter.fingerprints(page))


class Digests:
    """`ends` are the source's and the target's."""

    def __init__(self, readers: Sequence[BulkReader], ends: tuple[Fingerprinter, Fingerprinter]) -> None:
        self._readers, self._ends = readers, ends
        self._bounds: list[BoundTable] = [end.table.bound for end in ends]
        ours, theirs = (reader.digest_kind(bound) for reader, bound in zip(readers, self._bounds))
        self.are_in_servers = ours is not None and ours == theirs

    def equal_rows(self, on_rows: Callable[[int], None] = lambda rows: None) -> int | None:
        """How many rows each end has, or None if they differ. `on_rows` hears of each piece that was read."""
        ours, theirs = (
            _total(reader.digests(bound) if self.are_in_servers else _computed_here(end), on_rows)
            for reader, bound, end in zip(self._readers, self._bounds, self._ends)
        )
        return ours[0] if ours == theirs else None
