"""Writes a cut inside one transaction of the target, in an order that its constraints allow.

Rows are written parents first, and then deleted children first. What a constraint refuses is tried again after the
rest. What is still left, such as a cycle or a swap of unique values, is written together, as the ledger would have it.
No cascade is ever set off, since the cut has all that the source's own have done, and nothing would undo more.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from restante.connectors.sql.capture.cut import Cut, NewRows, Refused
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.spool import Spool
from restante.connectors.sql.target import SyncTarget
from restante.runtime.faults.halving import halves
from restante.runtime.faults.text import error_line
from restante.runtime.messages.frames import Key
from restante.runtime.ports.source import Pulled
from restante.runtime.ports.target import Change, Fault, KeyClash, Obstacle, Row, WrongParent

MOST_TOGETHER = 100_000  # rows, all of which are in memory
_MOST_BYTES_TOGETHER = 128 * 2**20
Pages = Spool[Sequence[Row]]
Keyed = dict[str, dict[Key, Row]]  # by class


def _size(*groups: Keyed) -> int:
    return sum(len(own) for group in groups for own in group.values())


class CutWriter:
    def __init__(self, cut: Cut, target: SyncTarget) -> None:
        self._cut = cut
        self.target = target
        self._tables = cut.tables
        self._error = ""  # the last that a constraint gave
        self._copying: tuple[str, NewRows] | None = None  # what the target is busy with
        self._refused = Spool[NewRows]()
        self.written = Counter[str]()  # by class

    def write_ahead(self) -> None:
        """Writes the new rows that the cut has so far, so that the target works while the log is still being read."""
        self._tables = self._cut.tables
        for name in self._tables:
            for new in () if self._refused else self._cut.new_rows.take(name):
                self._copy(name, new)

    def steps(self) -> Iterator[Pulled]:
        """Raises Refused if no order will do, and the target's own error if a row can never fit."""
        cut, self._tables = self._cut, self._cut.tables
        self._finish_copy()
        for name in self._tables:
            for new in self._refused.take(name):  # their parents may be there by the time they come again
                cut.new_rows.add(new, name)
        yield from self._pass(splits=False)
        while cut:
            before = self.written.total()
            yield from self._pass(splits=False)
            self._write_together()
            if self.written.total() == before:
                yield from self._pass(splits=True)
            if self.written.total() == before:
                raise Refused(self._error)

    def _attempt(
        self, action: Callable[[], object], *, has_savepoint: bool = False, may_be_unfit: bool = False
    ) -> bool:
        """Returns False if another row stands in the way, or with `may_be_unfit` if a value does."""
        target = self.target
        if not has_savepoint:
            target.savepoint()
        try:
            action()
            target.release()
        except Exception as error:
            if (
                target.fault(error) not in (Fault.REFERENCE, Fault.UNIQUE, *[Fault.REFUSED] * may_be_unfit)
                or not target.is_intact()
            ):
                raise
            target.undo()
            self._error = error_line(error)
            return False
        return True

    def _pass(self, *, splits: bool) -> Iterator[Pulled]:
        """Tries each page once. With `splits` it also tries the parts of one that is refused, down to single rows."""
        cut, put = self._cut, partial(self._put, splits=splits)
        for name in reversed(self._tables):
            yield from self._each_page(cut.removals, name, put)
        for name in self._tables:
            yield from self._pipe(name)
            yield from self._each_page(cut.puts, name, put)
        for name in reversed(self._tables):
            yield from self._each_page(cut.deletes, name, self._delete)

    def _each_page(
        self, pages: Pages, name: str, write: Callable[[TableRows, Sequence[Row]], list[Row]]
    ) -> Iterator[Pulled]:
        for page in pages.take(name):
            if left := write(self._tables[name], page):
                pages.add(left, name)
            self.written[name] += len(page) - len(left)
            yield Pulled()

    def _pipe(self, name: str) -> Iterator[Pulled]:
        for new in self._cut.new_rows.take(name):
            self._copy(name, new)
            yield Pulled()
        self._finish_copy()
        for new in self._refused.take(name):
            yield from self._cut.decode(name, new)

    def _copy(self, name: str, new: NewRows) -> None:
        """These rows are fetched while the target checks the last ones."""
        target, table = self.target, self._tables[name].table
        if not target.takes_undecoded(table):
            self._refused.add(new, name)
            return
        with target.fetched(table, new.key_query) as chunks:
            self._finish_copy()
            target.savepoint()
            target.start_copy(table, chunks)
            self._copying = name, new

    def _finish_copy(self) -> None:
        if self._copying:
            (name, new), self._copying = self._copying, None
            if not self._attempt(lambda: self.written.update({name: self.target.finish_copy()}), has_savepoint=True):
                self._refused.add(new, name)

    def _put(self, rows: TableRows, page: Sequence[Row], *, splits: bool) -> list[Row]:
        """Returns the rows that have to wait."""

        def put() -> None:
            if self.target.cascading(rows.mapping, page):
                raise WrongParent(f"a value of {rows.mapping.table} that other rows refer to has changed")
            self.target.upsert(rows.mapping, list(page), keep_order=False)

        if self._attempt(put, may_be_unfit=rows.codec.name in self._cut.recounted):
            return []
        if splits and len(page) == 1 and self._cut.is_given_up(rows, page[0]):
            return []
        if not splits or len(page) == 1:
            return list(page)
        return [row for half in halves(page) for row in self._put(rows, half, splits=True)]

    def _delete(self, rows: TableRows, keys: Sequence[Row]) -> list[Row]:
        """Returns the keys of rows that others still refer to. A cascade would erase those without a word."""
        target, held = self.target, set[int]()

        def delete() -> None:
            held.update(at for at, _ in target.referrers(rows.mapping, keys, 1))
            held.update(target.unmapped_referrers(rows.mapping, keys, to_delete=True))
            target.delete(rows.mapping, [key for at, key in enumerate(keys) if at not in held])

        if not self._attempt(delete):
            return list(keys)
        self._error = f"a row of {rows.mapping.table} is still referred to" if held else self._error
        return [keys[at] for at in sorted(held)]

    def _write_together(self) -> None:
        """Rows of tables with no key are left for the next pass, since nothing can refer to them."""
        cut, keyed = self._cut, [name for name, rows in self._tables.items() if not rows.mapping.is_keyless]
        if sum(pages.size(name) for pages in (cut.puts, cut.deletes) for name in keyed) > _MOST_BYTES_TOGETHER:
            return
        puts = {name: self._distinct(name, cut.puts, self._tables[name].table.key_of) for name in keyed}
        deletes = {name: self._distinct(name, cut.deletes, list) for name in keyed}
        sizes = Counter({name: len(puts[name]) + len(deletes[name]) for name in keyed})
        ways = [partial(self._together, puts, deletes, at_once=False)]
        ways += [partial(self._together, puts, deletes, at_once=True)] * self.target.can_write_at_once
        if 0 < sizes.total() <= MOST_TOGETHER and any(map(self._attempt, ways)):
            self.written += sizes
            for name in keyed:
                cut.puts.forget(name)
                cut.deletes.forget(name)

    def _distinct(self, name: str, pages: Pages, key_of: Callable[[Row], Row]) -> dict[Key, Row]:
        rows = [row for page in pages.pages(name) for row in page]
        return dict(zip(self._tables[name].keys(list(map(key_of, rows))), rows))

    def _cascades_to(self, parent: Obstacle, most: int) -> Iterator[Obstacle]:
        """The rows that may change if this one's key is respelled."""
        name = self.target.bound(parent.mapping).table.name
        for _, child in self.target.referrers(parent.mapping, [parent.key], most):
            if any(
                key.parent == name and key.acts_on_update for key in self.target.bound(child.mapping).table.foreign_keys
            ):
                yield child

    def _together(self, puts: Keyed, deletes: Keyed, *, at_once: bool) -> None:
        """`at_once` is for rows that must go in the very statement that changes their parent and their children."""
        target, tables = self.target, self._tables
        names = {rows.mapping.table: name for name, rows in tables.items()}

        def changes(rows: Keyed) -> list[Change]:
            return [Change(tables[name].mapping, row) for name, own in rows.items() for row in own.values()]

        def is_among(obstacle: Obstacle, *groups: Keyed) -> bool:
            name = names.get(obstacle.mapping.table, "")
            return any(name in group and tables[name].keys([obstacle.key])[0] in group[name] for group in groups)

        def distinct(groups: Iterable[list[Obstacle]]) -> dict[object, Obstacle]:
            return {
                (each.mapping.table, repr(each.key), frozenset(each.columns)): each for own in groups for each in own
            }

        def require_unreferred(*leaving: Keyed) -> None:
            most = _size(*leaving) + 1
            for name, gone in ((name, list(own.values())) for name, own in deletes.items() if own):
                mapping = tables[name].mapping
                if target.unmapped_referrers(mapping, gone, to_delete=True) or not all(
                    is_among(each, *leaving) for _, each in target.referrers(mapping, gone, most)
                ):
                    raise WrongParent(f"a row of {mapping.table} is still referred to")

        if at_once:
            require_unreferred(puts, deletes)
        holders = distinct(target.holders(*change) for change in changes(puts))
        cascading = distinct(
            target.cascading(tables[name].mapping, list(own.values())) for name, own in puts.items() if own
        )
        # At once, a cascade finds only rows with a value that another parent takes.
        for name, each in (holders if at_once else holders | cascading).items():
            if not is_among(each, puts, deletes) or (not target.vacate(each) and name in cascading):
                raise KeyClash(f"a row of {each.mapping.table} {each.reason}")
        # A key that takes over another is respelled. That may cascade here, although it has not at the source.
        most = _size(puts, deletes) + 1
        for each in holders.values():
            if not (each.columns or all(is_among(child, puts, deletes) for child in self._cascades_to(each, most))):
                raise KeyClash(f"a row of {each.mapping.table} {each.reason}")
        if at_once:
            target.write_at_once(changes(puts), changes(deletes))
        else:
            target.upsert_together(changes(puts))
        for name, rows in tables.items():
            keys = rows.table.keys_of(list(puts.get(name, {}).values()))
            if keys and target.bound(rows.mapping).clashing_key and len(target.find(rows.mapping, keys)) < len(keys):
                raise KeyClash(f"{rows.mapping.table} takes two keys for the same")
        require_unreferred(deletes)
        target.delete_together(changes(deletes))
