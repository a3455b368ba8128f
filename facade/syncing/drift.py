"""The migrations that a source's table has had, and its twin has not.

Only what the source has changed counts. Other differences are the user's own choice.
"""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any

from restante.connectors.orders import Order
from restante.connectors.schema import Table, find_name
from restante.connectors.sql_reader import SqlReader
from restante.syncing.mirror import Baseline
from restante.syncing.mismatches import ANEW, Mismatch, dropping, twins_of
from restante.topology.databases import quote


def since(baseline: Baseline, source: SqlReader, table: Table, twin: Table, creation: Any) -> Iterator[Mismatch]:
    yield from _columns(baseline, source, table, twin, creation)
    yield from _constraints(baseline, table, twin)
    if baseline.table.oid and twin.oid:  # release 0.1 kept no types or partitions
        yield from _labels(baseline.table, table, twin, creation)
        yield from _attributes(baseline.table, table, twin)
        yield from _partitions(baseline.table, table, twin)


def _columns(baseline: Baseline, source: SqlReader, table: Table, twin: Table, creation: Any) -> Iterator[Mismatch]:
    twins = twins_of(table, twin)
    for name, old in baseline.table.columns.items():
        title, own, column = f"The source's column {table.name}.{name}", table.columns.get(name), twins.get(name)
        if own is None and (left := find_name(name, twin.columns)) and left not in twin.primary_key:
            statement = f"ALTER TABLE {twin.sql} DROP {quote(left)}"
            yield Mismatch(table.name, f"{title} has gone, so its values at the target grow old.", statement)
            if twin.schema and not twin.columns[left].nullable:
                yield Mismatch(table.name, f"{title} is NOT NULL at the target.", *creation.allowing_nulls(twin, left))
        if own is None or column is None:
            continue
        if own.type != old.type and column.type == baseline.target_types.get(name, column.type):
            if not creation.holds(column.type, wanted := creation.column_type(source, table, name)):
                text = f"{title} is now {own.type}, and the target's is {column.type}."
                yield Mismatch(table.name, text, *creation.retyping(twin, column.name, wanted))
        if own.nullable and not old.nullable and not column.nullable:
            yield Mismatch(table.name, f"{title} may now be NULL.", *creation.allowing_nulls(twin, column.name))


def _constraints(baseline: Baseline, table: Table, twin: Table) -> Iterator[Mismatch]:
    """Two kinds of database spell a check differently, so the twin's is any on those columns that it had by then."""
    kept = {each.meaning for each in table.constraints}
    lost = {each.subject for each in baseline.table.constraints if each.meaning not in kept}
    for each in twin.constraints:
        is_left_over = each.subject in lost and each.meaning in baseline.target_constraints and each.meaning not in kept
        if is_left_over and all(find_name(name, table.columns) for name in each.columns):
            columns = f" on ({', '.join(each.columns)})" * bool(each.columns)
            text = f"The source's table {table.name!r} has lost its {each.kind}{columns}, and the target's has not."
            yield Mismatch(table.name, text if each.dropping else f"{text} {ANEW}", each.dropping or dropping(twin))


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
        shared = len(list(takewhile(bool, map(eq, ours, theirs))))  # an attribute can only be added at the end
        changes = [f"DROP ATTRIBUTE {quote(name)}" for name, _ in theirs[shared:]]
        changes += [f"ADD ATTRIBUTE {quote(name)} {kind}" for name, kind in ours[shared:]]
        yield Mismatch(table.name, text, f"ALTER TYPE {composite} {', '.join(changes)}", stops=True)


def _partitions(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    ours, known = set(map(_bare, table.stores)), set(map(_bare, (*before.stores, *twin.stores)))
    in_the_way = [f"DROP TABLE IF EXISTS {store}" for store in twin.stores if _bare(store) not in ours]
    in_the_way += [f"TRUNCATE {store}" for store in twin.default_stores if _bare(store) in ours]  # and filled again
    for store, oid in table.stores.items() if table.is_partitioned and twin.is_partitioned else ():
        if _bare(store) not in known and oid not in before.stores.values():
            text = f"The source's table {table.name!r} has the new partition {store}."
            yield Mismatch(table.name, text, "; ".join(in_the_way), True, Order(partitions=[oid]))


def _bare(store: str) -> str:
    return store.partition('"."')[2]
