"""The migrations that a source's table has had, and its twin has not.

Only what the source has changed counts, and what a rename at the target has changed unasked. Other differences are the
user's own choice.
"""

from collections.abc import Iterator

from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table, find_name
from restante.connectors.sql.schema_editor import Additions, Alteration, Mismatch, NewColumn, SchemaEditor
from restante.syncing.mirror import Baseline
from restante.syncing.mismatches import anew, twins_of
from restante.topology.databases import quote


def since(baseline: Baseline, source: SqlReader, table: Table, twin: Table, editor: SchemaEditor) -> Iterator[Mismatch]:
    yield from _columns(baseline, source, table, twin, editor)
    yield from _constraints(baseline, table, twin, editor)
    yield from _references(baseline, table, twin, editor)
    yield from editor.native_drift(baseline.table, table, twin)


def _columns(
    baseline: Baseline, source: SqlReader, table: Table, twin: Table, editor: SchemaEditor
) -> Iterator[Mismatch]:
    twins = twins_of(table, twin)
    in_use = {*twin.primary_key, *(column.name for column in twins.values())}
    for name, old in baseline.table.columns.items():
        title, own, column = f"The source's column {table.name}.{name}", table.columns.get(name), twins.get(name)
        if own is None and (left := find_name(name, twin.columns)) and left not in in_use:
            text = f"{title} has gone, so its values at the target grow old."
            yield _altering(table, twin, left, text, Alteration(f"ALTER TABLE {twin.sql} DROP {quote(left)}"), editor)
            if editor.can_alter_columns and not twin.columns[left].nullable:
                yield Mismatch(table.name, f"{title} is NOT NULL at the target.", *editor.allowing_nulls(twin, left))
        if own is None or column is None:
            continue
        if own.type != old.type and column.type == baseline.twin.types.get(name, column.type):
            if retyping := editor.retyping(source, table, name, twin, column):
                text = f"{title} is now {own.type}, and the target's is {column.type}."
                yield _altering(table, twin, column.name, text, retyping, editor)
        if own.nullable and not old.nullable and not column.nullable:
            text = f"{title} may now be NULL."
            yield _altering(table, twin, column.name, text, editor.allowing_nulls(twin, column.name), editor)
    for name, own in table.columns.items():
        if own.generated and name not in twins and name not in baseline.table.columns:
            text = f"The source's table {table.name!r} has the new generated column {name!r}."
            yield Mismatch(table.name, text, "", True, Additions(columns=[NewColumn(table, name, twin)]))


def _altering(table: Table, twin: Table, name: str, text: str, change: Alteration, editor: SchemaEditor) -> Mismatch:
    if (first := editor.before_altering(twin, name)) is None:
        return anew(table, twin, text, editor)
    return Mismatch(table.name, text, "; ".join([*first, change.sql]), change.is_additive)


def _constraints(baseline: Baseline, table: Table, twin: Table, editor: SchemaEditor) -> Iterator[Mismatch]:
    """The constraints that the source has dropped and the twin still has.

    Two kinds of database spell a check differently. So the twin's counterpart is any constraint of that kind on those
    columns which it had at the baseline.
    """
    kept = {each.meaning for each in table.constraints}
    lost = {each.subject for each in baseline.table.constraints if each.meaning not in kept}
    for each in (each for each in twin.constraints if each.subject in lost and each.meaning not in kept):
        is_old = baseline.twin.constraints is None or each.meaning in baseline.twin.constraints
        # One that goes with its column is worth naming only if it may stand in the way of another column's drop.
        gone = [name for name in each.columns if not find_name(name, table.columns)]
        may_obstruct = editor.can_alter_columns and each.is_reference and not set(gone) & set(twin.primary_key)
        if is_old and (not gone or may_obstruct):
            columns = f" on ({', '.join(each.columns)})" * bool(each.columns)
            text = f"The source's table {table.name!r} has lost its {each.kind}{columns}, and the target's has not."
            yield (
                Mismatch(table.name, text, each.dropping, goes_first=True)
                if each.dropping
                else anew(table, twin, text, editor)
            )


def _references(baseline: Baseline, table: Table, twin: Table, editor: SchemaEditor) -> Iterator[Mismatch]:
    """A foreign key goes along with a parent that is renamed, and then refuses the children of new rows."""
    had, ours = baseline.twin.constraints or (), {each.meaning for each in table.constraints}
    gone = ours.intersection(had) - {each.meaning for each in twin.constraints}
    moved = {each.columns for each in table.constraints if each.is_reference and each.meaning in gone}
    for each in twin.constraints:
        if each.is_reference and each.columns in moved and each.meaning not in {*had, *ours}:
            text = f"The target's table {twin.name!r} now has a {each.kind}, which is not the source's parent."
            yield Mismatch(table.name, text, each.dropping) if each.dropping else anew(table, twin, text, editor)
