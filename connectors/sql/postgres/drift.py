"""The migrations of enums, composite types and partitions that a source has had, and its target has not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.schema import Table
from restante.connectors.sql.schema_editor import Additions, Mismatch
from restante.topology.databases import quote


class _Attribute(NamedTuple):
    name: str
    type: str


def since(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    if before.oid and twin.oid:  # release 0.1 kept no types or partitions
        yield from _labels(before, table, twin)
        yield from _attributes(before, table, twin)
        yield from _partitions(before, table, twin)


def _adding_label(enum: str, label: str, labels: Sequence[str], present: Sequence[str]) -> str:
    following = next((each for each in labels[labels.index(label) :] if each in present), None)
    return f"ALTER TYPE {enum} ADD VALUE IF NOT EXISTS {literal(label)}" + (
        f" BEFORE {literal(following)}" if following else ""
    )


def _labels(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    for enum, labels in table.enums.items():
        for label in labels if enum in twin.enums else ():
            if label not in (*twin.enums[enum], *before.enums.get(enum, ())):
                statement = _adding_label(enum, label, labels, twin.enums[enum])
                yield Mismatch(table.name, f"The source's enum {enum} has the new label {label!r}.", statement, True)


def _attributes(before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
    """A composite travels without its attributes' names, so the table waits, or values could land in the wrong ones."""
    for composite in sorted(before.composites.keys() & table.composites.keys() & twin.composites.keys()):
        ours, theirs = table.composites[composite], twin.composites[composite]
        if ours in (theirs, before.composites[composite]):
            continue
        text = f"The source's type {composite} now has ({', '.join(' '.join(each) for each in ours)})."
        statement = _recomposing(composite, [*map(_Attribute._make, ours)], [*map(_Attribute._make, theirs)])
        yield Mismatch(table.name, text, statement, stops=True)


def _recomposing(composite: str, ours: Sequence[_Attribute], theirs: Sequence[_Attribute]) -> str:
    start, changed = f"ALTER TYPE {composite}", [(old, new) for old, new in zip(theirs, ours) if old != new]
    if len(ours) == len(theirs) and all(old.type == new.type and new.name not in dict(theirs) for old, new in changed):
        return "; ".join(f"{start} RENAME ATTRIBUTE {quote(old.name)} TO {quote(new.name)}" for old, new in changed)
    staying: list[_Attribute] = []  # an attribute can only be added at the end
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
                table.name, text, "; ".join(in_the_way), True, Additions(partitions=[oid]), erases=bool(in_the_way)
            )


def _bare(store: str) -> str:
    return store.partition('"."')[2]
