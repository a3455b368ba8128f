"""What containers do to a data folder: limits on address space, namespaces of their own, and other mounts."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from restante import Delivery, Publisher, Topology
from tests.support import RESTANTE, ROOT, app_file, status_of, wait_for_count

OWN_PIDS = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
PRELUDE = f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n"
PUBLISH = """
from app import app
from restante import Publisher
from tests.cluster.test_containers import Page
with Publisher(app, "erp") as out:
    out.publish_many(Page(n, "x" * int(sys.argv[2])) for n in range(int(sys.argv[1])))
"""
TAKING_IDS = """
import os
from app import app
from restante import Publisher
from tests.cluster.test_containers import Page
with open("/proc/sys/kernel/ns_last_pid", "w") as last:
    last.write("9")
for _ in range(4):  # those that a cluster's first workers get
    if os.fork():
        break
    (out := Publisher(app, "erp")).publish(Page(os.getpid(), ""))
else:
    print(flush=True)
sys.stdin.read()
"""
OUTGROWING = """
import os, resource
from pathlib import Path
from restante.runtime.store import instants, opening, rewriting
from restante.runtime.store.folder import Folder
from restante.runtime.store.local_pool import REPORTS
folder = Folder(Path("data")).prepare()
def grow(file, megabytes, times=1):
    for _ in range(times):
        with file.write() as txn:
            for _ in range(megabytes):
                REPORTS.put(txn, REPORTS.count(txn), bytes(2**20))
def count(file):
    with file.read() as txn:
        return REPORTS.count(txn)
files = [opening.open_report_store(folder.report_store(str(n))) for n in range(40)]
grow(files[0], 1)
resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20, 400 * 2**20))
files[0].close()
for file in files:
    grow(file, 0)
with instants.snapshots(folder) as snapshots:
    print(len(snapshots))
grow(files[0], 20, times=3)
if not os.fork():
    grow(files[1], 10)
    os._exit(0)
count(files[1])
os.wait()
print(count(files[0]), count(files[1]), rewriting.rewrite(files[0]).after // 2**20)
for megabytes, times in ((50, 1), (20, 20)):
    try:
        grow(files[0], megabytes, times)
    except Exception as error:
        print(error)
print(count(files[1]))
"""


@dataclass
class Page:
    id: int
    text: str


def fan(receivers):
    app = Topology("fan", data_dir=Path("data").absolute())
    app.message(key="id")(Page)
    source = app.source("erp")
    for number in range(receivers):
        receiver = app.receiver(f"r{number}", delivery=Delivery.AT_LEAST_ONCE, workers=1)
        receiver.handler(Page)(lambda page, ctx: None)
        app.route(source, receiver)
    return app


def run(*command, code=0):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120)
    assert done.returncode == code and "backup" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def python(script):
    return sys.executable, "-c", PRELUDE + script


@pytest.fixture
def _namespaces():
    if sys.platform != "linux" or subprocess.run([*OWN_PIDS, "true"], capture_output=True).returncode:
        pytest.skip("This user cannot make namespaces.")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
class TestUnderALimitOnAddressSpace:
    def test_many_receivers_run_and_are_backed_up(self):
        file, app = app_file(fan, 6)
        limited = ("sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh")
        run(*limited, *python(PUBLISH), 200, 50_000)
        run(*limited, RESTANTE, "run", file, "--drain")
        assert "r5" in run(*limited, RESTANTE, "status", file) and status_of(app).total("applied") == 6 * 200
        assert "13 files" in run(*limited, RESTANTE, "backup", file, "copy")

    def test_maps_grow_with_their_files_until_the_limit_is_named(self):
        snapshots, counts, too_large, too_long, other = run(*python(OUTGROWING)).splitlines()
        assert (snapshots, counts, other) == ("40", "61 10 61", "10")
        assert "in one transaction" in too_large and "cannot be mapped" in too_long
        assert all("419,430,400 bytes of address space" in text for text in (too_large, too_long))


@pytest.mark.usefixtures("_namespaces")
def test_of_two_processes_with_one_id_the_newcomer_is_told_why_and_the_other_goes_on(start):
    file, app = app_file(fan, 1)
    start("run", file, prefix=OWN_PIDS)
    refusal = run(*OWN_PIDS, *python(PUBLISH), 1, 1, code=1)
    assert "the same process id, 1," in refusal and "shareProcessNamespace" in refusal
    assert "the same process id, 1," in run(*OWN_PIDS, RESTANTE, "status", file, code=1)
    with_another_id = (*OWN_PIDS, "sh", "-c", 'echo 999 >/proc/sys/kernel/ns_last_pid; "$@"; exit $?', "sh")
    run(*with_another_id, *python(PUBLISH), 3, 1)
    wait_for_count(app, 3)
    run(*with_another_id, RESTANTE, "status", file, "--check")
    assert status_of(app).total("applied") == 3


@pytest.mark.usefixtures("_namespaces")
def test_workers_whose_ids_are_taken_go_on_under_others():
    file, _ = app_file(fan, 1)
    with subprocess.Popen([*OWN_PIDS, *python(TAKING_IDS)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        printed = run(*OWN_PIDS, RESTANTE, "run", file, "--drain")
    assert "the same process id" in printed and "Applied 4 messages" in printed


@pytest.mark.usefixtures("_namespaces")
def test_a_process_keeps_its_id_while_its_handle_is_closed():
    app_file(fan, 1)
    script = """
from app import app
from restante.actors.wiring import prepared_context
(context := prepared_context(app)).node.close()
print(flush=True)
sys.stdin.read()
context.node.sizes()
"""
    with subprocess.Popen([*OWN_PIDS, *python(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert "the same process id" in run(*OWN_PIDS, *python(PUBLISH), 1, 1, code=1)
    assert first.returncode == 0


@pytest.mark.usefixtures("_namespaces")
@pytest.mark.parametrize("command", ["status", "run"])
def test_a_volume_that_is_read_only_is_named(command):
    file, app = app_file(fan, 1)
    Publisher(app, "erp").close()
    read_only = ("unshare", "--mount", "sh", "-c", 'mount --bind -o ro data data && exec "$@"', "sh")
    refusal = run(*read_only, RESTANTE, command, file, code=1)
    assert "Mount the volume writable" in refusal and "Traceback" not in refusal
