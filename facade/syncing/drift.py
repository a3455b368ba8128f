"""The migrations that a source's table has had, and its twin has not.

Only what the source has changed counts, and what a rename at the target has changed unasked. Other differences are the
user's own choice.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from restante.connectors.sql.orders import NewColumn, Order
from restante.connectors.sql.portable import named_in
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table, find_name
from restante.syncing.mirror import Baseline
from restante.syncing.mismatches import Mismatch, anew, twins_of
from restante.topology.databases import quote


def since(baseline: Baseline, source: SqlReader, table: Table, twin: Table, creation: Any) -> Iterator[Mismatch]:
    yield from _columns(baseline, source, table, twin, creation)
    yield from _constraints(baseline, table, twin)
    yield from _references(baseline, table, twin)
    if baseline.table.oid and twin.oid:  # release 0.1 kept no types or partitions
        yield from _labels(baseline.table, table, twin, creation)
        yield from _attributes(baseline.table, table, twin)
        yield from _partitions(baseline.table, table, twin)


def _columns(baseline: Baseline, source: SqlReader, table: Table, twin: Table, creation: Any) -> Iterator[Mismatch]:
    twins = twins_of(table, twin)
    in_use = {*twin.primary_key, *(column.name for column in twins.values())}
    for name, old in baseline.table.columns.items():
        title, own, column = f"The source's column {table.name}.{name}", table.columns.get(name), twins.get(name)
        if own is None and (left := find_name(name, twin.columns)) and left not in in_use:
            statement = f"ALTER TABLE {twin.sql} DROP {quote(left)}"
            yield _altering(table, twin, left, f"{title} has gone, so its values at the target grow old.", statement)
            if twin.schema and not twin.columns[left].nullable:
                yield Mismatch(table.name, f"{title} is NOT NULL at the target.", *creation.allowing_nulls(twin, left))
        if own is None or column is None:
            continue
        if own.type != old.type and column.type == baseline.twin.types.get(name, column.type):
            is_text_no_more = column.base == "text" and own.base not in ("", "text", "varchar")
            if not creation.holds(column.type, wanted := creation.column_type(source, table, name)) or is_text_no_more:
                text = f"{title} is now {own.type}, and the target's is {column.type}."
                yield _altering(table, twin, column.name, text, *creation.retyping(twin, column.name, wanted))
        if own.nullable and not old.nullable and not column.nullable:
            text = f"{title} may now be NULL."
            yield _altering(table, twin, column.name, text, *creation.allowing_nulls(twin, column.name))
    for name, own in table.columns.items():
        if own.generated and name not in twins and name not in baseline.table.columns:
            text = f"The source's table {table.name!r} has the new generated column {name!r}."
            yield Mismatch(table.name, text, "", True, Order(columns=[NewColumn(table, name, twin)]))


def _altering(table: Table, twin: Table, name: str, text: str, statement: str, is_additive: bool = False) -> Mismatch:
    """SQLite can only drop a column, and only one that nothing else uses."""
    if not twin.schema:
        generators = " ".join(each.default or "" for each in twin.columns.values() if each.generated)
        fixed = (each for constraint in twin.constraints if not constraint.dropping for each in constraint.columns)
        if name in {*fixed, *named_in(generators, twin.columns)}:
            return anew(table, twin, text)
        indexes = [index.name for index in twin.indexes if name in index.uses]
        statement = "; ".join([*(f"DROP INDEX IF EXISTS {quote(index)}" for index in indexes), statement])
    return Mismatch(table.name, text, statement, is_additive)


def _constraints(baseline: Baseline, table: Table, twin: Table) -> Iterator[Mismatch]:
    """Two kinds of database spell a check differently, so the twin's is any on those columns that it had by then."""
    kept = {each.meaning for each in table.constraints}
    lost = {each.subject for each in baseline.table.constraints if each.meaning not in kept}
    for each in (each for each in twin.constraints if each.subject in lost and each.meaning not in kept):
        is_old = baseline.twin.constraints is None or each.meaning in baseline.twin.constraints
        # One that goes with its column is worth naming only if it may stand in the way of another column's drop.
        gone = [name for name in each.columns if not find_name(name, table.columns)]
        if is_old and (not gone or (twin.schema and each.is_reference and not set(gone) & set(twin.primary_key))):
            columns = f" on ({', '.join(each.columns)})" * bool(each.columns)
            text = f"The source's table {table.name!r} has lost its {each.kind}{columns}, and the target's has not."
            yield (
                Mismatch(table.name, text, each.dropping, goes_first=True) if each.dropping else anew(table, twin, text)
            )


