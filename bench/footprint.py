"""What Restante costs apart from moving messages: starting, idling, and holding a large backlog."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from bench import orders
from bench.app import build
from bench.measure import anonymous_bytes
from bench.orders import Customer, Line, Workload
from restante import Publisher
from tests.servers import wait_until
from tests.support import RESTANTE, ROOT, Run, app_file, status_of, wait_for_count

Figures = Iterator[tuple[str, str]]
_IDLE_SECONDS = 20


def _seconds(*command: Any, runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return sorted(times)[runs // 2]


def _example(folder: Path, name: str) -> Path:
    return shutil.copytree(ROOT / "examples" / name, folder / name, ignore=shutil.ignore_patterns("*.db*", ".restante"))


def idle(run: Run) -> str:
    processes = [psutil.Process(run.process.pid), *run.descendants()]

    def cpu() -> float:
        return (
            sum(
                int(Path(f"/proc/{each.pid}/task/{one.id}/schedstat").read_text().split()[0])
                for each in processes
                for one in each.threads()
            )
            / 1e9
        )

    time.sleep(6)
    before = cpu()
    time.sleep(_IDLE_SECONDS)
    share = (cpu() - before) / _IDLE_SECONDS
    size = sum(each.memory_full_info().pss for each in processes)
    return f"{share:.1%} of a core, {size / 1e6:,.0f} MB (PSS), {len(processes)} processes"


def starting(folder: Path) -> Figures:
    yield "`restante --help`", f"{_seconds(RESTANTE, '--help'):.2f} s"
    yield "Importing `Publisher`", f"{_seconds(sys.executable, '-c', 'from restante import Publisher'):.2f} s"
    shop = _example(folder, "shop") / "shop.py"
    yield "The shop example", f"{_seconds(sys.executable, shop):.1f} s"
    with Run("run", shop) as run:
        yield "Its cluster, idle", idle(run)
    branches = _example(folder, "branches")
    subprocess.run([sys.executable, "-c", "import demo; demo.set_up()"], cwd=branches, check=True)
    began = time.perf_counter()
    with Run("run", branches / "app.py") as run:
        yield "Starting 40 branches", f"{time.perf_counter() - began:.1f} s"
        yield "That cluster, idle", idle(run)


def waiting(folder: Path, count: int) -> Figures:
    orders.create(url := f"sqlite:///{folder}/target.db")
    file, app = app_file(build, str(folder), url, (), (), name=str(folder / "waiting_app.py"))
    workload, db, peak, size = Workload(), orders.connect(url), 0, count // 3

    def watched(run: Run, condition: Any) -> None:
        def look() -> Any:
            nonlocal peak
            peak = max(peak, anonymous_bytes(run.descendants()))
            return condition()

        wait_until(look, 600, every=0.02)

    def rate(run: Run, out: Publisher, first: int) -> float:
        customers = [workload.make(Customer, number) for number in range(first, first + size)]
        began = time.perf_counter()
        out.publish_many(customers)
        watched(run, lambda: orders.landed(db, ["customers"]) == first + size)
        return size / (time.perf_counter() - began)

    with Run("run", file) as run, Publisher(app, "shop") as out:
        usual = rate(run, out, 0)
        out.publish_many(workload.make(Line, number) for number in range(count))
        watched(run, lambda: status_of(app).total("waiting") == count)
        run.restart()
        beside = rate(run, out, size)
        wait_for_count(app, 2 * size)
        yield (
            f"Other messages' rate beside {count:,} waiting children, after a restart",
            f"{beside / usual:.0%} of the usual",
        )
        for command in (["status"], ["why"], ["why", "Line", workload.key("L", count // 2)]):
            yield (
                f"`restante {' '.join(command[:1])}`{' for one object' * (len(command) > 1)} then",
                f"{_seconds(RESTANTE, command[0], file, *command[1:]):.2f} s",
            )
        watched(run, lambda: True)
        yield "The most anonymous memory of any process meanwhile", f"{peak / 1e6:.0f} MB"
