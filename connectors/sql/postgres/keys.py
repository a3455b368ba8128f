"""SQL that turns logged keys, which are texts, into values of their columns' types."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.postgres.values import INTEGERS
from restante.connectors.sql.schema import Column, listed


def key_casts(bound: BoundTable) -> list[str]:
    """A char(n) loses its padding on the way to text, and would not be the key of its row without it."""
    columns = (bound.table.columns[name] for name in bound.key)
    return [
        f"char({each.modifier - 4})" if each.base == "bpchar" and each.modifier > 0 else each.cast for each in columns
    ]


def logged_text(sql: str, column: Column) -> str:
    """A bpchar with no length keeps its own trailing spaces, which no cast could give back."""
    return f"textin(bpcharout({sql}))" if column.base == "bpchar" and column.modifier < 0 else f"{sql}::text"


def given_keys(bound: BoundTable, keys: Sequence[Any], codec: str) -> tuple[list[str], str]:
    """SQL for each value of the keys that pgoutput has given, and for where they come from."""
    casts = key_casts(bound)
    if len(casts) == 1 and bound.table.columns[bound.key[0]].base in INTEGERS:
        with suppress(TypeError):  # one is NULL
            # They may have been logged when the column had another type.
            if not (numbers := b",".join(keys)).translate(None, b"-,0123456789"):
                return ["c0"], f"FROM (SELECT unnest('{{{numbers.decode()}}}'::{casts[0]}[])) AS given (c0)"
    columns = [keys] if len(casts) == 1 else [[key[at] for key in keys] for at in range(len(casts))]
    arrays = ", ".join(f"unnest({literal(_array(each).decode(codec, 'surrogateescape'))}::text[])" for each in columns)
    names = [f"c{at}" for at in range(len(casts))]
    values = [f"{name}::{cast}" for name, cast in zip(names, casts)]
    return values, f"FROM ROWS FROM ({arrays}) AS given ({', '.join(names)})"


def _array(texts: Sequence[bytes | None]) -> bytes:
    items = (
        b"NULL" if text is None else b'"%b"' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"') for text in texts
    )
    return b"{%b}" % b",".join(items)


def has_key_among(bound: BoundTable, key_query: str) -> str:
    """A condition on the rows `t`. An array has the index read once, in order, and so is much the quicker."""
    is_simple = len(bound.key) == 1 and not bound.table.columns[bound.key[0]].base.startswith("_")
    return f"({listed(bound.key, 't.')}) " + (f"= ANY (ARRAY({key_query}))" if is_simple else f"IN ({key_query})")