def _references(baseline: Baseline, table: Table, twin: Table) -> Iterator[Mismatch]:
    """A foreign key goes along with a parent that is renamed, and then refuses the children of new rows."""
    had, ours = baseline.twin.constraints or (), {each.meaning for each in table.constraints}
    gone = ours.intersection(had) - {each.meaning for each in twin.constraints}
    moved = {each.columns for each in table.constraints if each.is_reference and each.meaning in gone}
    for each in twin.constraints:
        if each.is_reference and each.columns in moved and each.meaning not in {*had, *ours}:
            text = f"The target's table {twin.name!r} now has a {each.kind}, which is not the source's parent."
            yield Mismatch(table.name, text, each.dropping) if each.dropping else anew(table, twin, text)


def _labels(before: Table, table: Table, twin: Table, creation: Any) -> Iterator[Mismatch]:
    for enum, labels in table.enums.items():
        for label in labels if enum in twin.enums else ():
            if label not in (*twin.enums[enum], *before.enums.get(enum, ())):
                statement = creation.adding_label(enum, label, labels, twin.enums[enum])
                yield Mismatch(table.name, f"The source's enum {enum} has the new label {label!r}.", statement, True)


def _attributes(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    """A composite travels without its attributes' names, so the table waits, or values could land in the wrong ones."""
    for composite in sorted(before.composites.keys() & table.composites.keys() & twin.composites.keys()):
        ours, theirs = table.composites[composite], twin.composites[composite]
        if ours in (theirs, before.composites[composite]):
            continue
        text = f"The source's type {composite} now has ({', '.join(' '.join(each) for each in ours)})."
        yield Mismatch(table.name, text, _recomposing(composite, ours, theirs), stops=True)


def _recomposing(composite: str, ours: Sequence[tuple[str, str]], theirs: Sequence[tuple[str, str]]) -> str:
    start, changed = f"ALTER TYPE {composite}", [(old, new) for old, new in zip(theirs, ours) if old != new]
    if len(ours) == len(theirs) and all(old[1] == new[1] and new[0] not in dict(theirs) for old, new in changed):
        return "; ".join(f"{start} RENAME ATTRIBUTE {quote(old[0])} TO {quote(new[0])}" for old, new in changed)
    staying: list[tuple[str, str]] = []  # an attribute can only be added at the end
    for each in theirs:
        if each in ours[len(staying) : len(staying) + 1]:
            staying.append(each)
    changes = [f"DROP ATTRIBUTE {quote(name)}" for name, kind in theirs if (name, kind) not in staying]
    changes += [f"ADD ATTRIBUTE {quote(name)} {kind}" for name, kind in ours[len(staying) :]]
    return f"{start} {', '.join(changes)}"


def _partitions(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    ours, known = set(map(_bare, table.stores)), set(map(_bare, (*before.stores, *twin.stores)))
    in_the_way = [f"DROP TABLE IF EXISTS {store}" for store in twin.stores if _bare(store) not in ours]
    in_the_way += [f"TRUNCATE {store}" for store in twin.default_stores if _bare(store) in ours]  # and filled again
    for store, oid in table.stores.items() if table.is_partitioned and twin.is_partitioned else ():
        if _bare(store) not in known and oid not in before.stores.values():
            text = f"The source's table {table.name!r} has the new partition {store}."
            yield Mismatch(
                table.name, text, "; ".join(in_the_way), True, Order(partitions=[oid]), erases=bool(in_the_way)
            )


def _bare(store: str) -> str:
    return store.partition('"."')[2]
