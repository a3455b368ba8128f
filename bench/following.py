"""`restante sync --follow` between two PostgreSQL servers, beside their own logical replication."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.report import table
from restante.actors.wiring import context_of
from restante.cli import apps
from restante.runtime.operations import control
from restante.runtime.operations.review import Review
from tests.servers import LogicalPostgres, Postgres, program, wait_until
from tests.support import Db, Run, restante, status_of

_HOT_ROWS = 1000
_SCHEMA = f"""
    CREATE TABLE customers (id bigint PRIMARY KEY, name text, balance bigint, note text);
    CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint REFERENCES customers, total bigint, note text);
    CREATE TABLE lines (id bigint PRIMARY KEY, order_id bigint REFERENCES orders, cents bigint, note text);
    CREATE INDEX ON orders (customer_id); CREATE INDEX ON lines (order_id); CREATE TABLE ends (id int PRIMARY KEY);
    INSERT INTO customers SELECT -i, 'hot', 0, repeat('x', 150) FROM generate_series(1, {_HOT_ROWS}) AS i"""
# Each is the transaction `n`, and changes ten rows.
INSERTS = """
    INSERT INTO customers VALUES (n, 'customer ' || n, 0, repeat(md5(n::text), 5));
    INSERT INTO orders SELECT 3 * n + i, n, i, repeat(md5(n::text), 5) FROM generate_series(0, 2) AS i;
    INSERT INTO lines SELECT 6 * n + i, 3 * n + i / 2, i, repeat(md5(n::text), 5) FROM generate_series(0, 5) AS i"""
UPDATES = f"""
    UPDATE customers SET balance = balance + n
    WHERE id = ANY (ARRAY(SELECT -1 - (n * 37 + i * 100) % {_HOT_ROWS} FROM generate_series(0, 9) AS i))"""
_DIGEST = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} AS t"
PEER, LOG, TRIGGERS = "Logical replication", "Restante, from the log", "Restante, from triggers"


class Follower(NamedTuple):
    pause: Callable[[], object]
    resume: Callable[[], object]


class Servers(NamedTuple):
    source: Postgres
    target: Postgres
    folder: Path
    source_cores: set[int]  # also pgbench's

    def admin(self, db: Db) -> AbstractContextManager[object]:
        server = self.source if f":{self.source.port}/" in db.url else self.target
        return server.admin(db.url.rpartition("/")[2])


@contextmanager
def _replicating(servers: Servers, source: Db, target: Db) -> Iterator[Follower]:
    schema = subprocess.check_output([program("pg_dump"), "--schema-only", source.url])
    subprocess.run([program("psql"), "-q", target.url], input=schema, check=True, stdout=subprocess.DEVNULL)
    with servers.admin(source) as publisher, servers.admin(target) as subscriber:
        publisher.execute("CREATE PUBLICATION peer FOR ALL TABLES")
        subscriber.execute(f"CREATE SUBSCRIPTION peer CONNECTION '{source.url}' PUBLICATION peer")
        wait_until(lambda: not target.count("pg_subscription_rel WHERE srsubstate NOT IN ('r', 's')"), 600)

        def pause() -> None:
            subscriber.execute("ALTER SUBSCRIPTION peer DISABLE")
            wait_until(lambda: not source.count("pg_replication_slots WHERE active"))

        yield Follower(pause, lambda: subscriber.execute("ALTER SUBSCRIPTION peer ENABLE"))
        subscriber.execute("DROP SUBSCRIPTION peer")


@contextmanager
def _syncing(servers: Servers, source: Db, target: Db, capture: str) -> Iterator[Follower]:
    pair = source.url, target.url, "--data", servers.folder / "sync"
    with Run("sync", *pair, "--create", "--follow", "--capture", capture) as run:
        context = context_of(app := apps.load_whole(str(pair[-1])))
        wait_until(lambda: any(copy.consistent for copy in status_of(app).copies.values()), 600, every=0.2)
        yield Follower(
            lambda: restante("pause", pair[-1]), lambda: control.resume(context, Review(context), ["target"], None)
        )
        if "row by row" in run.output:
            raise AssertionError(run.output)
    restante("uninstall", *pair)


def _following(who: str, servers: Servers, source: Db, target: Db) -> AbstractContextManager[Follower]:
    if who == PEER:
        return _replicating(servers, source, target)
    return _syncing(servers, source, target, "log" if who == LOG else "triggers")


@contextmanager
def _databases(servers: Servers) -> Iterator[tuple[Db, Db]]:
    with closing(Db(servers.source.database())) as source, closing(Db(servers.target.database())) as target:
        yield source, target
    for server, db in ((servers.source, source), (servers.target, target)):
        with server.admin() as admin:  # or its vacuum would disturb the next run
            admin.execute(f"DROP DATABASE {db.url.rpartition('/')[2]} WITH (FORCE)")
            admin.execute("CHECKPOINT")


def _require_equal(source: Db, target: Db, *tables: str) -> None:
    if any(source(_DIGEST.format(name)) != target(_DIGEST.format(name)) for name in tables):
        raise AssertionError("The copy differs.")


def catching_up(servers: Servers, who: str, transaction: str, count: int) -> float:
    """Changed rows a second, from when a paused follower is resumed until the target has the last of them."""
    with _databases(servers) as (source, target):
        source.script(_SCHEMA)
        with _following(who, servers, source, target) as follower:
            follower.pause()
            source("SET synchronous_commit = off")
            source(f"DO $$ BEGIN FOR n IN 1..{count} LOOP {transaction}; COMMIT; END LOOP; END $$")
            source("SET synchronous_commit = on")
            source("INSERT INTO ends VALUES (1)")
            source("VACUUM ANALYZE customers, orders, lines")
            began = time.perf_counter()
            follower.resume()
            wait_until(lambda: target.count("ends"), 600)
            seconds = time.perf_counter() - began
            _require_equal(source, target, "customers", "orders", "lines")
    return 10 * count / seconds


def _pgbench(*arguments: str) -> str:
    return subprocess.run([program("pgbench"), *arguments], check=True, capture_output=True, text=True).stdout


def source_rate(servers: Servers, who: str | None, seconds: int) -> float:
    """Transactions a second of `pgbench -N` with 8 clients."""
    with _databases(servers) as (source, target):
        _pgbench("-iq", "--scale=5", "--foreign-keys", source.url)
        with _following(who, servers, source, target) if who else nullcontext() as follower:
            for server in (servers.source, servers.target):
                with server.admin() as admin:
                    admin.execute("CHECKPOINT")
            with _on(servers.source_cores):
                output = _pgbench("-n", "-N", "--client=8", f"--time={seconds}", source.url)
            if follower:
                wait_until(lambda: target.count("pgbench_history") == source.count("pgbench_history"), 600, every=0.2)
                _require_equal(source, target, "pgbench_accounts", "pgbench_history")
    return float(output.partition("tps = ")[2].split()[0])


@contextmanager
def _on(cores: set[int]) -> Iterator[None]:
    """Processes that are started inside keep to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def two_servers(folder: Path, *, are_apart: bool = False) -> Iterator[Servers]:
    """With `are_apart` the source has half of the cores to itself, as if the rest were on another machine."""
    cores = sorted(os.sched_getaffinity(0))
    own, others = (set(cores[::2]), set(cores[1::2])) if are_apart else (set(cores), set(cores))
    with ExitStack() as stack:
        with _on(own):
            source = stack.enter_context(LogicalPostgres())
        stack.enter_context(_on(others))
        # Without that setting, a subscription that is enabled waits up to 5 s for its worker.
        yield Servers(source, stack.enter_context(Postgres("wal_retrieve_retry_interval=10ms")), folder, own)


