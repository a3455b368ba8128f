"""A publisher that is suspended inside a commit, and forks beside transactions."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count

import httpx
import lmdb
import pytest

from restante import Publisher
from restante.runtime.operations.status import StatusReader
from restante.runtime.processes import heartbeat as heartbeats
from restante.runtime.scheduling.pool import SENDING, Worker
from restante.runtime.store import disk, file_locks, lmdb_file, node, opening
from restante.runtime.store.folder import Folder
from restante.topology.errors import StoreError, StoreFull
from tests.servers import free_port, wait_until
from tests.support import ROOT, Customer, app_file, into_list, restante, shop, status_of, wait_for_count

HOLDING = """
import os, signal, sys
from restante import Publisher
from restante.topology.errors import StoreFull
from tests.cluster.test_file_locks import Customer, listing

out = Publisher(listing(), "erp")
out.publish(Customer(-1))
with out._opened().node.write():
    print(flush=True)
    os.kill(os.getpid(), signal.SIGSTOP) if sys.argv[1:] else input()
"""


def listing():
    into_list(app := shop())
    return app


@contextmanager
def holding_the_lock(*suspended):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PYTHONPATH": str(ROOT)}}
    with subprocess.Popen([sys.executable, "-c", HOLDING, *suspended], **options) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_readers_answer_and_name_a_suspended_publisher(start):
    file, app = app_file(listing)
    start("run", file, "--http", port := free_port())
    headers = {"Authorization": f"Bearer {restante('token', file).strip()}"}
    with holding_the_lock("suspended") as publisher:
        named = f"process {publisher.pid} has held its write lock"
        assert named in restante("status", file, "--check", code=3) and named in restante("why", file)
        assert "Customer -1" in restante("why", file, "Customer", "--", "-1")
        restante("errors", file, "list")
        restante("check", file)
        assert named in httpx.get(f"http://127.0.0.1:{port}/api/overview", headers=headers, timeout=60).text
        assert httpx.get(f"http://127.0.0.1:{port}/ready", timeout=60).status_code == 503
    wait_for_count(app, 1)
    assert not status_of(app).problems


def test_a_holder_that_only_takes_too_long_is_named_too(monkeypatch):
    monkeypatch.setattr(file_locks, "BLOCKING_SECONDS", 0.05)
    with holding_the_lock() as publisher:
        (problem,) = status_of(listing()).problems
    assert f"process {publisher.pid}" in problem


def test_a_worker_that_waits_for_the_lock_is_not_taken_for_hung(start):
    file, app = app_file(listing)
    start("run", file)
    folder, sending = Folder(app.data_dir), Worker(SENDING, "", 0)
    heartbeat = heartbeats.Heartbeat(folder.heartbeat(sending))
    with opening.open_node(folder).write():  # or the worker might be stopped with the lock in its hands
        os.kill(pid := heartbeat.pid, signal.SIGSTOP)  # so that the publisher's message is left for it
        wait_until(lambda: file_locks.is_suspended(pid))
    with holding_the_lock():
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: heartbeat.threads()[0].deadline > time.monotonic() + 10 * heartbeats.PATIENCE)
    wait_for_count(app, 1)
    wait_until(lambda: heartbeat.threads()[0].deadline < time.monotonic() + 2 * heartbeats.PATIENCE)
    assert heartbeat.pid == pid


def forked(work):
    """The exit code of a child that does the work."""
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_children_publish_that_were_forked_while_other_threads_published_and_read():
    out, done, published = Publisher(app := listing(), "erp"), threading.Event(), []

    def publish():
        for key in count():
            published.append(out.publish(Customer(key)))
            if done.is_set():
                return

    def read():
        while not done.is_set():
            status_of(app)

    threads = [threading.Thread(target=work) for work in (publish, read)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: published)
        codes = [forked(lambda: out.publish(Customer(-1))) for _ in range(10)]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert codes == [0] * 10 and status_of(app).total("queued") == len(published) + 10


def test_a_fork_does_not_wait_for_a_thread_that_waits_for_another_process(monkeypatch):
    monkeypatch.setattr(lmdb_file, "_FORK_SECONDS", None)
    out, waiting = Publisher(app := listing(), "erp"), threading.Event()

    @contextmanager
    def noted():
        waiting.set()
        yield

    monkeypatch.setattr(file_locks.WriteLock, "waiting", noted)
    with holding_the_lock():
        (thread := threading.Thread(target=out.publish, args=[Customer(1)])).start()
        waiting.wait()
        assert forked(StatusReader(app).read) == 0
    thread.join()
    assert status_of(app).total("queued") == 2


def test_a_fork_inside_a_read_leaves_the_parents_snapshot_alone():
    out = Publisher(app := listing(), "erp")
    out.publish(Customer(1))
    store = opening.open_node(Folder(app.data_dir))

    def is_refused():
        with pytest.raises(StoreError, match="forked inside a transaction"):
            out.publish(Customer(2))

    with store.read() as txn:
        assert forked(is_refused) == 0
        assert str(os.getpid()) in store._handle.env.readers() and sum(node.OUTBOX.totals(txn).values()) == 1


@pytest.mark.parametrize(("code", "is_full"), [(errno.EDQUOT, True), (errno.EACCES, False)])
def test_a_quota_that_is_used_up_counts_as_a_full_disk(tmp_path, code, is_full):
    from_lmdb = lmdb.Error("refused")
    from_lmdb.code = code
    for error in (from_lmdb, OSError(code, "refused")):
        assert isinstance(disk.store_error(tmp_path / "node.lmdb", error), StoreFull) == is_full
