"""The sections of docs/performance.md. Each runs its contenders in turn, verifies them, and returns its text."""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import confluent_kafka

from bench import (
    calls,
    concurrent_calls,
    console,
    copying,
    exchange,
    fetching,
    files,
    first_copy,
    following,
    footprint,
    fsyncs,
    latency,
    orders,
    report,
    scheduling,
    shapes,
    writers,
)
from bench.measure import Result
from bench.orders import Workload
from bench.peers import jetstream, plain, stream_handlers, task_queues
from bench.report import COSTS, costs, rate, table
from tests.collector import Collector
from tests.servers import LogicalPostgres, Nats, Postgres, RabbitMq

Contender = Callable[[Workload, str, Path], Result]
TABLE, SINGLE, BEST, PACKED, PLAIN = (
    "Restante, `table()`",
    "Restante, a handler call each",
    "Best peer",
    "Packed by hand",
    "Plain `executemany`",
)
FAST: dict[str, Contender] = {
    TABLE: exchange.run,
    "Restante, a batch handler": partial(exchange.run, handling="batch"),
    SINGLE: partial(exchange.run, handling="single"),
    BEST: jetstream.run,
    PACKED: partial(jetstream.run, packed=True),
}


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="restante-bench-") as name:
        yield Path(name)


def once(contender: Contender, workload: Workload, server: Postgres | None = None) -> Result:
    with scratch() as folder:
        orders.create(url := server.database() if server else f"sqlite:///{folder}/target.db")
        result = contender(workload, url, folder)
        orders.verify(url, workload)
    return result


def _over_nats(*arguments: Any) -> Result:
    with Nats() as server:
        return exchange.run(*arguments, bus=server.url)


def _listening(kind: Any, *arguments: Any) -> Result:
    with ExitStack() as stack:
        if kind:
            url = stack.enter_context(kind()).url
        else:
            holder = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
            url = "kafka://{0.host}:{0.port}".format(*holder.list_topics(timeout=10).brokers.values())
        return exchange.run(*arguments, enters="listen", broker=url)


def _traced(*arguments: Any) -> Result:
    with Collector() as collector, mock.patch.dict(os.environ, collector.environment):
        result = exchange.run(*arguments)
    if not collector.spans():
        raise AssertionError("Nothing was traced.")
    return result


