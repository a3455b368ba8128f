"""The first copy of `restante sync`, beside the tools that come with each database. Whole commands are timed."""

import hashlib
import os
import select
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

from bench.measure import anonymous_bytes
from bench.report import table
from tests.servers import Postgres
from tests.support import RESTANTE, Db

POSTGRES, SQLITE = "PostgreSQL", "SQLite"
_SAMPLE_SECONDS = 0.25


class Shape(NamedTuple):
    """Tables, in SQL that both kinds of database take."""

    schema: str
    selects: dict[str, tuple[int, str]]  # by table: how many rows, and their values in terms of a number `i`

    @property
    def rows(self) -> int:
        return sum(count for count, _ in self.selects.values())


def _text(size: int) -> str:
    return f"i || '{'x' * size}'"


def orders(rows: int) -> Shape:
    """The orders workload, with bigint keys."""
    tenth = rows // 10
    return Shape(
        """CREATE TABLE customers (id bigint PRIMARY KEY, name text NOT NULL, email text NOT NULL, note text NOT NULL);
        CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint NOT NULL REFERENCES customers, total int,
            note text);
        CREATE TABLE lines (id bigint PRIMARY KEY, order_id bigint NOT NULL REFERENCES orders, quantity int, note text);
        CREATE INDEX orders_customer ON orders (customer_id); CREATE INDEX lines_order ON lines (order_id);""",
        {
            "customers": (tenth, f"i, 'Customer ' || i, i || '@example.com', {_text(130)}"),
            "orders": (3 * tenth, f"i, i / 3, i % 1000, {_text(150)}"),
            "lines": (6 * tenth, f"i, i / 2, i % 10, {_text(150)}"),
        },
    )


def wide(rows: int) -> Shape:
    """10 kB a row, which does not compress. For PostgreSQL only."""
    body = "(SELECT string_agg(md5(i || '/' || j), '') FROM generate_series(1, 320) AS j)"
    return Shape("CREATE TABLE documents (id bigint PRIMARY KEY, body text);", {"documents": (rows, f"i, {body}")})


