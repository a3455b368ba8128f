"""Makes the indexes and keys that a first copy has postponed.

A row that stands in the way is taken out again, but only if the copy itself has written it. The comparison that follows
sends it as a message, which then waits or fails by name.
"""

from collections import Counter
from collections.abc import Sequence

from restante.connectors.sql.bulk.base import Definition
from restante.connectors.sql.bulk.journal import Journal
from restante.topology.errors import RestanteError, UsageError

_MOST_GENERATIONS = 20  # of orphans. Each takes a scan, so after these a table is emptied instead.
Removed = Counter[str]  # how many rows were taken out, by table


class Restorer:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._writer, self._db = journal, journal.writer, journal.writer.db

    def _hold(self, definitions: Sequence[Definition]) -> None:
        self._journal.hold(*(each.table for each in definitions))

    def _is_missing(self, definition: Definition) -> bool:
        """Somebody may have dropped its table, or made the definition by hand."""
        return self._writer.has_relation(definition.table) and not self._writer.has(definition)

    def _remove(self, table: str, condition: str = "true") -> Removed:
        rows = f"{table} AS t WHERE {condition} AND {self._journal.is_own_row()}"
        ((count,),) = self._db.run(f"SELECT count(*) FROM {rows}")
        if count:
            self._db.run(f"DELETE FROM {rows}")
        return +Removed({table: count})

    def _insist(self, definition: Definition, statement: str) -> None:
        try:
            self._db.run(statement)
        except UsageError as error:
            raise RestanteError(
                f"{definition.name} of {definition.table}, which the first copy has postponed, cannot be made. {error} "
                "Mend or delete the rows that others have written there, or drop the table, and run the sync again."
            ) from None

    def make_indexes(self, indexes: Sequence[Definition]) -> Removed:
        return sum(map(self._make_index, indexes), Removed())

    def _make_index(self, index: Definition) -> Removed:
        try:
            with self._writer.building():
                self._journal.hold(index.table)
                if self._is_missing(index):
                    self._db.run(index.making)
                self._journal.note_made(index)
            return Removed()
        except UsageError:  # nothing tells which rows it refuses
            with self._writer.building():
                self._journal.hold(index.table)
                removed = self._remove(index.table)
            with self._writer.building():  # a build would still look at rows that its own transaction has deleted
                self._journal.hold(index.table)
                self._insist(index, index.making)
                self._journal.note_made(index)
            return removed

    def add_keys(self, keys: Sequence[Definition]) -> None:
        """This locks the parents too, so it is done for all tables before any is validated."""
        with self._writer.building():
            self._hold(keys)
            for key in keys:
                if self._is_missing(key):
                    self._insist(key, key.making)

    def validate(self, keys: Sequence[Definition]) -> bool:
        """Returns whether every row has its parent."""
        try:
            with self._writer.building():
                self._hold(keys)
                for key in keys:
                    self._db.run(key.validating)
        except UsageError:
            return False
        return True

    def remove_orphans(self, keys: Sequence[Definition]) -> Removed:
        """Takes all postponed keys. They are off meanwhile, or their actions would change the orphans' children."""
        removed = Removed()
        with self._writer.building():
            self._hold(keys)
            keys = [key for key in keys if self._writer.has(key)]
            for key in keys:
                self._db.run(key.dropping)
            suspects, generation = keys, 0
            while suspects:
                found, generation = Removed(), generation + 1
                for key in suspects:
                    found += self._remove(key.table, key.is_orphan)
                for table in list(found) if generation > _MOST_GENERATIONS else ():
                    found += self._remove(table)
                removed += found
                suspects = [key for key in keys if key.parent in found]
            for key in keys:
                self._insist(key, f"{key.making}; {key.validating}")
        return removed

    def note_keys(self, keys: Sequence[Definition]) -> None:
        with self._db.writing():
            self._hold(keys)
            for key in keys:
                self._journal.note_made(key)
