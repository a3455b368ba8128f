"""Runs the 40-branch example again and again on a busy machine.

It fails unless each run ends right, and each start of its cluster forks exactly one process for each worker.
"""

import argparse
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench.load import busy_loops
from restante.runtime.scheduling.layout import Layout
from tests.births import ROLES, Births
from tests.support import ROOT

LATE_BRANCH = "west-40"  # opens between the example's two starts
ATTEND = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.births import Births
Births(Path(__file__).parent).attend()
"""


def run_once(folder: Path) -> int:
    """Returns how many workers the second start had."""
    junk = shutil.ignore_patterns(".restante", "databases", "__pycache__")
    example = shutil.copytree(ROOT / "examples" / "branches", folder / "branches", ignore=junk)
    (app_file := example / "app.py").write_text(app_file.read_text() + ATTEND)
    done = subprocess.run([sys.executable, "demo.py"], cwd=example, capture_output=True, text=True)
    if done.returncode or "Traceback" in done.stderr or "8,100 sales are booked once" not in done.stdout:
        raise AssertionError(f"The example ended with exit code {done.returncode}:\n{done.stdout}{done.stderr}")
    workers = Layout(runpy.run_path(str(app_file))["app"]).workers
    starts = Counter({str(worker): 1 if worker.owner == LATE_BRANCH else 2 for worker in workers})
    born = Counter(dict.fromkeys(ROLES, 2) | {"worker": starts.total()})
    births = Births(example)
    if births.doubled() or births.starts() != starts or births.born() != born:
        extra = births.born() - born, births.starts() - starts
        raise AssertionError(f"Not one process for each worker; there were these too many: {extra}\n{done.stderr}")
    return len(workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--loops", type=int, default=20, help="busy loops beside it")
    options = parser.parse_args()
    with busy_loops(options.loops):
        for number in range(1, options.runs + 1):
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as name:
                workers = run_once(Path(name))
            seconds = time.monotonic() - began
            print(
                f"Run {number} ended right in {seconds:.0f} s, with one process for each of {workers} workers.",
                flush=True,
            )


if __name__ == "__main__":
    main()
