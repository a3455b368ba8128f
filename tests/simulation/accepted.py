"""The oracle's record of what the sources accepted, and what can be expected of it."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

from tests.simulation.model import Obj, Row, children_in, parents_of


class Entry(NamedTuple):
    """A message, as the receiver should take it."""

    position: int  # in the order of acceptance; for shuffled events, in that of their versions
    burst: int  # the messages of one burst were accepted before the receiver could act on any of them
    obj: Obj
    row: Row | None  # what it writes
    is_delete: bool
    is_leaving: bool  # it is filtered out, and so removes a table's row

    @property
    def removes(self):
        return self.is_delete or self.is_leaving

    @property
    def has_effect(self):
        """Not so for a handler's message that is filtered out."""
        return bool(self.row) or self.removes

    def __repr__(self):
        what = self.row or ("delete" if self.is_delete else "filtered out")
        return f"#{self.position} ({self.obj} {what})"


class Accepted:
    def __init__(self, config, old_rows):
        self._config = config
        self._old_rows = old_rows
        self.entries = []
        self.of_object = defaultdict(list)
        self.of_version = {}
        self.sent = Counter()  # by class, with the old events that came again and must have no effect
        self.is_filtering = "filter" in config and "late_filter" not in config

    def add_burst(self, changes):
        self.sent.update(obj.name for obj, _ in changes)
        self.expect(changes)

    def expect(self, changes):
        burst = len(self.entries)
        for obj, row in changes:
            is_left_out = bool(row and not row.is_shown and self.is_filtering)
            is_leaving = is_left_out and obj.name in self._config.tables
            entry = Entry(len(self.entries), burst, obj, None if is_left_out else row, row is None, is_leaving)
            self.entries.append(entry)
            self.of_object[obj].append(entry)
            if entry.row:
                self.of_version[row.version] = entry

    def _family(self, family):
        rows = {obj: row for obj, row in self._old_rows.items() if obj.family == family}
        return rows, [entry for entry in self.entries if entry.obj.family == family and entry.has_effect]

    def final_rows(self, family):
        rows, entries = self._family(family)
        rows.update((entry.obj, entry.row) for entry in entries)
        return {obj: row for obj, row in rows.items() if row}

    def can_be_applied(self, family):
        """Whether the receiver must get through a family's messages. Formers and filters can make that impossible."""
        config = self._config
        rows, entries = self._family(family)
        if not config.handled:  # tables skip to the end, whatever came before
            final = self.final_rows(family)
            return all(parent in final for obj, row in final.items() for parent in parents_of(obj, row))
        # Nothing orders a parent's leaving the filter after the earlier messages of its children.
        parents = {parent for entry in entries for parent in parents_of(entry.obj, entry.row)}
        if any(entry.is_leaving and entry.obj in parents for entry in entries):
            return False
        if any(entry.removes for entry in entries):
            return all(_applies_in_order(rows, burst) for _, burst in groupby(entries, lambda entry: entry.burst))
        return _applies_in_some_order(rows, entries)


def _has_parents(rows, entry):
    return all(parent in rows for parent in parents_of(entry.obj, entry.row))


def _applies_in_order(rows, burst):
    """Applies a burst to `rows`. A delete may be named before what frees its object of children."""
    going = []
    for entry in burst:
        if not _has_parents(rows, entry) or not set(going).isdisjoint([entry.obj, *parents_of(entry.obj, entry.row)]):
            return False
        if entry.row:
            rows[entry.obj] = entry.row
        else:
            going.append(entry.obj)
        while free := next((obj for obj in going if not children_in(rows, obj)), None):
            going.remove(free)
            rows.pop(free, None)
    return not going


def _applies_in_some_order(rows, entries):
    """With no deletes, only the order of each object's own versions matters."""
    while entries:
        held = []
        for entry in entries:
            if _has_parents(rows, entry) and all(other.obj != entry.obj for other in held):
                rows[entry.obj] = entry.row
            else:
                held.append(entry)
        if len(held) == len(entries):
            return False
        entries = held
    return True
