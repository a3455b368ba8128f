"""The parts of an upsert that several databases share."""

from collections.abc import Sequence
from operator import itemgetter

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.schema import Column, listed
from restante.runtime.ports.target import Row
from restante.topology.databases import quote


def in_key_order(bound: BoundTable, rows: list[Row]) -> list[Row]:
    """Sorting only saves time, so rows whose keys cannot be compared stay in their order."""
    try:
        return sorted(rows, key=itemgetter(*map(bound.columns.index, bound.key)))
    except (TypeError, ArithmeticError):  # the second is for a decimal NaN
        return rows


def _may_be_respelled(bound: BoundTable, column: Column) -> bool:
    """Whether equal values can differ, as 7.5 and 7.50 do. A class's own keys have one spelling."""
    return bool(column.collation or (bound.mapping.mirror and not bound.types.has_one_spelling(column)))


def updated_columns(bound: BoundTable) -> list[str]:
    columns = [bound.table.columns[name] for name in bound.columns]
    changing = (each for each in columns if each.name not in bound.key or _may_be_respelled(bound, each))
    return [each.name for each in changing if not each.is_always_identity]


def on_conflict(bound: BoundTable, columns: Sequence[str], only_if: Sequence[str] = ()) -> str:
    """The end of an upsert, for a database that has ON CONFLICT."""
    update = ", ".join(f"{quote(name)} = excluded.{quote(name)}" for name in columns)
    update += f" WHERE {' AND '.join(only_if)}" * bool(only_if)
    return f"ON CONFLICT ({listed(bound.key)}) DO {f'UPDATE SET {update}' if update else 'NOTHING'}"