class Sections:
    NAMES = (
        "peers",
        "queues",
        "ways",
        "classes",
        "files",
        "sizes",
        "disk",
        "publishers",
        "postgres",
        "first",
        "following",
        "pgbench",
        "source",
        "shapes",
        "fetching",
        "delays",
        "footprint",
        "scheduled",
        "console",
    )

    def __init__(self, size: int, runs: int, writes: bool) -> None:
        self._size = size
        self._runs = runs
        self._writes = writes

    def _medians(self, cases: Mapping[Any, Callable[[], Result]], runs: int = 0) -> dict[Any, Result]:
        """The cases take turns, so that a slow minute of the machine hits all alike."""
        results: dict[Any, list[Result]] = {name: [] for name in cases}
        for _ in range(runs or self._runs):
            for name, case in cases.items():
                results[name].append(result := case())
                print(f"  {name}: {result.rate:,.0f}/s", file=sys.stderr, flush=True)
        return {name: sorted(own, key=lambda result: result.rate)[len(own) // 2] for name, own in results.items()}

    def _both_orders(self, contenders: Mapping[str, Contender], size: int, runs: int = 0) -> dict[Any, Result]:
        cases = {
            (name, mixed): partial(once, each, Workload(size, mixed))
            for name, each in contenders.items()
            for mixed in (False, True)
        }
        return self._medians(cases, runs)

    @staticmethod
    def _side_by_side(results: dict[Any, Result], base: str) -> str:
        def row(name: str) -> list[object]:
            own = [results.get((name, mixed)) for mixed in (False, True)]
            times = [f"{each.rate / results[base, mixed].rate:.2f}" if each else "-" for mixed, each in enumerate(own)]
            return [
                name,
                *(rate(each) if each else "-" for each in own),
                " / ".join(times),
                *costs(results[name, False]),
            ]

        names = dict.fromkeys(name for name, _ in results)
        return table(["", "In order", "Shuffled", f"Beside: {base}", *COSTS], map(row, names))

    def peers(self) -> str:
        with fsyncs.counted():
            results = self._both_orders(FAST, self._size)
            results |= self._medians({(PLAIN, False): partial(once, plain.run, Workload(self._size))})
        if self._writes:
            rates = {name: [rate(results[name, mixed]) for mixed in (False, True)] for name in FAST}
            (report.DOCS / "performance.svg").write_text(
                report.chart(rates, f"Objects a second, {self._size:,} into SQLite")
            )
        return self._side_by_side(results, BEST)

    def queues(self) -> str:
        slow = {"FastStream": stream_handlers.run, "Dramatiq": task_queues.run_dramatiq, "DBOS": task_queues.run_dbos}
        with fsyncs.counted():
            results = self._both_orders(
                {**{name: FAST[name] for name in (TABLE, SINGLE, BEST)}, "FastStream": slow.pop("FastStream")},
                self._size // 10,
            )
            results |= self._both_orders(slow, self._size // 10, runs=1)
        return self._side_by_side(results, "FastStream")

    def ways(self) -> str:
        size, entering = self._size, lambda way: partial(exchange.run, enters=way)
        ways = {
            "`publish_many`": (exchange.run, size),
            "The same, traced": (_traced, size),
            "The same, over NATS to a second node": (_over_nats, size),
            "HTTP, 10,000 a request": (entering("http"), size),
            "`register` and a former": (entering("register"), size),
            "A feed": (entering("feed"), size),
            "The SQL outbox, 1,000 a transaction": (entering("outbox"), size),
            "`publish`, one at a time": (entering("publish"), size // 10),
            "Listening to NATS": (partial(_listening, Nats), size // 5),
            "Listening to RabbitMQ": (partial(_listening, RabbitMq), size // 5),
            "Listening to Kafka's mock": (partial(_listening, None), size // 5),
            BEST: (jetstream.run, size),
        }
        with fsyncs.counted():
            results = self._medians({name: partial(once, way, Workload(count)) for name, (way, count) in ways.items()})
        return table(
            ["", "Objects", "A second", *COSTS],
            ([name, each.messages, rate(each), *costs(each)] for name, each in results.items()),
        )

    def classes(self) -> str:
        cases = {
            (handling, as_models): partial(
                once, partial(exchange.run, handling=handling, as_models=as_models), Workload(self._size)
            )
            for handling in ("table", "single")
            for as_models in (False, True)
        }
        results = self._medians(cases)
        rows = (
            [name, rate(plain := results[way, False]), rate(own := results[way, True]), f"{own.rate / plain.rate:.2f}"]
            for name, way in {"`table()`": "table", "A handler call each": "single"}.items()
        )
        return table(["", "Dataclasses", "Pydantic models", "Beside dataclasses"], rows)

    def files(self) -> str:
        size, dropped = 10 * self._size, partial(files.run, is_dropped=True)
        ways = {
            "`publish_many`": (exchange.run, size),
            "CSV by `restante publish`": (partial(files.run, is_dropped=False), size),
            "CSV in a drop folder": (dropped, size),
            "The same, a tenth of the size": (dropped, size // 10),
        }
        results = self._medians({name: partial(once, way, Workload(count)) for name, (way, count) in ways.items()})
        base = results["`publish_many`"].rate
        return table(
            ["", "Rows", "A second", "Of `publish_many`", *COSTS],
            (
                [name, each.messages, rate(each), f"{each.rate / base:.2f}", *costs(each)]
                for name, each in results.items()
            ),
        )

    def sizes(self) -> str:
        size, rows = self._size, []
        workloads = [
            Workload(count, uuids=uuids) for uuids in (False, True) for count in (size // 100, size, 10 * size)
        ]
        workloads += [
            Workload(100 * size),
            Workload(size // 5, payload=10_000),
            Workload(size // 200, payload=1_000_000),
        ]
        for workload in workloads:
            cases = {
                name: partial(once, each, workload) for name, each in {TABLE: exchange.run, PLAIN: plain.run}.items()
            }
            with fsyncs.counted():
                own, bare = self._medians(cases, 1 if workload.size > 10 * size else 0).values()
            label = f"{workload.size:,} of {workload.payload:,} B{', UUID keys' * workload.uuids}"
            rows.append(
                [
                    label,
                    rate(own),
                    rate(bare),
                    f"{(own.cpu_seconds - bare.cpu_seconds) * 1e6 / own.messages:,.1f}",
                    *costs(own),
                ]
            )
        return table(["", "A second", PLAIN, "Own CPU µs", *COSTS], rows)

    def disk(self) -> str:
        with fsyncs.counted(added_ms=2):
            results = self._both_orders(
                {name: FAST[name] for name in (TABLE, SINGLE, BEST, PACKED)}, self._size, runs=1
            )
            one_by_one = partial(once, partial(exchange.run, enters="publish"), Workload(self._size // 100))
            results |= self._medians({("Restante, `publish` one at a time", False): one_by_one}, 1)
        return self._side_by_side(results, BEST)

    def publishers(self) -> str:
        sizes = {1: max(20, self._size // 100), 100: self._size // 5}
        runs: dict[int, list[tuple[float, float]]] = {callers: [] for callers in sizes}
        with fsyncs.counted(added_ms=2):
            for callers, size in [*sizes.items()] * self._runs:
                with scratch() as folder:
                    runs[callers].append(concurrent_calls.rate_and_fsyncs(folder, callers, size))
        medians = {callers: statistics.median_low(own) for callers, own in runs.items()}
        rows = [
            [callers, float(f"{speed:.3g}"), f"{speed / medians[1][0]:.1f}", f"{synced:.2g}"]
            for callers, (speed, synced) in medians.items()
        ]
        return table(["Callers", "Calls a second", "Beside one caller", "fsyncs"], rows)

    def postgres(self) -> str:
        workload, sizes = Workload(10 * self._size), [self._size, self._size // 5, self._size // 5]
        with Postgres() as server, scratch() as folder:
            cases = {name: partial(once, FAST[name], Workload(size, True), server) for name, size in zip(FAST, sizes)}
            rows = [[f"{name}, shuffled", each.messages, rate(each)] for name, each in self._medians(cases).items()]
            source = copying.fill(folder, workload)
            for name, copy in {
                "`restante sync` from SQLite": partial(copying.sync, folder=folder),
                "Plain `COPY`": copying.plain_copy,
            }.items():
                orders.create(url := server.database())
                rows.append([name, workload.size, float(f"{workload.size / copy(source, url):.3g}")])
                orders.verify(url, workload)
        return table(["", "Rows", "A second"], rows)

    def first(self) -> str:
        return first_copy.section(20 * self._size, self._runs)

    def source(self) -> str:
        ways = {
            "Nothing": "bare",
            "Capture from the log": "log",
            "Capture triggers": "triggers",
            "The outbox": "outbox",
        }
        rates: dict[tuple[str, bool], list[float]] = {(name, own): [] for own in (False, True) for name in ways}
        with ExitStack() as stack:
            with fsyncs.counted(writers.FLUSH_MS):  # for the server alone
                server = stack.enter_context(LogicalPostgres())
            for name, in_python in [*rates] * self._runs:
                with scratch() as folder:
                    measure = partial(writers.commit_rate, server.database(), folder, ways[name], self._size / 20_000)
                    rates[name, in_python].append(measure(in_python=in_python))
                server.drop_slots()
        medians = {case: statistics.median(own) for case, own in rates.items()}
        shares = {(name, own): (each, f"{each / medians['Nothing', own]:.2f}") for (name, own), each in medians.items()}
        rows = [[name, *shares[name, False], *shares[name, True]] for name in ways]
        return table(["", "pgbench", "Share", "Python", "Share"], rows)

    def following(self) -> str:
        with scratch() as folder, following.two_servers(folder) as servers:
            return following.catching_up_table(servers, 3 * self._size // 10, self._runs)

    def pgbench(self) -> str:
        with scratch() as folder:
            return following.source_table(folder, max(1, self._size // 10_000), 2 * self._runs - 1)

    def shapes(self) -> str:
        def shaped(shape: str) -> Result:
            with scratch() as folder:
                return shapes.run(shape, self._size // (10 if shape in (shapes.CHAIN, shapes.RECEIVERS) else 1), folder)

        cases = {"The orders workload, shuffled": partial(once, exchange.run, Workload(self._size, True))}
        with fsyncs.counted():
            results = self._medians(cases | {shape: partial(shaped, shape) for shape in shapes.SHAPES})
        rows = [[name, each.messages, rate(each), *costs(each)] for name, each in results.items()]
        with scratch() as folder:
            awaited, bare = calls.awaited_rate(folder, self._size // 2), calls.bare_rate(self._size // 2)
        with scratch() as folder:
            share = calls.share_before_the_slow_one(folder)
        return (
            f"{table(['', 'Rows', 'A second', *COSTS], rows)}\n\n"
            f"- An async handler that awaits 20 ms, with `concurrency=200`: {awaited:,.0f} a second, "
            f"{awaited / bare:.0%} of a bare anyio loop.\n"
            f"- Four workers, and one call of 5 s among 5,000 of 1 ms: {share:.1%} end before the slow one."
        )

    def fetching(self) -> str:
        def fetched(server: Nats | None) -> Result:
            with scratch() as folder, server or nullcontext():
                return fetching.run(self._size, folder, server and server.url)

        results = self._medians({"On one node": lambda: fetched(None), "Over NATS": lambda: fetched(Nats())})
        rows = [[name, self._size, each.messages - self._size, f"{each.seconds:.1f}"] for name, each in results.items()]
        return table(["", "Lines", "Parents fetched", "Seconds"], rows)

    def delays(self) -> str:
        count, rows = self._size // 100, []
        with Postgres() as server, LogicalPostgres() as logical:
            cases = {
                "Restante at 100 a second, to the handler": lambda folder: latency.of_restante(folder, count),
                "JetStream with no fsync, the same": lambda folder: latency.of_jetstream(folder, count),
                f"An urgent message behind {10 * self._size:,}, to its commit": lambda folder: latency.behind_a_backlog(
                    folder, 10 * self._size
                ),
                "A followed change from PostgreSQL's log": lambda folder: latency.of_following(
                    folder, logical.database(), count // 3
                ),
                "The same from its triggers": lambda folder: latency.of_following(
                    folder, server.database(), count // 3
                ),
                "A followed change from SQLite": lambda folder: latency.of_following(
                    folder, f"sqlite:///{folder}/source.db", count // 3
                ),
            }
            samples: dict[str, list[float]] = {name: [] for name in cases}
            for name, case in [*cases.items()] * self._runs:
                os.sync()  # or a commit would wait for what the last case left unwritten
                with scratch() as folder:
                    samples[name] += case(folder)
        for name, seconds in samples.items():
            cuts = statistics.quantiles(seconds, n=100, method="inclusive")
            rows.append([name, len(seconds), *(f"{1000 * each:.1f}" for each in (cuts[49], cuts[98], max(seconds)))])
        return table(["", "Samples", "p50 ms", "p99 ms", "Worst ms"], rows)

    def scheduled(self) -> str:
        size, workload = self._size, Workload(self._size)
        with scratch() as folder:
            costs_of_waiting = list(scheduling.waiting(folder, [size // 100, 10 * size]))
        ways = {"`publish_many`": exchange.run, "Due at once": scheduling.at_once}
        usual, due = self._medians({name: partial(once, way, workload) for name, way in ways.items()}).values()
        os.sync()
        with scratch() as folder:
            seconds = scheduling.lateness(folder, size // 200)
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        delays = " / ".join(f"{1000 * each:.1f}" for each in (min(seconds), cuts[49], cuts[98], max(seconds)))
        rows = [
            *costs_of_waiting,
            (f"{size:,} objects by `publish_many`", f"{rate(usual):,.0f} a second"),
            ("The same, all due at one instant", f"{rate(due):,.0f} a second, {due.rate / usual.rate:.0%} of that"),
            (f"Lateness of {len(seconds):,} lone messages: least / p50 / p99 / worst", f"{delays} ms"),
        ]
        return table(["", ""], rows)

    def console(self) -> str:
        with scratch() as folder:
            return table(["View", "First", "Worst of five more"], console.views(folder, self._size, 10 * self._size))

    def footprint(self) -> str:
        with scratch() as folder:
            return table(["", ""], [*footprint.starting(folder), *footprint.waiting(folder, 10 * self._size)])
