"""Finds the rows that a cascade at a sync's target may have moved.

A message that changes a unique value sets off the target's ON UPDATE actions, which a cut never does. If a child's key
has that value, its row gets a key that no message names. So such a table is compared when the messages come to rest,
and again when those that were stuck have settled too.
"""

from collections.abc import Collection, Mapping

from restante.connectors.sql.capture.progress import Progress
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.runtime.ports.source import Backlog


class Strays:
    def __init__(self, tables: SourceTables, *, is_followed: bool) -> None:
        self._is_followed = is_followed
        self._tables = tables
        self._has_asked = False  # since a parent was last sent
        self.is_owed = False  # a comparison is still to be asked for

    def note_sent(self, names: Collection[str], copied: Mapping[str, Progress]) -> None:
        """Messages of these classes are being sent."""
        for name in self._tables.readable.keys() & names:
            may_update = self._is_followed or copied[name].asked
            for child, join in self._tables.referring_by_value(name) if may_update else ():
                bound = child.table.bound
                acts = any(key.acts_on_update and key.columns == join.columns for key in bound.table.foreign_keys)
                if acts and set(join.columns).intersection(bound.key):
                    copied[child.codec.name].may_have_strays, self._has_asked, self.is_owed = True, False, True

    def check(self, backlog: Backlog, copied: Mapping[str, Progress]) -> None:
        """Asks for the comparisons that are due."""
        suspects = [progress for progress in copied.values() if progress.may_have_strays]
        is_empty = not (backlog.queued or backlog.waiting or backlog.needs_time)
        self.is_owed = bool(suspects and backlog.queued)
        if backlog.queued or (self._has_asked and not is_empty):
            return
        self._has_asked = True
        for progress in suspects:
            progress.ask()
            progress.may_have_strays = not is_empty
