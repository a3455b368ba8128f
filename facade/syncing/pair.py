"""A source database and its copy, and the data folder of the sync between them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from restante.actors.launcher import lock_folder
from restante.actors.wiring import prepared_context
from restante.connectors.opening import open_reader, require_rights
from restante.connectors.sql.capture.consistent_copy import CUTS
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.reader import prefix_of
from restante.connectors.sql.schema import RECEIPTS
from restante.connectors.sql.schema_editor import Mismatch
from restante.runtime.operations.prune import prune
from restante.runtime.operations.status import StatusReader
from restante.runtime.processes.loading import from_factory
from restante.runtime.stages.processing.receipts import ledger_name
from restante.runtime.store import local_pool, node, opening, unformed
from restante.runtime.store.folder import Folder
from restante.syncing import carrying, mirror
from restante.syncing.choice import Choice
from restante.syncing.mirror import Spec
from restante.syncing.survey import Survey
from restante.topology.app import Topology
from restante.topology.databases import Database
from restante.topology.errors import Unavailable, UsageError
from restante.topology.names import fingerprint, slug
from restante.topology.sources import TABLES_FEED
from restante.topology.tables import Extra

_SPEC = "sync"  # in the node's store, for operators' commands
_UNSETTLED = ("registered", "queued", "waiting", "retrying", "failed")


def stored_spec(folder: Folder) -> Spec | None:
    if not folder.node.is_file():
        return None
    with opening.open_node(folder).read() as txn:
        data = node.META.get(txn, _SPEC)
    return msgspec.json.decode(data, type=Spec) if data else None


def topology_of(spec: Spec, folder: Folder) -> Topology:
    return from_factory(mirror.build, msgspec.json.decode(msgspec.json.encode(spec)), str(folder.path))


def _additive(found: Sequence[Mismatch]) -> set[str]:
    return {each.text for each in found if each.is_additive}


class Plan(NamedTuple):
    spec: Spec
    survey: Survey
    carried: carrying.Carried


@dataclass
class Pair:
    source: Database
    target: Database
    only: Sequence[str] = ()
    without: Sequence[str] = ()
    data_dir: Path | None = None
    extra: Extra | None = None  # if not given, these three are as the pair has been followed
    triggers: str = ""
    capture: str = ""

    def __post_init__(self) -> None:
        ends = [
            slug(Path(end.shown.partition("?")[0]).stem, "_", keep=r"\w")[:30] for end in (self.source, self.target)
        ]
        both = fingerprint(f"{self.source} {self.target}".encode(errors="replace"), 4)
        self.name = f"sync-{ends[0]}-{ends[1]}-{both}"
        self.folder = Folder(
            Path(self.data_dir or os.environ.get("RESTANTE_DATA") or Path(".restante", self.name)).absolute()
        )

    def earlier(self) -> Spec | None:
        """What the data folder was last used for."""
        if self.folder.node.is_file():
            node.claim(opening.open_node(self.folder), self.name)
        return stored_spec(self.folder)

    def followed(self) -> Spec | None:
        return earlier if (earlier := self.earlier()) and earlier.follows else None

    def feed(self) -> tuple[node.FeedState, Cursor]:
        with opening.open_node(self.folder).read() as txn:
            state = node.FeedState(*node.FEEDS.get(txn, (mirror.SOURCE, TABLES_FEED), ()))
        return state, Cursor.stored(state.cursor)

    @contextmanager
    def surveying(self, *, follows: bool, workers: int | None = None) -> Iterator[Survey]:
        earlier = self.followed()
        options = Spec(self.name, self.source.url, self.target.url, follows=follows, workers=workers)
        options.named = [*self.only, *self.without]
        # A pair keeps its schemas, so one that release 0.1 began has only the default one.
        is_whole = self.source.has_schemas and not (self.source.schema or self.target.schema)
        options.all_schemas = earlier.all_schemas if earlier else is_whole
        options.extra = self.extra or (earlier or options).extra
        options.triggers = self.triggers or (earlier or options).triggers
        options.capture = self.capture or (earlier or options).capture
        ends = mirror.databases(self.source, self.target, all_schemas=options.all_schemas)
        with open_reader(ends[0], writable=follows) as source, open_reader(ends[1], writable=True) as target:
            yield Survey(source, target, Choice(self.only, self.without), options, earlier)

    def check(self, survey: Survey, *, creates: bool = False, writes: bool = True) -> None:
        """Refuses what cannot work, before anything is changed. A followed pair goes on with what it can."""
        earlier, is_strict = survey.earlier, not (survey.earlier and writes)
        survey.choice.check(survey.ours, self.source, {*earlier.baselines(), *earlier.named} if earlier else None)
        if self.target.is_missing_file():
            if not creates:
                raise UsageError(f"There is no file {self.target.location}; check the URL, or add --create to make it.")
        elif survey.target.identity() == survey.source.identity():
            raise UsageError(f"The source and the target are the same database, {self.source}; name another target.")
        elif writes and survey.target.waits_for(survey.source):
            raise UsageError(
                f"The pooler before {self.source} gives no second connection, and a sync within one database needs "
                "two at once; raise its pool size, or connect to the server directly."
            )
        if writes and (log := survey.carried_capture()):
            raise UsageError(
                "A dump has brought this pair's capture to the target; "
                f"run `restante uninstall TARGET_URL --log {log}`."
            )
        if triggers := [each.text for each in survey.triggers() if writes]:
            raise UsageError("\n".join(triggers))
        if writes and survey.options.follows:
            survey.capture.check(list(survey.chosen.values()))
        if not is_strict:
            return
        found = list(survey.mismatches())
        for each in found:
            if not (creates and each.additions and (each.additions.tables or survey.options.follows)):
                raise UsageError(each.text if each.additions and each.additions.tables else survey.told(each))
        carrying.check_parents(survey, found)
        for reader, needs in survey.needs(list(survey.chosen), writes=writes):
            require_rights(reader, needs)

    def plan(self, survey: Survey, *, creates: bool, is_first: bool = True) -> Plan:
        """With `creates`, this first adds to the target what it can."""
        is_new, carried, tried = not survey.earlier, carrying.Carried([], [], {}), set[str]()
        found = [*survey.mismatches(), *survey.drift()]
        # A follower also carries what has come meanwhile. Otherwise it would ask an operator to do its own next step.
        while creates and (is_first or (survey.options.follows and _additive(found) - tried)):
            survey, last = self._carry(survey, found, is_whole=is_first)
            is_first, carried, tried = False, carried.then(last), tried | {each.text for each in found}
            found = [*survey.mismatches(), *survey.drift()]
        if is_new and carried.done:
            self.check(survey)
        elif not is_new:
            found += [*survey.triggers(), *survey.lacking_rights()]
        explained = [each._replace(text=f"{each.text} {carried.refused.get(each.text, '')}".strip()) for each in found]
        return Plan(survey.spec(explained), survey, carried)

    def _carry(self, survey: Survey, found: Sequence[Mismatch], *, is_whole: bool) -> tuple[Survey, carrying.Carried]:
        # Stored first: nothing else would tell that a column or a table had been missing, and is empty.
        made = [survey.chosen[each.table] for each in found if each.is_made]
        earlier = survey.earlier and survey.earlier.expecting(made)
        self._remember_mending(earlier, [each for each in found if each.additions])
        carried = carrying.carry(survey, found, is_whole=is_whole, is_strict=not earlier)
        return survey.again(self._remember_mending(earlier, [each for each in carried.done if each.additions])), carried

    def _remember_mending(self, earlier: Spec | None, mismatches: Sequence[Mismatch]) -> Spec | None:
        if earlier:
            self.remember(earlier := earlier.mending(each.table for each in mismatches))
        return earlier

    def require_followed_tables(self, survey: Survey) -> None:
        """Only `--follow` changes which tables have triggers."""
        if earlier := survey.earlier:
            dropped = (earlier.tables.keys() & survey.ours.keys()) - survey.chosen.keys()
            let_in = {each.given for each in earlier.excluded if each.oid or each.is_held} - set(self.without)
            if others := dropped | let_in | (survey.chosen.keys() & earlier.unchosen):
                raise UsageError(
                    f"This pair is followed with another choice of tables, as to {min(others)!r}. "
                    "Give the options that its sync has, or change the choice with `sync --follow`."
                )

    def remember(self, spec: Spec) -> None:
        """Stores the spec, without passwords, so that the data folder can stand for the topology."""
        store = opening.open_node(self.folder.prepare())
        node.claim(store, self.name)
        with store.write() as txn:
            public = msgspec.structs.replace(spec, source=self.source.shown, target=self.target.shown)
            node.META.put(txn, _SPEC, msgspec.json.encode(public))

    def outdated(self, old: Spec, new: Spec) -> tuple[set[str], bool]:
        """The tables that have unsettled messages, and whether any of those would be misread under the new spec."""
        before = topology_of(old, self.folder)
        status, shapes = StatusReader(before).read(), mirror.shapes(topology_of(new, self.folder))
        ends = [status.sources[mirror.SOURCE].classes, status.receivers[mirror.TARGET].classes]
        busy = {name for end in ends for name, counts in end.items() if any(counts[state] for state in _UNSETTLED)}
        mappings = before.sources[mirror.SOURCE].tables
        has_changed = any(shapes.get(name) != shape for name, shape in mirror.shapes(before).items() if name in busy)
        return {mappings[name].table for name in busy & mappings.keys()}, has_changed

    def switch_to(self, spec: Spec) -> Spec:
        """While no cluster runs. Messages of a table as it used to be are dropped, with all that may wait for them;
        comparing those tables sends what they stood for."""
        if earlier := self.followed():
            busy, has_changed = self.outdated(earlier, spec)
            if has_changed:
                self.remember(earlier.mending(busy))
                spec = spec.mending(busy)
                self._drop_messages()
        self.remember(spec)
        if spec.follows and spec.tables:
            with suppress(Unavailable), open_reader(self.target, writable=True) as target:  # a follower tries again
                target.reserve_oids()
        return spec

    def _drop_messages(self) -> None:
        context, ledger = prepared_context(Topology(self.name, data_dir=self.folder.path)), self._ledger()
        prune(context, keeps_files=True)
        with context.node.write() as txn:
            for address, failure in list(unformed.items(txn)):
                unformed.remove(txn, address, failure)
        if self._ledger() != ledger:
            self._drop_receipts(ledger)

    def _ledger(self) -> str:
        with opening.open_pool(self.folder.pool(mirror.TARGET)).read() as txn:
            return ledger_name(local_pool.read_summary(txn))

    def _drop_receipts(self, ledger: str, *, with_cuts: bool = False) -> None:
        if self.target.is_missing_file():
            return
        with open_reader(self.target, writable=True) as target, target.writing():
            if target.has_table(RECEIPTS):
                receipts = prefix_of(target.home()) + RECEIPTS
                target.run(f"DELETE FROM {receipts} WHERE ledger = $1", [ledger])
                if with_cuts:
                    target.run(f"DELETE FROM {receipts} WHERE ledger = $1 AND receiver = $2", [CUTS, self.name])
                if target.is_empty(receipts):
                    target.run(f"DROP TABLE {receipts}")

    def forget(self) -> bool:
        """Removes the data folder, and its receipts from the target. Returns whether there was one."""
        if self.earlier() is None:
            return False
        lock = lock_folder(self.folder.prepare())
        try:
            self._drop_receipts(self._ledger(), with_cuts=True)
            self.folder.remove()
        finally:
            os.close(lock)
        for folder in [self.folder.path, *[self.folder.path.parent] * (self.folder.path.parent.name == ".restante")]:
            if not any(folder.iterdir()) and folder != Path.cwd():
                folder.rmdir()
        return True
