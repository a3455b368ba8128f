"""`restante backup` and `restante restore`, on stores that no cluster runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import typer
from typer.testing import CliRunner

from restante import Publisher
from restante.actors import launcher, wiring
from restante.cli import apps, backups
from restante.runtime.operations import restoring
from restante.runtime.store import file_locks, instants, local_pool, node, opening, schedule_restores
from restante.runtime.store.folder import Folder
from restante.topology.errors import RestanteError, StoreError, UsageError
from tests.support import Customer, into_list, shop

OWNER = restoring.owner


def listed_shop(name="shop"):
    into_list(app := shop())
    app.name = name
    return app


@pytest.fixture(autouse=True)
def app(monkeypatch):
    """A data folder with one message in its outbox, and a mark in its pool."""
    app = listed_shop()
    monkeypatch.setattr(apps, "load", lambda spec, node: app if spec == "app.py" else listed_shop("other"))
    monkeypatch.setattr(restoring, "owner", lambda folder: None)  # which takes a process
    wiring.prepare(wiring.prepared_context(app))
    advance(app)
    return app


def command(*arguments):
    cli = typer.Typer()
    for each in backups.COMMANDS:
        cli.command()(each)
    return CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout


def advance(app):
    with Publisher(app, "erp") as out:
        out.publish(Customer(1, "first@example.com"))
    with wiring.context_of(app).pool("warehouse").write() as txn:
        local_pool.META.put(txn, "mark", local_pool.META.get(txn, "mark", 0) + 1)


def state(path="data"):
    folder = Folder(Path(path))
    with opening.open_node(folder).read() as txn, opening.open_pool(folder.pool("warehouse")).read() as pool:
        return sum(node.OUTBOX.totals(txn).values()), local_pool.META.get(pool, "mark")


def state_aside():
    (aside,) = (path for path in Path("data/store").glob("replaced-*"))
    shutil.rmtree("aside", ignore_errors=True)
    return state(shutil.copytree(aside, Path("aside/store")).parent)


def test_a_restore_brings_back_the_backup_and_keeps_what_was_there(app):
    (dropped := Path("data/files", "a" * 32)).parent.mkdir()
    dropped.write_text("rows")
    manifest = json.loads(command("backup", "app.py", "copy", "--json"))
    found = {str(path.relative_to("copy")) for path in Path("copy").rglob("*") if path.is_file()}
    assert found == {*manifest["files"], "manifest.json"} and len(found) == 5
    assert not any(path.stat().st_mode & 0o077 for path in [Path("copy"), *Path("copy").rglob("*")])
    advance(app)
    dropped.unlink()
    with pytest.raises(UsageError, match="add --yes"):
        command("restore", "app.py", "copy")
    with Publisher(app, "erp") as out:
        printed = command("restore", "app.py", "copy", "--yes")
        with pytest.raises(StoreError, match="removed or replaced"):
            out.publish(Customer(2))
    assert (state(), state_aside(), dropped.read_text()) == ((1, 1), (2, 2), "rows")
    assert "store/replaced-" in printed and "warehouse does not halt" in printed
    with (store := wiring.context_of(app).node).read() as txn:
        assert schedule_restores.is_copy(txn, store.path)


def test_overdue_messages_wait_even_if_the_backup_is_from_before_the_first_start(app):
    shutil.rmtree("data")
    with Publisher(app, "erp") as out:
        out.publish(Customer(1), after=timedelta(hours=1))
    command("backup", "app.py", "copy")
    command("restore", "app.py", "copy", "--yes")
    schedule_restores.notice(store := wiring.context_of(app).node, time.time() + 7200)
    with store.read() as txn:
        assert schedule_restores.may_have_fired(txn, [("erp", "Customer")])


@pytest.mark.parametrize("harm", ["gone", "garbage"])
def test_a_restore_needs_nothing_of_the_present_stores(monkeypatch, harm):
    command("backup", "app.py", "copy")
    monkeypatch.setattr(restoring, "owner", OWNER)
    for path in Path("data/store").glob("*.lmdb"):
        path.write_bytes(b"x" * 10_000)
    if harm == "gone":
        shutil.rmtree("data")
    restored = json.loads(command("restore", "app.py", "copy", "--json", *["--yes"] * (harm != "gone")))
    assert state() == (1, 1) and (restored["replaced"] is None) == (harm == "gone")


def edit_manifest(**changes):
    path = Path("copy/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip(path, text):
    Path(path).write_bytes(Path(path).read_bytes().replace(text, text.upper()))


@pytest.mark.parametrize(
    ("harm", "refusal"),
    [
        (lambda: os.unlink("copy/manifest.json"), "no backup, or one that was interrupted"),
        (lambda: os.truncate("copy/manifest.json", 50), "manifest.json cannot be read"),
        (lambda: os.unlink("copy/store/node.lmdb"), "store/node.lmdb cannot be read"),
        (lambda: flip("copy/store/node.lmdb", b"first@"), "store/node.lmdb is not as it was written"),
        (lambda: edit_manifest(format=2), "has format 2"),
        (lambda: edit_manifest(topology="other"), "backup of the topology 'other', not of the topology 'shop'"),
        (lambda: edit_manifest(node="hq"), "backup of node 'hq' of"),
        (
            lambda: edit_manifest(files={name: {"size": 0, "sha256": ""} for name in ("store/node.lmdb", "../x")}),
            "does not list",
        ),
    ],
)
def test_a_backup_that_is_not_whole_or_not_ours_changes_nothing(app, harm, refusal):
    command("backup", "app.py", "copy")
    advance(app)
    harm()
    with pytest.raises(RestanteError, match=refusal):
        command("restore", "app.py", "copy", "--yes")
    assert state() == (2, 2)


def test_a_restore_is_refused_under_a_cluster_and_into_anothers_folder(app, monkeypatch):
    command("backup", "app.py", "copy")
    monkeypatch.setattr(launcher, "_LOCK_SECONDS", 0)
    with open(Folder(app.data_dir).try_lock()), pytest.raises(RestanteError, match="already running"):
        command("restore", "app.py", "copy", "--yes")
    with pytest.raises(UsageError, match="not of a sync"):
        command("restore", "data", "copy", "--yes")
    monkeypatch.setattr(restoring, "owner", OWNER)
    edit_manifest(topology="other")
    with pytest.raises(UsageError, match="belongs to the topology 'shop'"):
        command("restore", "other.py", "copy", "--yes")


class Killed(BaseException):
    pass


def test_a_restore_that_is_cut_off_at_any_step_never_lets_a_mix_run(app):
    command("backup", "app.py", "copy")
    advance(app)
    shutil.copytree("data", "before")
    seen, replace = set(), Path.replace
    for step in count():
        shutil.rmtree("data")
        shutil.copytree("before", "data")
        steps = count(step, -1)

        def cut_off(path, to, steps=steps):
            replace(path, to)
            if not next(steps):
                raise Killed

        try:
            with mock.patch.object(Path, "replace", cut_off):
                command("restore", "app.py", "copy", "--yes")
            break
        except Killed:
            seen.add(step)
        for file in opening.open_all(Folder(app.data_dir)):
            with pytest.raises(StoreError, match="was interrupted"):
                file.sizes()
        with pytest.raises(StoreError, match="was interrupted"):
            Publisher(app, "erp")
        command("restore", "app.py", "copy")
        assert (state(), state_aside()) == ((1, 1), (2, 2))
    assert len(seen) > 10


def test_a_backup_takes_only_a_folder_of_its_own():
    Path("taken").mkdir()
    Path("taken/notes").touch()
    Path("link").symlink_to("data/store")
    for place, refusal in (("taken", "not empty"), ("link/copy", "own files"), ("taken/notes", "No backup can be")):
        with pytest.raises(UsageError, match=refusal):
            command("backup", "app.py", place)
    assert os.listdir("taken") == ["notes"]


def test_a_damaged_store_gives_no_backup():
    flip("data/store/node.lmdb", b"first@")
    with pytest.raises(StoreError, match=r"No backup was made.\nA stored Customer from"):
        command("backup", "app.py", "copy")
    assert not os.listdir("copy")


def test_snapshots_are_of_one_instant_though_writers_nest_their_locks_either_way(app, monkeypatch):
    monkeypatch.setattr(instants, "_PATIENCE_SECONDS", 0.02)
    context, is_over = wiring.context_of(app), threading.Event()
    files = [context.node, context.pool("warehouse")]

    def count_in_both():
        for turn in count(1):
            outer, inner = files[:: 1 if turn % 2 else -1]
            with outer.write() as first, inner.write() as second:
                for txn in (first, second):
                    node.META.put(txn, "turn", turn)
            if is_over.wait(0.001):
                return

    turns = set()
    with ThreadPoolExecutor(1) as writer:
        counting = writer.submit(count_in_both)
        try:
            while len(turns) < 20 and not counting.done():
                with instants.snapshots(context.folder) as snapshots:
                    (turn,) = {node.META.get(txn, "turn") for txn, _ in snapshots if "meta" in txn.dbs}
                turns.add(turn)
        finally:
            is_over.set()
        counting.result()


def test_a_backup_names_a_writer_that_is_stuck(monkeypatch):
    monkeypatch.setattr(file_locks, "BLOCKING_SECONDS", 0.1)
    script = (
        "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX, 1); print(flush=True); input()"
    )
    holding = [sys.executable, "-c", script, "data/store/node.lmdb-writer"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(StoreError, match=f"process {holder.pid} has held its write lock"):
            command("backup", "app.py", "copy")
        holder.send_signal(signal.SIGKILL)
