"""Looks at both databases of a sync, and works out which tables can be copied, and how."""

from collections.abc import Iterator, Sequence

import msgspec

from restante.connectors.opening import capture_logs, capture_of, connector
from restante.connectors.sql.capture.base import log_name
from restante.connectors.sql.reader import RequiredRights, SqlReader
from restante.connectors.sql.schema import RECEIPTS, Table, find_name, tag
from restante.connectors.sql.schema_editor import Mismatch
from restante.connectors.sql.spelling import may_merge
from restante.runtime.publishing.sql_outbox import POSITIONS, reader_name
from restante.syncing import drift, mismatches, sequences
from restante.syncing.choice import Choice
from restante.syncing.exclusions import Exclusions
from restante.syncing.mirror import SOURCE, Spec, Twin
from restante.syncing.mismatches import shared_key, twins_of
from restante.topology.errors import UsageError
from restante.topology.tables import Extra


def tables_of(target: SqlReader) -> dict[str, Table]:
    return {} if target.database.is_missing_file() else target.tables()


def _version_of(twin: Table) -> str:
    """A trigger that is new may have fired before it was noticed."""
    return tag(twin.oid, twin.version.shape, twin.version.files, twin.ddl[:1], twin.triggers)


class Survey:
    """`options` is a spec with no tables yet. `earlier` is that of a pair which is being followed."""

    def __init__(
        self, source: SqlReader, target: SqlReader, choice: Choice, options: Spec, earlier: Spec | None
    ) -> None:
        self.source, self.target, self.choice, self.options, self.earlier = source, target, choice, options, earlier
        self.editor = connector(target.database).schema_editor(target.database)
        self._is_alike = self.editor.is_alike(source)
        with source.reading():
            self.ours = source.tables()
            self.chosen = choice.of(self.ours)
            self._keys = {name: mismatches.keys_of(source, table) for name, table in self.chosen.items()}
        self.theirs = tables_of(target)
        self.twins = {name: self.theirs[other] for name in self.chosen if (other := find_name(name, self.theirs))}
        self._baselines = earlier.baselines() if earlier else {}
        self.capture = capture_of(source, options.name, SOURCE, options.capture)
        self._exclusions = Exclusions(choice, self.ours, earlier, self.capture)

    def again(self, earlier: Spec | None) -> "Survey":
        return Survey(self.source, self.target, self.choice, self.options, earlier)

    def is_outdated(self) -> bool:
        return (self.source.tables(), tables_of(self.target)) != (self.ours, self.theirs)

    def has_other_columns(self) -> bool:
        """Whether a migration has changed the columns of a chosen table since."""
        now = self.source.tables()
        return any(name not in now or now[name].columns != table.columns for name, table in self.chosen.items())

    def mismatches(self) -> Iterator[Mismatch]:
        """The mismatches that stand in the way of a copy, and of a comparison too."""
        for name, table in self.chosen.items():
            if table.has_foreign_parts:
                text = (
                    f"{name!r} has a foreign table as a partition, whose changes cannot be seen; "
                    "leave it out with --exclude."
                )
                yield Mismatch(name, text, stops=True)
            elif not table.columns:
                yield Mismatch(name, f"The table {name!r} has no columns; leave it out with --exclude.", stops=True)
            elif name in self._exclusions.held:
                yield self._exclusions.mismatch(name)
            elif name in self.twins:
                yield from mismatches.of_table(
                    table, self.twins[name], self._keys[name], self.target, self.editor, is_alike=self._is_alike
                )
            else:
                yield mismatches.of_missing(table, self.theirs.values(), self.editor)

    def drift(self) -> Iterator[Mismatch]:
        wholes = [table for table in self.chosen.values() if table.is_partitioned]
        for name, baseline in self._baselines.items():
            if name in self.twins:
                if name not in self._exclusions.held:
                    yield from drift.since(baseline, self.source, self.chosen[name], self.twins[name], self.editor)
            elif not (find_name(name, self.ours) or name in self.choice.without) and (
                left := find_name(name, self.theirs)
            ):
                statement = self.editor.dropping(self.theirs[left])
                whole = next((each for each in wholes if baseline.table.oid in each.oids), None)
                text = (
                    f"The source's table {name!r} is now in {whole.name!r}, and its rows will be copied there."
                    if whole
                    else f"The source's table {name!r} has gone, so its rows at the target grow old. "
                    "To keep them, --exclude it."
                )
                yield Mismatch(name, text, statement, goes_first=bool(whole))

    def triggers(self) -> Iterator[Mismatch]:
        for name, twin in () if self.options.triggers else self.twins.items():
            if twin.triggers:
                text = (
                    f"The target's triggers on {twin.name!r} ({', '.join(twin.triggers)}) would fire on copied "
                    "rows, and do again what the source's have done. Say --target-triggers skip, "
                    "or --target-triggers fire."
                )
                yield Mismatch(name, text, stops=True)

    def carried_capture(self) -> str:
        """The log of this very pair, if a dump of the source has brought it to the target."""
        own = log_name(reader_name(self.options.name, SOURCE))
        is_there = self.theirs and own in capture_logs(self.target)
        return own if is_there and self.target.database_identity() != self.source.database_identity() else ""

    def needs(self, names: Sequence[str], *, writes: bool) -> Iterator[tuple[SqlReader, RequiredRights]]:
        options, tables = self.options, [self.chosen[name] for name in names]
        twins, installs = [self.twins[name] for name in names if name in self.twins], options.follows and writes
        pairs = sequences.paired(self.source, self.target, names, self.choice, has_target=bool(self.theirs))
        read = [own for own, twin in pairs if own and (twin or connector(self.target.database).has_sequences)]
        yield self.source, RequiredRights(tables, ["SELECT"], tables * installs, read, POSITIONS * installs)
        if self.target.database.is_file and not self.theirs:  # it may not exist yet
            return
        written = [twin for _, twin in pairs if twin]
        if not writes:
            yield self.target, RequiredRights(twins, ["SELECT"], counters=written)
            return
        deletes = options.follows or options.extra is Extra.DELETE or not all(map(self._keys.get, names))
        muted = [twin for twin in twins if twin.triggers and options.triggers == "skip"]
        schemas = {table.schema * options.all_schemas for table in tables if table.name not in self.twins}
        privileges = ["SELECT", "INSERT", "UPDATE", *["DELETE"] * deletes]
        yield self.target, RequiredRights(twins, privileges, muted, written, RECEIPTS, schemas)
        # A delete looks for rows that refer to its own, also in tables that are not copied.
        parents, copied = {twin.name for twin in twins if deletes}, {twin.name for twin in self.twins.values()}
        others = (table for name, table in self.theirs.items() if name not in copied)
        if children := [table for table in others if any(key.parent in parents for key in table.foreign_keys)]:
            yield self.target, RequiredRights(children, ["SELECT"])

    def lacking_rights(self) -> Iterator[Mismatch]:
        def lacking(names: Sequence[str]) -> list[str]:
            pairs = ((reader, reader.lacking(needs)) for reader, needs in self.needs(names, writes=True))
            return [f"In {reader.database}, run: {'; '.join(own)};" for reader, own in pairs if own]

        if lacking(names := list(self.twins)):
            common = lacking([])
            for name in names:
                if (own := lacking([name])) != common:
                    yield Mismatch(name, f"Restante lacks rights to {name!r}. {' '.join(own)}", stops=True)
            yield from (Mismatch("", f"Restante lacks rights. {text}") for text in common)

    def told(self, mismatch: Mismatch) -> str:
        statement = mismatch.statement
        if mismatch.additions:
            try:
                script = self.editor.script(self.source, mismatch.additions)
                made = (" ".join(each.sql.splitlines()) for each in script.statements)
                statement = "; ".join(filter(None, [statement, *made]))
            except UsageError as error:
                return f"{mismatch.text} {error}"
        warning = " The statement erases others' rows too, so save them first." * (
            mismatch.erases and self.options.extra is Extra.KEEP
        )
        return mismatch.text + warning + f" Run at the target: {statement};" * bool(statement)

    def spec(self, found: Sequence[Mismatch] = ()) -> Spec:
        spec = msgspec.structs.replace(self.options, mended=self.earlier.mended if self.earlier else {})
        stopped = {each.table for each in found if each.stops}
        spec = spec.mending(stopped.intersection(self.earlier.tables if self.earlier else ()))
        spec.tables = {name: table for name, table in self.chosen.items() if name not in stopped}
        spec.keys, spec.unwritten, spec.folded, spec.twins = {}, {}, {}, {}
        for name, table in spec.tables.items():
            twins, keys = twins_of(table, twin := self.twins[name]), self._keys[name]
            spec.keys[name] = key = shared_key(keys, twins, twin, self.target) or ()
            spec.unwritten[name] = [own for own in table.columns if own not in twins or twins[own].generated]
            # Two kinds of database may fold case differently: SQLite, for one, folds only ASCII letters.
            spec.folded[name] = [
                own for own in key if self._is_alike and table.columns[own].collation and twins[own].collation
            ]
            types = {own: column.type for own, column in twins.items()}
            merges = not key and any(
                may_merge(table.columns[own], self.source.types, column, self.target.types)
                for own, column in twins.items()
            )
            meanings = [each.meaning for each in twin.constraints]
            spec.twins[name] = Twin(types, meanings, twin.oid, _version_of(twin), merges)
        rules = (
            (
                twin.foreign_keys,
                twin.triggers,
                [index for index in twin.indexes if index.unique or index.exclusion],
                list(twin.stores),
                [(column.nullable, column.is_always_identity) for column in twin.columns.values()],
            )
            for twin in map(self.twins.__getitem__, spec.tables)
        )
        spec.target_rules = tag(*rules)
        spec.excluded = self._exclusions.remembered()
        spec.unchosen = [name for name in self.ours if name not in self.chosen]
        in_order = sorted(found, key=lambda each: (each.erases, not each.goes_first))
        spec.problems = list(dict.fromkeys(map(self.told, in_order)))
        spec.behind = {each.table: self._baselines[each.table] for each in found if each.table in self._baselines}
        if spec.triggers == "skip" and any(twin.triggers for twin in self.twins.values()):
            spec.workers = 1  # it locks each table that has any
        # An operator may make a missing table just as the source loses it again.
        return spec.expecting(table for each in found if each.additions for table in each.additions.tables)

    def left_out(self) -> list[str]:
        """The source's data that is neither copied nor compared."""
        texts = [f"the table {name}" for name in self.ours if name not in self.chosen]
        for name, twin in self.twins.items():
            table, twins = self.chosen[name], twins_of(self.chosen[name], twin)
            for own in (own for own in table.columns.values() if own.generated):
                if not (column := twins.get(own.name)):
                    texts.append(f"the generated column {name}.{own.name}, which the target lacks")
                elif column.generated and not mismatches.computes_alike(own, column):
                    texts.append(f"the values of {name}.{own.name}, which the target generates in its own way")
        pairs = sequences.paired(self.source, self.target, list(self.twins), self.choice, has_target=bool(self.theirs))
        texts += [
            f"the sequence {own.name}, which the target lacks" for own, twin in pairs if own and own.name and not twin
        ]
        return texts + self.source.uncopied()
