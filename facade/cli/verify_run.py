"""`restante verify`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from restante.cli import foreground
from restante.cli.options import confirmed
from restante.cli.output import UNSETTLED, columns, complain, counted, say, say_json
from restante.cli.sync_run import SyncRun
from restante.connectors.opening import check_databases, open_reader
from restante.syncing import mirror
from restante.syncing.comparison import DIFFERENT, EXTRA, MISSING, Comparison, Result
from restante.syncing.pair import Pair, topology_of
from restante.syncing.repair import send_differences
from restante.topology.errors import UsageError, brief


def run(pair: Pair, *, repair: bool, yes: bool, as_json: bool) -> int:
    earlier = pair.earlier()
    spec = pair.spec(follows=bool(earlier and earlier.follows))
    if repair:
        pair.require_followed_tables(spec)
    with _compared(pair, spec) as (comparison, results):
        is_equal = all(result.is_equal for result in results)
        say_json({"equal": is_equal, "tables": results}) if as_json else say(_text(results))
        if is_equal or not repair:
            return 0 if is_equal else UNSETTLED
        is_running = pair.folder.is_running()
        if is_running and (keyless := [each.table for each in results if not (each.is_equal or spec.keys[each.table])]):
            raise UsageError(
                f"{keyless[0]!r} has no key, so its repair could undo a newer change; stop the sync first."
            )
        if doomed := [f"{counted(result.extra, 'row')} of {result.table}" for result in results if result.extra]:
            complain(f"The repair will delete from the target: {', '.join(doomed)}.", prefix="")
            confirmed(yes)
        if earlier and not earlier.follows:
            pair.forget()
        if not is_running:
            pair.remember(spec)
        send_differences(topology_of(spec, pair.folder), comparison)
    if is_running:
        complain("The differences were handed to the running sync.", prefix="")
        return 0
    return SyncRun(pair, None).repair(spec)


@contextmanager
def _compared(pair: Pair, spec: mirror.Spec) -> Iterator[tuple[Comparison, list[Result]]]:
    app = topology_of(spec, pair.folder)
    check_databases(app)
    with (
        open_reader(pair.source) as source,
        open_reader(pair.target) as target,
        closing(Comparison(source, target)) as comparison,
    ):
        with source.reading(), target.reading(), foreground.meter("Comparing") as show:
            total = sum(source.count(name) for name in spec.tables) * 2
            comparison.progress = lambda read: show(read, total)
            results = [comparison.compare(mapping) for mapping in app.sources[mirror.SOURCE].tables.values()]
        yield comparison, results


def _text(results: list[Result]) -> str:
    rows, tables = counted(sum(result.rows for result in results), "row"), counted(len(results), "table")
    if not (unequal := [result for result in results if not result.is_equal]):
        return f"The databases are equal: {rows} in {tables}."
    counts = [(each.table, each.rows, each.missing, each.different, each.extra) for each in unequal]
    examples = [
        f"{each.table}, {kind}: {'; '.join(', '.join(map(brief, key)) for key in keys)}"
        + " and more" * (getattr(each, kind) > len(keys))
        for each in unequal
        for kind, keys in each.examples.items()
    ]
    summary = f"The target differs in {len(unequal)} of {tables}."
    return "\n".join([summary, "", columns(["table", "rows", MISSING, DIFFERENT, EXTRA], counts), "", *examples])
