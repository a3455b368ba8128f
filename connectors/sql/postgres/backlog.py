"""Pages of keys that have been read from a stream, and are kept until the position has passed them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from restante.connectors.sql.capture.base import StreamMark
from restante.connectors.sql.postgres.pgoutput import BYTES_A_PAGE, Keys, Page
from restante.connectors.sql.spool import Spool

_BYTES_IN_MEMORY = 2 * BYTES_A_PAGE


@dataclass(eq=False, slots=True)
class Kept:
    start: StreamMark
    xid: int | None
    rows: int
    size: int
    labels: list[str]
    keys: Keys | str  # or their name in the spool


class Backlog:
    def __init__(self) -> None:
        self.pages: list[Kept] = []  # in the order of the stream
        self._spool = Spool[Keys]()
        self._names = map(str, count())
        self._bytes = 0

    def add(self, page: Page) -> Kept:
        kept = Kept(page.start, page.xid, page.rows, page.size, list(page.keys), page.keys)
        if self._bytes + page.size > _BYTES_IN_MEMORY:
            kept.keys = next(self._names)
            self._spool.add(page.keys, kept.keys)
        else:
            self._bytes += page.size
        self.pages.append(kept)
        return kept

    def keys(self, pages: Iterable[Kept]) -> Keys:
        joined: Keys = defaultdict(list)
        for page in pages:
            for label, keys in (
                next(self._spool.pages(page.keys)) if isinstance(page.keys, str) else page.keys
            ).items():
                joined[label] += keys
        return joined

    def remove(self, pages: Collection[Kept]) -> None:
        gone = set(pages)
        for page in gone:
            if isinstance(page.keys, str):
                self._spool.forget(page.keys)
            else:
                self._bytes -= page.size
        self.pages = [page for page in self.pages if page not in gone]
        if not self._spool:
            self._spool.clear()


def batches(pages: Iterable[Kept], most: int) -> Iterator[list[Kept]]:
    """Joins small pages, up to `most` rows or a page's bytes."""
    batch, rows, size = list[Kept](), 0, 0
    for page in pages:
        if batch and (rows + page.rows > most or size + page.size > 2 * BYTES_A_PAGE):
            yield batch
            batch, rows, size = [], 0, 0
        batch.append(page)
        rows, size = rows + page.rows, size + page.size
    if batch:
        yield batch