def _medians(cases: dict[object, Callable[[], float]], runs: int) -> dict[object, float]:
    rates = [{name: case() for name, case in cases.items()} for _ in range(runs)]
    return {name: statistics.median(each[name] for each in rates) for name in cases}


def catching_up_table(servers: Servers, count: int, runs: int) -> str:
    cases = {
        (who, work): partial(catching_up, servers, who, work, count)
        for work in (INSERTS, UPDATES)
        for who in (PEER, LOG, TRIGGERS)
    }
    rates = _medians(cases, runs)

    def cells(who: str, work: str) -> list[object]:
        return [float(f"{rates[who, work]:.3g}"), f"{rates[who, work] / rates[PEER, work]:.2f}"]

    rows = [[who, *cells(who, INSERTS), *cells(who, UPDATES)] for who in (LOG, TRIGGERS, PEER)]
    return table(["", "Inserts", "Beside the peer", f"Updates of {_HOT_ROWS:,} rows", "Beside the peer"], rows)


def source_table(folder: Path, seconds: int, runs: int) -> str:
    columns = [_source_rates(folder, seconds, runs, are_apart=are_apart) for are_apart in (True, False)]
    rows = [
        [who or "Nothing", *(cell for own in columns for cell in (own[who], f"{own[who] / own[None]:.2f}"))]
        for who in (None, LOG, TRIGGERS, PEER)
    ]
    return table(["Following", "The source has its own core", "Share", "All share both cores", "Share"], rows)


def _source_rates(folder: Path, seconds: int, runs: int, *, are_apart: bool) -> dict[object, float]:
    with two_servers(folder, are_apart=are_apart) as servers:
        return _medians({who: partial(source_rate, servers, who, seconds) for who in (None, LOG, TRIGGERS, PEER)}, runs)
