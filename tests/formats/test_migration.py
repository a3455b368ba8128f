"""The upgrade of a store: killed, raced, and beside an older process."""

import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import lmdb
import pytest

from restante.actors import wiring
from restante.runtime.ledger import replanning
from restante.runtime.ledger.transitions import APPLIED, State
from restante.runtime.messages.packing import pack_plain
from restante.runtime.operations import audit
from restante.runtime.scheduling.plan import Plan
from restante.runtime.store import local_pool, opening
from restante.runtime.store.folder import Folder
from restante.runtime.store.migrations import format_1, runner
from restante.topology.errors import StoreError
from tests.formats import story
from tests.support import ROOT

FOLDER = Folder(Path("data"))
OPENERS = {
    FOLDER.node: lambda: opening.open_node(FOLDER, durable=False),
    FOLDER.pool("crm"): lambda: opening.open_pool(FOLDER.pool("crm"), durable=False),
    FOLDER.report_store("crm"): lambda: opening.open_report_store(FOLDER.report_store("crm"), durable=False),
}
each_file = pytest.mark.parametrize("path", OPENERS, ids=["node", "pool", "desk"])


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _old_folder(_private_place, monkeypatch):
    story.unpack("exchange-sqlite")
    shutil.copytree("data", "old")
    monkeypatch.setattr(format_1, "_SLICE", 3)


def upgrade(path):
    file = OPENERS[path]()
    try:
        with file.read():
            pass
    finally:
        file.close()


def contents(path):
    with lmdb.open(str(path), subdir=False, max_dbs=64, readonly=True) as env, env.begin() as txn:
        return {name: dict(txn.cursor(env.open_db(name, txn=txn))) for name in txn.cursor().iternext(values=False)}


def upgraded_at_one_go(path):
    upgrade(path)
    whole = contents(path)
    shutil.copy("old" / path.relative_to("data"), path)
    return whole


@contextmanager
def python(code):
    command = [sys.executable, "-c", code]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": {"PYTHONPATH": str(ROOT)}}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@each_file
def test_an_upgrade_that_is_cut_short_after_each_slice_ends_the_same(path, monkeypatch):
    whole, slices = upgraded_at_one_go(path), runner.slices

    def one_slice(*arguments):
        for _ in slices(*arguments):
            raise Killed
        yield

    monkeypatch.setattr(runner, "slices", one_slice)
    for kills in count():
        with suppress(Killed):
            upgrade(path)
            break
        assert contents(path)[b"format"][b"version"] == b"2", kills  # which the old release refuses
    assert kills and contents(path) == whole
    assert whole[b"format"] == {b"version": b"2"} and not whole.keys() & set(map(str.encode, format_1.DROPPED))


def test_the_records_of_an_upgraded_folder_agree_with_each_other():
    assert audit.damage(wiring.context_of(story.exchange("sqlite:///source", "sqlite:///target"))) == []


HALTING = """
import sys
from restante.runtime.store.migrations import format_1
from tests.formats.test_migration import FOLDER, upgrade

def halting(step):
    def halted(txn, position):
        position = step(txn, position)
        print("in a slice", flush=True)
        sys.stdin.readline()
        return position
    return halted

format_1._SLICE = 3
format_1.NODE[:] = map(halting, format_1.NODE)
print("ready", flush=True)
sys.stdin.readline()
upgrade(FOLDER.node)
"""


def test_an_upgrade_goes_on_after_a_kill_inside_a_slice():
    whole = upgraded_at_one_go(FOLDER.node)
    for slices in (1, 4):
        with python(HALTING) as process:
            print("\n" * (slices - 1), file=process.stdin, flush=True)
            assert [process.stdout.readline() for _ in range(slices + 1)][-1] == "in a slice\n"
        assert b"migration" in contents(FOLDER.node)[b"format"]
    upgrade(FOLDER.node)
    assert contents(FOLDER.node) == whole


def test_of_two_processes_that_open_a_store_at_once_one_upgrades_it():
    whole = upgraded_at_one_go(FOLDER.node)
    with python(HALTING) as one, python(HALTING) as other:
        assert one.stdout.readline() == other.stdout.readline() == "ready\n"
        for process in (one, other):
            process.stdin.close()
        assert sorted(bool(process.stdout.read()) for process in (one, other)) == [False, True]
        assert one.wait() == other.wait() == 0
    assert contents(FOLDER.node) == whole


@pytest.mark.parametrize("doing", ["None", "env.begin(write=True)"])
def test_a_store_that_an_older_process_has_open_is_left_alone(doing, monkeypatch):
    monkeypatch.setattr(runner, "LEAVING_SECONDS", 0)
    before = contents(FOLDER.node)
    with python(f"import lmdb; env = lmdb.open('{FOLDER.node}', subdir=False); txn = {doing}; input('\\n')") as older:
        older.stdout.readline()
        with pytest.raises(StoreError, match=f"process {older.pid} has it open"):
            upgrade(FOLDER.node)
        assert contents(FOLDER.node) == before
    upgrade(FOLDER.node)
    assert contents(FOLDER.node)[b"format"] == {b"version": b"2"}


def test_the_upgrade_notes_the_scope_of_each_class_that_has_objects():
    file = OPENERS[FOLDER.pool("crm")]()
    with file.read() as txn:
        summary = local_pool.read_summary(txn)
    file.close()
    plan = Plan(1, {"Order": SimpleNamespace(per_source=True), "Customer": SimpleNamespace(per_source=False)}, [], None)
    assert list(replanning.rescoped(plan, summary)) == ["Order"]


def test_a_delete_in_the_journal_is_no_sign_that_a_tables_keys_were_kept():
    file = opening.open_pool(Path("pool.lmdb").absolute(), durable=False)
    applied = [int(state == APPLIED) for state in State]
    old = {"counts": {"Kept": applied, "Unkept": applied}, "paused_until": 0, "next_call_at": 0}
    with file.write() as txn:
        local_pool.META.put(txn, "summary", old)
        local_pool.JOURNAL.put(txn, 1, pack_plain([("present", [("Kept", 1), ("Unkept", 2)], [(), None])]))
        format_1._update_summary(txn, None)
        assert local_pool.read_summary(txn).unrecorded == {"Unkept": True}
    file.close()
