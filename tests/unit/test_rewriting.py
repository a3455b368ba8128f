"""A store's file is replaced by a fresh one while it is in use."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from restante import Publisher
from restante.actors import wiring
from restante.runtime.publishing import sql_outbox
from restante.runtime.store import copying, disk, node, opening, schedule_restores
from restante.runtime.store.local_pool import REPORTS
from restante.runtime.store.rewriting import rewrite
from restante.topology.errors import StoreError, StoreFull
from tests.support import Customer, into_list, shop

PRELUDE = """
import os, sys
from pathlib import Path
from restante.runtime.store import opening, rewriting
from restante.runtime.store.local_pool import REPORTS
file = opening.open_report_store(Path("reports"))
"""
COUNTING = """
for _ in range(300):
    with file.write() as txn:
        REPORTS.put(txn, "count", count := REPORTS.get(txn, "count", 0) + 1)
    if sys.argv[1] == "reopens":
        file.close()
    with file.read() as txn:
        assert REPORTS.get(txn, "count") >= count
"""
# Each line of input is the number of the file operation before which a child that rewrites is killed.
KILLED = """
def kill_at(step):
    steps = iter(range(step, -1, -1))
    events = ("open", "os.rename", "os.remove", "fcntl.flock")
    sys.addaudithook(lambda event, _: event in events and not next(steps) and os._exit(9))
for line in sys.stdin:
    if not os.fork():
        with file.write():
            kill_at(int(line))
        rewriting.rewrite(file)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def file():
    return opening.open_report_store(Path("reports"))


def put(file, **records):
    with file.write() as txn:
        for key, value in records.items():
            REPORTS.put(txn, key, value)


def get(file, key):
    with file.read() as txn:
        return REPORTS.get(txn, key)


def python(script, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script, *arguments], text=True, **options)


def leftovers():
    return [path.name for path in Path().glob("*-new")]


def test_no_byte_of_a_deleted_record_remains_and_every_table_is_kept(file, monkeypatch):
    monkeypatch.setattr(copying, "_SLICE_BYTES", 50_000)
    kept = {f"{n}-kept": "k" * (n * 7 % 6000) for n in range(1000)}
    gone = {f"{n}-SECRET": "SECRET" * (n * 7 % 2000) for n in range(1000)}
    put(file, **kept, **gone)
    with file.write() as txn:
        txn.raw.put(b"key", b"value", db=txn.env.open_db(b"of a later release", txn=txn.raw))
    put(file, **dict.fromkeys(gone))
    sizes, size = file.sizes(), file.path.stat().st_size
    assert b"SECRET" in file.path.read_bytes()
    assert rewrite(file) == (size, file.path.stat().st_size)
    assert file.sizes().allocated < 1.1 * sizes.live < sizes.allocated
    put(file, later=1)
    assert b"SECRET" not in file.path.read_bytes() and not file.path.stat().st_mode & 0o077
    with file.read() as txn:
        assert dict(REPORTS.items(txn)) == kept | {"later": 1}
        assert txn.raw.get(b"key", db=txn.env.open_db(b"of a later release", txn=txn.raw)) == b"value"


def test_a_reader_keeps_its_snapshot_and_the_old_file_closes_after_it(file):
    put(file, key="old")
    with file.read() as txn, ThreadPoolExecutor(1) as other:
        old = txn.env
        other.submit(rewrite, file).result()
        put(file, key="new")
        assert (REPORTS.get(txn, "key"), get(file, "key")) == ("old", "new")
    assert opening.open_report_store(file.path) is file
    with pytest.raises(Exception, match="closed"):
        old.info()


def test_processes_that_write_and_open_meanwhile_lose_nothing(file):
    writers, rewrites = [python(COUNTING, way) for way in ("stays", "reopens")], 0
    while any(writer.poll() is None for writer in writers):
        rewrite(file)
        rewrites += 0 < (get(file, "count") or 0) < 600
    assert [writer.returncode for writer in writers] == [0, 0] and get(file, "count") == 600 and rewrites > 1


def test_a_kill_at_any_step_loses_nothing_and_leaves_nothing_behind(file):
    put(file, step=-1)
    with python(KILLED, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rewriter:
        for step in range(200):
            with file.read() as snapshot:
                print(step, file=rewriter.stdin, flush=True)
                code = int(rewriter.stdout.readline())
                assert get(file, "step") == REPORTS.get(snapshot, "step") == step - 1
            for value in range(step % 2, -1, -1):  # a lock file that is not the file's own has the wrong count
                put(file, step=step - value)
            if not code:
                break
    assert step > 20 and not code and not leftovers()


def test_the_next_writer_removes_what_a_killed_rewrite_has_left(file):
    Path("reports-new").write_bytes(b"SECRET")
    put(file, key=1)
    assert not leftovers()


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_changes_nothing(file, monkeypatch, is_foreseen):
    put(file, key=1)
    inode = file.path.stat().st_ino

    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(*((disk, "spare_bytes", lambda *_: 10) if is_foreseen else (disk, "write_private", full)))
    with pytest.raises(StoreFull):
        rewrite(file)
    assert (file.path.stat().st_ino, get(file, "key"), leftovers()) == (inode, 1, [])


def test_a_rewrite_is_not_taken_for_a_copy_and_a_copy_of_it_still_is():
    into_list(app := shop())
    wiring.prepare(context := wiring.prepared_context(app))
    identity, path = sql_outbox.identity_of(context.folder), context.node.path
    with Publisher(app, "erp") as out:
        for key in range(2):
            rewrite(context.node)
            out.publish(Customer(key))
        with context.node.read() as txn:
            assert sum(node.OUTBOX.totals(txn).values()) == 2 and not schedule_restores.is_copy(txn, path)
        assert sql_outbox.identity_of(context.folder) == identity
        Path(shutil.copy(path, "copy")).replace(path)
        with pytest.raises(StoreError, match="removed or replaced"):
            out.publish(Customer(3))
    with opening.open_node(context.folder).read() as txn:
        assert schedule_restores.is_copy(txn, path) and sql_outbox.identity_of(context.folder) != identity
