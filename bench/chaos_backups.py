"""The chaos run, with backups and rewrites of the stores among its mishaps. Afterwards the backups are restored.

It fails unless the run's own checks hold, and each restore charges, in order, every payment that had been accepted
before its backup began and that the target did not have then. Each backup is restored against the target that has moved
on, which must halt first, and then against an empty one. Only the target's own rows are believed.
"""

import random
import shutil
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from bench import chaos, orders
from bench.chaos import ACCOUNTS
from restante.actors.wiring import prepared_context
from restante.runtime.operations.backing_up import back_up
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import opening
from restante.runtime.store.rewriting import rewrite
from restante.topology.errors import StoreError
from tests.servers import Postgres, wait_until
from tests.support import RESTANTE, restante


class Backup(NamedTuple):
    path: Path
    accepted: int  # payments, before it began
    last_turn: int  # of the target's charges, just after the backup's instant


class Outcome(NamedTuple):
    backups: int
    refused: int  # backups and rewrites that gave up, since a suspended process held a lock
    rewrites: int
    replayed: list[int]  # payments, by each restore


class Bystander:
    """Takes a backup and rewrites a store beside each mishap, unless it is still busy with the last."""

    def __init__(self, folder: Path, url: str, seed: int, threads: ThreadPoolExecutor) -> None:
        self._folder, self._url, self._luck, self._threads = folder, url, random.Random(seed), threads
        self._work: Future[None] | None = None
        self.backups: list[Backup] = []
        self.rewrites = self.refused = 0

    def begin(self, accepted: int) -> None:
        if not self._work or self._work.done():
            self.finish()
            self._work = self._threads.submit(self._act, accepted)

    def finish(self) -> None:
        if self._work:
            self._work.result()

    def _act(self, accepted: int) -> None:
        context = prepared_context(chaos.build(str(self._folder), self._url))
        try:
            self.backups.append(self._back_up(context, accepted))
            rewrite(self._luck.choice(opening.open_all(context.folder)))
            self.rewrites += 1
        except StoreError as error:
            if "suspended" not in str(error):
                raise
            self.refused += 1

    def _back_up(self, context: NodeContext, accepted: int) -> Backup:
        path = self._folder / f"backup-{accepted}"
        with closing(orders.connect(self._url)) as db:
            taking = self._threads.submit(back_up, context, path)
            wait_until(lambda: taking.done() or (path / "store/node.lmdb").exists(), 180, every=0.001)
            last_turn = _last_turn(db)
        taking.result()
        return Backup(path, accepted, last_turn)


def _last_turn(db: Any) -> int:
    return int(db.execute("SELECT coalesce(max(turn), 0) FROM charges").fetchone()[0])


def _replay(file: Path, db: Any, backup: Backup, had: Counter[int], *, must_halt: bool) -> int:
    """Restores the backup and drains it. `had` counts each account's charges at the time of the backup."""
    before = _last_turn(db)
    restante("restore", file, backup.path, "--yes")
    drain = subprocess.run([RESTANTE, "run", file, "--drain"], capture_output=True, text=True, timeout=120)
    if drain.returncode or must_halt:
        if "restored" not in drain.stdout + drain.stderr:
            raise AssertionError(f"{backup.path.name} did not halt as it should: {drain.stdout}{drain.stderr}")
        if _last_turn(db) != before:
            raise AssertionError(f"{backup.path.name} charged payments before it halted.")
        restante("resume", file, "--accept")
        restante("run", file, "--drain")
    following: dict[int, int] = {}
    charges = db.execute(f"SELECT account, number FROM charges WHERE turn > {before} ORDER BY turn").fetchall()
    for account, number in charges:
        if number != following.get(account, min(number, had[account])):
            raise AssertionError(f"{backup.path.name} lost or reordered payments of account {account} before {number}.")
        following[account] = number + 1
    for account in range(ACCOUNTS):
        if max(following.get(account, 0), had[account]) < len(range(account, backup.accepted, ACCOUNTS)):
            raise AssertionError(f"{backup.path.name} lost the last payments of account {account}.")
    return len(charges)


def run(folder: Path, size: chaos.Size, seed: int, restores: int, url: str | None = None) -> Outcome:
    url, file = url or f"sqlite:///{folder}/bank.db", folder / "chaos_app.py"
    with ThreadPoolExecutor(2) as threads:
        bystander = Bystander(folder, url, seed, threads)
        chaos.run(folder, size, seed, url, bystander.begin)
        bystander.finish()
    with closing(orders.connect(url)) as db:
        # Those with the most to lose. Payments are charged once each, so turns count them, save for rolled back ones.
        chosen = sorted(bystander.backups, key=lambda each: each.last_turn - each.accepted)[:restores]
        counts = "SELECT account, count(*) FROM charges WHERE turn <= {} GROUP BY account"
        had = {each: Counter(dict(db.execute(counts.format(each.last_turn)).fetchall())) for each in chosen}
        last = _last_turn(db)
        replayed = [
            _replay(file, db, each, had[each], must_halt=each.last_turn + size.payments // 4 < last) for each in chosen
        ]
        for each in chosen:
            for table in ("charges", "restante_receipts"):
                db.execute(f"DELETE FROM {table}")
            shutil.rmtree(folder / "data")
            replayed.append(_replay(file, db, each, had[each], must_halt=False))
    return Outcome(len(bystander.backups), bystander.refused, bystander.rewrites, replayed)


def main() -> None:
    parser = chaos.options_parser(__doc__)
    parser.add_argument("--restores", type=int, default=10, help="how many of the backups are restored")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        database = stack.enter_context(Postgres()).database() if options.postgres else None
        result = run(Path(name), chaos.size_of(options), options.seed, options.restores, database)
    print(f"{options.payments:,} payments were each charged once and in order, through {options.kills} kills,")
    print(f"{result.backups} backups and {result.rewrites} rewrites; {result.refused} gave way to a suspended process.")
    print(f"{len(result.replayed)} restores lost nothing of backlogs of {sum(result.replayed):,} payments.")


if __name__ == "__main__":
    main()
