"""Keeps a target's sequences from giving out an id that the source has given, or that a row has."""

from collections.abc import Collection, Iterator

from restante.connectors.sql.column_types import Kind
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Counter, find_name
from restante.syncing.choice import Choice
from restante.topology.databases import quote

Pairs = list[tuple[Counter | None, Counter | None]]  # the source's and the target's


def _fed(counter: Counter) -> set[tuple[str, str]]:
    return {(table.casefold(), column.casefold()) for table, column in counter.columns}


def paired(
    source: SqlReader, target: SqlReader, tables: Collection[str], choice: Choice, *, has_target: bool = True
) -> Pairs:
    """Pairs the counters of both ends by the column that they feed, or else by name.

    A sequence that feeds no column is included unless the user has picked tables.
    """
    chosen, theirs = {name.casefold() for name in tables}, target.counters() if has_target else []
    by_column = {column: twin for twin in theirs for column in _fed(twin)}
    by_name = {twin.name: twin for twin in theirs if twin.name}
    pairs: Pairs = []
    for own in source.counters():
        is_left_out = choice.picks_tables or f"{own.name.partition('.')[0]}.*" in choice.without
        if any(table in chosen for table, _ in _fed(own)) if own.columns else not is_left_out:
            twins = {by_column[column] for column in _fed(own) if column in by_column}
            pairs += [(own, twin) for twin in twins or [by_name.get(own.name)]]
    matched = {twin for _, twin in pairs}
    return pairs + [
        (None, twin) for twin in theirs if twin not in matched and any(table in chosen for table, _ in _fed(twin))
    ]


def behind(pairs: Pairs) -> Iterator[tuple[Counter, int]]:
    """The target's counters that are behind, each with the value that it should give next."""
    for own, twin in pairs:
        if own and twin and own.upcoming is not None and twin.upcoming is not None:
            wanted = own.upcoming - own.step + twin.step
            if (wanted - twin.upcoming) * twin.step > 0 or (
                own.is_cyclic and twin.is_cyclic and wanted != twin.upcoming
            ):
                yield twin, wanted


def advance(target: SqlReader, pairs: Pairs) -> None:
    wanted, tables = dict(sorted(behind(pairs), key=lambda pair: pair[1] * pair[0].step)), target.tables()
    for twin in {twin for _, twin in pairs if twin and twin.upcoming is not None and not twin.is_cyclic}:
        for name, column in twin.columns:
            table = tables.get(find_name(name, tables) or "")
            if table and target.types.neutral(table.columns[column]).kind is Kind.INTEGER:
                ((last,),) = target.run(f"SELECT {'max' if twin.step > 0 else 'min'}({quote(column)}) FROM {table.sql}")
                if last is not None and (last - wanted.get(twin, twin.upcoming)) * twin.step >= 0:
                    wanted[twin] = last + twin.step
    for twin, upcoming in wanted.items():
        target.advance(twin, upcoming)
