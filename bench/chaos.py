"""Kills, starves, suspends and delays the processes of a real cluster, under a handler that is not idempotent.

It fails unless each payment is charged once and in order, no worker ever has two processes, and no kill costs over 2 s.
A kill's cost lasts until every process is back and the backlog, with one payment published after that, is applied.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from bench import orders
from bench.mishaps import PATIENCE, Mishaps
from restante import Context, Publisher, Topology
from restante.runtime.operations.status import StatusReader
from tests.births import Births
from tests.servers import Postgres, wait_until
from tests.support import Run, app_file

ACCOUNTS = 1000
MOST_SECONDS = 2.0  # that a kill may cost
Mishap = Callable[[Mishaps], None]
KILLS: list[Mishap] = [  # dealt in turn, so that a short run has every kind
    Mishaps.kill_supervising_process,
    Mishaps.kill_launcher,
    Mishaps.kill_supervising_process_at_birth,
    Mishaps.kill_during_start,
    Mishaps.kill_during_stop,
    *[Mishaps.kill_worker, Mishaps.kill_worker_at_birth] * 4,
    *[Mishaps.kill_worker] * 17,
]
DELAYS: list[Mishap] = [Mishaps.starve, Mishaps.suspend, Mishaps.start_slowly]


@dataclass
class Account:
    id: int


@dataclass
class Payment:
    account: int
    number: int


@dataclass
class Size:
    payments: int = 1_000_000
    kills: int = 420
    delays: int = 24  # spells of starvation, suspensions and slow starts
    loops: int = 20  # busy ones, in a spell of starvation
    longest: float = 8.0  # seconds of one delay


@dataclass
class Outcome:
    charged: int = 0
    costs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # seconds, by the kind of kill


def build(folder: str, url: str) -> Topology:
    Births(folder).attend()
    app = Topology("chaos", data_dir=Path(folder, "data"))
    app.message(key="id")(Account)
    app.message(key="account", parents={"account": Account})(Payment)
    till, bank = app.source("till"), app.receiver("bank", database=url, workers=2)
    app.route(till, bank)
    till.former(Account)(lambda key: Account(key))
    bank.table(Account, "accounts")
    insert = "INSERT INTO charges (account, number) VALUES (?, ?)".replace("?", "?" if "sqlite" in url else "%s")

    @bank.handler(Payment)
    def charge(payment: Payment, ctx: Context) -> None:
        ctx.db.execute(insert, (payment.account, payment.number))

    return app


def run(
    folder: Path, size: Size, seed: int, url: str | None = None, before_mishap: Callable[[int], None] = lambda _: None
) -> Outcome:
    """`before_mishap` is told how many payments have been accepted."""
    url, luck, outcome = url or f"sqlite:///{folder}/bank.db", random.Random(seed), Outcome()
    serial = "INTEGER PRIMARY KEY" if "sqlite" in url else "bigserial PRIMARY KEY"
    charges = f"CREATE TABLE charges (turn {serial}, account int REFERENCES accounts, number int)"
    orders.create(url, f"CREATE TABLE accounts (id int PRIMARY KEY); {charges}")
    file, app = app_file(build, str(folder), url, name=str(folder / "chaos_app.py"))
    reader, births = StatusReader(app), Births(folder)
    luck.shuffle(plan := [*islice(cycle(KILLS), size.kills), *islice(cycle(DELAYS), size.delays)])
    with Run("run", file) as cluster, Publisher(app, "till") as out:
        mishaps = Mishaps(cluster, app, births, luck, size.loops, size.longest)
        for turn, mishap in enumerate(plan):
            share = range(size.payments * turn // len(plan), size.payments * (turn + 1) // len(plan))
            out.publish_many(Payment(n % ACCOUNTS, n // ACCOUNTS) for n in share[:-1])
            if turn == 0:
                out.register(Account, *range(ACCOUNTS))
            before_mishap(share.stop - 1)
            time.sleep(luck.random() * len(share) / 40_000)  # so that the mishap lands anywhere in the work
            mishap(mishaps)
            # This one has to pass every stage, behind all that was in flight.
            out.publish(Payment(share[-1] % ACCOUNTS, share[-1] // ACCOUNTS))
            try:
                wait_until(lambda n=share.stop: _payments_applied(reader) >= n, PATIENCE)
            except TimeoutError:
                state = f"{reader.inspect().as_json()}\n{cluster.output[-3000:]}"
                raise AssertionError(f"The exchange stands still after {mishap.__name__}: {state}") from None
            if mishap in KILLS:
                outcome.costs[mishap.__name__.replace("_", " ")].append(time.monotonic() - mishaps.killed_at)
    if doubled := births.doubled():
        raise AssertionError(f"These workers had two processes at once: {', '.join(doubled)}.")
    outcome.charged = _count_in_order(url)
    if outcome.charged != size.payments:
        raise AssertionError(f"{outcome.charged:,} of {size.payments:,} payments were charged.")
    return outcome


def _payments_applied(reader: StatusReader) -> int:
    """Accounts do not count: one that is fetched for its payments before it is registered is applied twice."""
    return int(reader.read().receivers["bank"].classes["Payment"]["applied"])


def _count_in_order(url: str) -> int:
    following = [0] * ACCOUNTS
    with closing(orders.connect(url)) as db:
        for account, number in db.execute("SELECT account, number FROM charges ORDER BY turn"):
            if number != following[account]:
                raise AssertionError(f"Account {account} was charged payment {number}, not {following[account]}.")
            following[account] += 1
    return sum(following)


def options_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--payments", type=int, default=Size.payments)
    parser.add_argument("--kills", type=int, default=Size.kills)
    parser.add_argument("--delays", type=int, default=Size.delays, help="starvations, suspensions and slow starts")
    parser.add_argument("--loops", type=int, default=Size.loops, help="busy loops in a starvation")
    parser.add_argument("--longest", type=float, default=Size.longest, help="seconds of one delay")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true")
    return parser


def size_of(options: argparse.Namespace) -> Size:
    return Size(options.payments, options.kills, options.delays, options.loops, options.longest)


def main() -> None:
    size = size_of(options := options_parser(__doc__).parse_args())
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        database = stack.enter_context(Postgres()).database() if options.postgres else None
        result = run(Path(name), size, options.seed, database)
    print(f"{result.charged:,} payments were each charged once and in order, through {size.kills} kills and")
    print(f"{size.delays} starvations, suspensions and slow starts. No worker ever had two processes.")
    for kind, costs in sorted(result.costs.items()):
        print(f"{kind:34} {len(costs):4} times, median {statistics.median(costs):.2f} s, worst {max(costs):.2f} s")
    worst = max(map(max, result.costs.values()), default=0.0)
    print(f"The worst kill cost {worst:.2f} s.")
    if worst > MOST_SECONDS:
        sys.exit(f"That is over {MOST_SECONDS:g} s.")


if __name__ == "__main__":
    from bench import chaos  # so that the cluster's processes find the classes under their module's name

    chaos.main()
