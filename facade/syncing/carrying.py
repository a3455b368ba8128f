"""What `--create` does: it adds to the target what the source has, and never takes anything away."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from restante.connectors.sql.reader import Altered
from restante.connectors.sql.schema import find_name
from restante.connectors.sql.schema_editor import Additions, Mismatch, Statement
from restante.syncing.survey import Survey
from restante.topology.errors import UsageError


class Carried(NamedTuple):
    done: list[Mismatch]
    left_out: list[str]
    refused: dict[str, str]  # by the text of a mismatch, why

    def then(self, later: "Carried") -> "Carried":
        return Carried(self.done + later.done, self.left_out + later.left_out, self.refused | later.refused)


def check_parents(survey: Survey, found: Sequence[Mismatch]) -> None:
    for table in (table for each in found if each.additions for table in each.additions.tables):
        for key in table.foreign_keys:
            if (
                key.parent not in survey.chosen
                and key.parent in survey.ours
                and not find_name(key.parent, survey.theirs)
            ):
                raise UsageError(f"The table {table.name!r} refers to {key.parent!r}, which is not chosen; add it.")


def _make(survey: Survey, found: Sequence[Mismatch], *, is_whole: bool) -> list[str]:
    parts = [each.additions for each in found if each.additions]
    additions = Additions(
        [table for each in parts for table in each.tables],
        [column for each in parts for column in each.columns],
        [oid for each in parts for oid in each.partitions],
        list(survey.chosen.values()) if is_whole else [],
        has_the_rest=is_whole and not survey.choice.picks_tables,
        has_triggers=bool(survey.options.triggers),
    )
    check_parents(survey, found)
    statements, left_out = survey.editor.script(survey.source, additions)
    # The statements are of the source as it is now, and what is made must be what the survey has recorded.
    now = survey.source.tables()
    for old in (survey.ours[each.table] for each in found):
        if not (new := now.get(old.name)) or (new.oid, new.columns, new.stores) != (old.oid, old.columns, old.stores):
            raise Altered(f"The table {old.name!r} of {survey.source.database} is being altered.")
    return [*(survey.editor.run(statements) if statements else ()), *left_out]


def carry(survey: Survey, found: Sequence[Mismatch], *, is_whole: bool, is_strict: bool) -> Carried:
    """`is_whole` adds what belongs to no table. Unless `is_strict`, what cannot be made holds up nothing else."""
    carried = Carried([], [], {})

    def attempt(own: Sequence[Mismatch], action: Callable[[], list[str]]) -> bool:
        try:
            carried.left_out.extend(action())
        except UsageError as error:
            if is_strict:
                raise
            carried.refused.update({each.text: str(error) for each in own})
            return False
        carried.done.extend(own)
        return True

    for each in found:  # each by itself, since a new label cannot be used before its commit
        if each.is_additive and not each.additions:
            attempt([each], partial(survey.editor.run, [Statement(each.statement)]))
    to_make = [each for each in found if each.is_made]
    if (
        (to_make or is_whole)
        and not attempt(to_make, lambda: _make(survey, to_make, is_whole=is_whole))
        and to_make[1:]
    ):
        for each in to_make:
            attempt([each], partial(_make, survey, [each], is_whole=False))
    return carried
