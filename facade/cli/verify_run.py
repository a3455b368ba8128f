"""`restante verify`."""

import math
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import msgspec

from restante.actors.wiring import context_of
from restante.cli import foreground
from restante.cli.options import confirmed
from restante.cli.output import FAILURE, UNSETTLED, columns, complain, say, say_json, say_list
from restante.cli.sync_run import SyncRun
from restante.connectors.opening import capture_logs
from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import REPAIR, label_of
from restante.connectors.sql.comparison import DIFFERENT, EXTRA, MISSING
from restante.runtime.faults.text import counted
from restante.runtime.operations.published_rows import StoredPublishedRows
from restante.syncing import first_copy, mirror, sequences
from restante.syncing.pair import Pair, topology_of
from restante.syncing.survey import Survey
from restante.syncing.verifying import Follower, Result, Verifier
from restante.topology.errors import UsageError, brief
from restante.topology.tables import Extra


class Findings(NamedTuple):
    tables: list[Result]
    sequences: list[str]  # that would give out an id which the source has given

    @property
    def unequal(self) -> list[Result]:
        return [result for result in self.tables if not result.is_equal]

    @property
    def is_equal(self) -> bool:
        return not (self.unequal or self.sequences)


class VerifyRun:
    def __init__(self, pair: Pair, survey: Survey) -> None:
        self._pair, self._survey, self._spec = pair, survey, survey.spec()
        self._context = context_of(app := topology_of(self._spec, pair.folder))
        self._mappings = app.sources[mirror.SOURCE].tables
        self._capture = survey.capture
        is_running = bool(survey.earlier) and pair.folder.is_running()
        self._follower = (
            Follower(pair, self._capture, StoredPublishedRows(self._context, mirror.SOURCE)) if is_running else None
        )
        logs = [] if survey.earlier else capture_logs(survey.source)  # of a sync elsewhere
        self._is_followed = is_running or bool(logs)
        self._has_sequences_moved = is_running or self._capture.name in logs  # by the sync, every few seconds

    def compare(self, tables: Collection[str]) -> Findings:
        source, target = self._survey.source, self._survey.target
        verifier = Verifier(source, target, self._follower, is_followed=self._is_followed)
        with foreground.meter("Comparing") as show:
            total = 2 * sum(source.count(self._spec.tables[name]) for name in tables)
            verifier.progress = lambda read: show(read, max(read, total))
            wanted = ((name, mapping) for name, mapping in self._mappings.items() if mapping.table in tables)
            results = [verifier.compare(mapping, self._context.codecs[name]) for name, mapping in wanted]
        pairs = (
            []
            if self._has_sequences_moved
            else sequences.paired(source, target, self._spec.tables, self._survey.choice)
        )
        return Findings(results, [twin.name or twin.columns[0][0] for twin, _ in sequences.behind(pairs)])

    def repair(self, findings: Findings, *, yes: bool) -> int:
        pair, survey, tables = self._pair, self._survey, [result.table for result in findings.unequal]
        if to_delete := [
            f"{counted(result.extra, 'row')} of {result.table}" for result in findings.tables if result.extra
        ]:
            complain(f"The repair will delete from the target: {', '.join(to_delete)}.", prefix="")
            confirmed(yes)
        spec, names = self._spec, [name for name, mapping in self._mappings.items() if mapping.table in tables]
        if spec.follows:
            self._capture.provide_log()
            for name in names:
                self._capture.note(label_of(BoundTable(self._mappings[name], survey.ours, survey.source)) + REPAIR)
        else:
            spec = msgspec.structs.replace(spec, skipped=[name for name in spec.tables if name not in tables])
            spec.extra = Extra.KEEP if spec.extra is Extra.KEEP else Extra.DELETE
        run = SyncRun(pair)
        if self._follower:
            complain("The running sync is repairing them.", prefix="")
            for name in names:
                self._follower.wait_for_reading(name, math.inf)
        else:
            spec = pair.plan(survey, creates=False).spec if spec.follows else spec
            status, _ = run.drain(survey, spec, "Repairing", lambda: None)
            if text := foreground.left_over(status, run.folder_name):
                complain(text, prefix="")
        after = self.compare(tables)
        complain("Repaired, and compared again." if after.is_equal else f"After the repair:\n{_text(after)}", prefix="")
        return 0 if after.is_equal else UNSETTLED


def run(pair: Pair, *, repair: bool, yes: bool, as_json: bool) -> int:
    earlier = pair.followed()
    if repair and earlier and pair.extra and pair.extra is not earlier.extra:
        raise UsageError("This pair is followed without --keep-extra; give that to its sync first.")
    with (
        pair.surveying(follows=bool(earlier), workers=earlier.workers if earlier else None) as survey,
        closing(survey.capture),
    ):
        if first_copy.is_unfinished(survey):
            text = f"The first copy to {pair.target} is not finished. Wait for its sync, or run that again."
            say_json({"equal": False, "unfinished": True}) if as_json else say(text)
            return UNSETTLED
        pair.check(survey, writes=False)
        if repair:
            pair.require_followed_tables(survey)
        verifying, left_out = VerifyRun(pair, survey), survey.left_out()
        findings = verifying.compare(survey.chosen)
        if as_json:
            say_json({"equal": findings.is_equal, **findings._asdict(), "left_out": left_out})
        else:
            say(_text(findings))
            say_list("Left out:", left_out)
        if findings.is_equal or not repair:
            return 0 if findings.is_equal else UNSETTLED
        survey.options.extra = survey.options.extra if earlier or pair.extra else Extra.DELETE
        pair.check(survey)
        try:
            with foreground.interruptible():
                return verifying.repair(findings, yes=yes)
        except foreground.Interrupted:
            complain("Stopped. The repair is incomplete; run it again.", prefix="")
            return FAILURE


def _text(findings: Findings) -> str:
    results, unequal = findings.tables, findings.unequal
    rows, tables = counted(sum(result.rows for result in results), "row"), counted(len(results), "table")
    if findings.is_equal:
        return f"The databases are equal: {rows} in {tables}."
    behind = [f"The target's sequence {name} is behind the source's." for name in findings.sequences]
    if not unequal:
        return "\n".join([f"The rows are equal: {rows} in {tables}.", *behind])
    counts = [(each.table, each.rows, each.missing, each.different, each.extra) for each in unequal]
    examples = [
        f"{each.table}, {kind}: {'; '.join(', '.join(map(brief, key)) for key in keys)}"
        + " and more" * (getattr(each, kind) > len(keys))
        for each in unequal
        for kind, keys in each.examples.items()
    ]
    summary = f"The target differs in {len(unequal)} of {tables}."
    return "\n".join(
        [summary, "", columns(["table", "rows", MISSING, DIFFERENT, EXTRA], counts), "", *examples, *behind]
    )