def many(tables: int, rows: int) -> Shape:
    """Each refers to an earlier one."""
    schema = "".join(
        f"CREATE TABLE t{at} (id bigint PRIMARY KEY, up bigint REFERENCES t{at // 2}, note text);"
        for at in range(tables)
    )
    return Shape(schema, {f"t{at}": (rows // tables, f"i, i, {_text(150)}") for at in range(tables)})


class Case(NamedTuple):
    label: str
    shape: Shape
    source: str = POSTGRES
    target: str = POSTGRES
    creates: bool = True
    runs: int = 0  # if not as many as the others
    verifies: bool = False  # the target has the rows already, and they are compared


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int  # the most anonymous memory of any of the command's processes


def timed(command: Sequence[object]) -> Timing:
    os.sync()
    began, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen([*map(str, command)], stdout=output, stderr=output) as run,
    ):
        ended = os.pidfd_open(run.pid)
        while not select.select([ended], [], [], _SAMPLE_SECONDS)[0]:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(run.pid)
                peak = max(peak, anonymous_bytes([process, *process.children(recursive=True)]))
        seconds = time.perf_counter() - began
        os.close(ended)
        if run.wait():
            raise RuntimeError(os.pread(output.fileno(), 4000, 0).decode())
    return Timing(seconds, peak)


def fill(url: str, shape: Shape) -> None:
    with closing(Db(url)) as db:
        db.script(shape.schema)
        for name, (count, values) in shape.selects.items():
            numbers = f"WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {count - 1})"
            db.script(f"{numbers} INSERT INTO {name} SELECT {values} FROM n")
        db.script("PRAGMA wal_checkpoint(TRUNCATE)" if db.is_sqlite else "VACUUM ANALYZE")


def summary(url: str, shape: Shape) -> object:
    """A checksum of each table, and how many keys and indexes there are. It uses none of the product's code."""
    with closing(Db(url)) as db:
        if db.is_sqlite:
            db.connection.create_function("md5", 1, lambda text: hashlib.md5(text.encode()).hexdigest())
            db.connection.create_function("number", 1, lambda digits: int(digits, 16))
            number, keys = "number({})", db.count("sqlite_master, pragma_foreign_key_list(name)")
            indexes = db.count("sqlite_master WHERE type = 'index' AND sql IS NOT NULL")
        else:
            number, keys = (
                "('x' || {})::bit(32)::bigint",
                db.count("pg_constraint WHERE contype = 'f' AND convalidated"),
            )
            indexes = db.count("pg_index WHERE indrelid >= 16384 AND NOT indisunique")
        sums = []
        for name in shape.selects:
            row = " || ',' || ".join(
                each[0] for each in db.connection.execute(f"SELECT * FROM {name} LIMIT 0").description
            )
            sums += db(f"SELECT count(*), sum({number.format(f'substr(md5({row}), 1, 8)')}) FROM {name}")
        return sums, keys, indexes


class Bench:
    """Two servers with default settings."""

    def __init__(self, servers: Sequence[Postgres], folder: Path) -> None:
        self._servers, self._folder = servers, folder

    @contextmanager
    def _database(self, kind: str, end: int) -> Iterator[str]:
        if kind == SQLITE:
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                yield f"sqlite:///{folder}/data.db"
            return
        yield (url := self._servers[end].database())
        with self._servers[end].admin() as admin:
            admin.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _contenders(self, case: Case) -> dict[str, Callable[[str, str], Sequence[object]]]:
        def sync(source: str, target: str) -> Sequence[object]:
            return [RESTANTE, "sync", source, target, "--data", self._folder / "sync", *["--create"] * case.creates]

        def dump(source: str, target: str) -> Sequence[object]:
            programs = self._servers[0].bin
            dumping = shlex.join([f"{programs}/pg_dump", *["-a"] * (not case.creates), source])
            loading = shlex.join([f"{programs}/psql", "-qX", "-v", "ON_ERROR_STOP=1", target])
            return ["bash", "-o", "pipefail", "-c", f"{dumping} | {loading}"]

        if case.verifies:
            return {"": lambda source, target: [RESTANTE, "verify", source, target]}
        if case.source == case.target == POSTGRES:
            return {"": sync, f"`pg_dump{' -a' * (not case.creates)} \\| psql`": dump}
        return {"": sync}

    def row(self, case: Case, runs: int) -> list[object]:
        """The contenders take turns, and the medians count."""
        contenders = self._contenders(case)
        timings: dict[str, list[Timing]] = {name: [] for name in contenders}
        with self._database(case.source, 0) as source:
            fill(source, case.shape)
            expected = summary(source, case.shape)
            for name, command in [*contenders.items()] * (case.runs or runs):
                with self._database(case.target, 1) as target:
                    with closing(Db(target)) as db:
                        db.script("" if case.creates else case.shape.schema)
                    if case.verifies:
                        fill(target, case.shape)
                    for server in self._servers:
                        with server.admin() as admin:
                            admin.execute("CHECKPOINT")
                    timings[name].append(timing := timed(command(source, target)))
                    print(f"  {case.label}, {name or 'Restante'}: {timing.seconds:.2f} s", file=sys.stderr, flush=True)
                    if summary(target, case.shape) != expected:
                        raise AssertionError(f"{case.label}: the copy of {name or 'Restante'} is wrong.")
        rates = {
            name: case.shape.rows / statistics.median(each.seconds for each in own) for name, own in timings.items()
        }
        own, peak = rates.pop(""), max(each.peak_bytes for each in timings[""])
        peer = [cell for name, rate in rates.items() for cell in (name, _rounded(rate), f"{own / rate:.2f}")]
        return [case.label, case.shape.rows, _rounded(own), peak / 1e6, *(peer or ["-"] * 3)]


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def cases(rows: int) -> list[Case]:
    return [
        Case("With `--create`", orders(rows)),
        Case("Into tables whose keys are on", orders(rows), creates=False),
        Case("Rows of 10 kB", wide(rows // 50)),
        Case("500 tables", many(500, rows // 4)),
        Case("Ten times the size", orders(10 * rows), runs=1),
        Case("SQLite to PostgreSQL", orders(rows), source=SQLITE),
        Case("PostgreSQL to SQLite", orders(rows), target=SQLITE),
        Case("SQLite to SQLite", orders(rows), SQLITE, SQLITE),
        Case("`verify`, between two servers", orders(rows), runs=1, verifies=True),
    ]


@contextmanager
def prepared() -> Iterator[Bench]:
    """An installed program has its bytecode, so a first run leaves that, whatever the environment says."""
    with (
        Postgres() as source,
        Postgres() as target,
        tempfile.TemporaryDirectory(prefix="restante-bench-") as folder,
        mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder),
    ):
        bench = Bench([source, target], Path(folder))
        bench.row(Case("Warming up", orders(10), source=SQLITE), 1)
        yield bench


def section(rows: int, runs: int) -> str:
    with prepared() as bench:
        results = [bench.row(case, runs) for case in cases(rows)]
    return table(["", "Rows", "A second", "Memory MB", "Peer", "A second", "Ratio"], results)
