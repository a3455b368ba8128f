"""Kills random processes of a real cluster, and whole clusters, under a handler that is not idempotent.

python -m bench.chaos [--payments N] [--kills N] [--postgres]
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from bench import orders
from restante import Context, Publisher, Topology
from restante.runtime.operations.status import StatusReader
from tests.servers import Postgres, wait_until
from tests.support import Run, app_file, kill, worker_pids

ACCOUNTS = 1000


@dataclass
class Account:
    id: int


@dataclass
class Payment:
    account: int
    number: int


@dataclass
class Outcome:
    charged: int = 0
    kills: int = 0
    whole: int = 0  # of the kills, those that ended the whole cluster
    resumed_after: list[float] = field(default_factory=list)  # seconds, for each death of a worker


def build(folder: str, url: str) -> Topology:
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


def run(folder: Path, payments: int, kills: int, seed: float, url: str | None = None) -> Outcome:
    url, luck, outcome = url or f"sqlite:///{folder}/bank.db", random.Random(seed), Outcome()
    serial = "INTEGER PRIMARY KEY" if "sqlite" in url else "bigserial PRIMARY KEY"
    charges = f"CREATE TABLE charges (turn {serial}, account int REFERENCES accounts, number int)"
    orders.create(url, f"CREATE TABLE accounts (id int PRIMARY KEY); {charges}")
    file, app = app_file(build, str(folder), url, name=str(folder / "chaos_app.py"))
    reader = StatusReader(app)
    with Run("run", file) as cluster, Publisher(app, "till") as out:
        for turn in range(kills):
            share = range(payments * turn // kills, payments * (turn + 1) // kills)
            out.publish_many(Payment(n % ACCOUNTS, n // ACCOUNTS) for n in share[:-1])
            if turn == 0:
                out.register(Account, *range(ACCOUNTS))
            time.sleep(luck.random() * len(share) / 40_000)  # so that the kill lands anywhere in the work
            is_worker = _kill_something(cluster, app, luck, outcome)
            killed_at = time.monotonic()
            # This one has to pass every stage, behind all that was in flight.
            out.publish(Payment(share[-1] % ACCOUNTS, share[-1] // ACCOUNTS))
            wait_until(lambda share=share: reader.read().counts("bank")["applied"] >= ACCOUNTS + share.stop)
            outcome.resumed_after += [time.monotonic() - killed_at] * is_worker
    with closing(orders.connect(url)) as db:
        following = [0] * ACCOUNTS
        for account, number in db.execute("SELECT account, number FROM charges ORDER BY turn"):
            if number != following[account]:
                raise AssertionError(f"Account {account} was charged payment {number}, not {following[account]}.")
            following[account] += 1
    outcome.charged = sum(following)
    if outcome.charged != payments:
        raise AssertionError(f"{outcome.charged:,} of {payments:,} payments were charged.")
    return outcome


def _kill_something(cluster: Run, app: Topology, luck: random.Random, outcome: Outcome) -> bool:
    """Returns whether it was a worker."""
    outcome.kills += 1
    workers = wait_until(lambda: all(pids := worker_pids(app).values()) and list(pids))
    if (choice := luck.random()) < 0.85:
        kill(luck.choice(workers + workers[-3:] * 2))  # the receiver's own more often
        return True
    outcome.whole += 1
    if choice < 0.93:
        kill(luck.choice([process.pid for process in cluster.descendants() if process.pid not in workers]))
    else:
        cluster.restart()
    return False


if __name__ == "__main__":
    from bench import chaos  # so that the cluster's processes find the classes under their module's name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        database = stack.enter_context(Postgres()).database() if options.postgres else None
        result = chaos.run(Path(name), options.payments, options.kills, options.seed, database)
    print(f"{result.charged:,} payments were each charged once and in order, through {result.kills} kills")
    print(f"({result.whole} of the whole cluster). After a worker's death the backlog was applied within")
    print(f"{statistics.median(result.resumed_after):.2f} s (median) and {max(result.resumed_after):.2f} s (worst).")
