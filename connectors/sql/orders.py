"""What `--create` is to make in a target, and the statements that do it."""

from collections.abc import Sequence
from typing import NamedTuple

from restante.connectors.sql.schema import Table


class NewColumn(NamedTuple):
    table: Table
    name: str
    twin: Table  # the target's


class Order(NamedTuple):
    """All as the source has them."""

    tables: Sequence[Table] = ()
    columns: Sequence[NewColumn] = ()
    partitions: Sequence[int] = ()  # oids
    chosen: Sequence[Table] = ()  # to name each way in which the target differs as to these
    has_the_rest: bool = False  # such as views and functions
    has_triggers: bool = False


class Statement(NamedTuple):
    sql: str
    title: str = ""  # what to report if it fails; with none, nothing is made then
    otherwise: str = ""  # to run in its place if it fails


class Script(NamedTuple):
    statements: list[Statement]
    left_out: list[str]
