"""`source.files()`: each row once, only from complete files, and a bad row or file alone."""

import os
import random
import shutil
import sys
import time
from dataclasses import make_dataclass, replace
from decimal import Decimal
from pathlib import Path

import pytest

from restante import RestanteError, Topology
from restante.runtime.files import tables
from restante.runtime.operations.status import StatusReader
from restante.runtime.store.outbox import Outbox
from restante.topology.errors import StoreFull
from tests.drop_folders import append, drop, ids, problems, touch, watching
from tests.support import Customer, app_file, into_list, restante


def restart(run):
    (worker,) = run._context.layout.formation("erp").workers
    run._exchange.restart(worker)
    return worker


def test_files_are_read_once_and_oldest_first(watch):
    run, seen = watch()
    drop("a.csv", 3), drop("b.jsonl", text='{"id": 1}\n{"id": 2}\n'), drop("empty.csv", text="")
    os.utime("drop/b.jsonl", (1, 1))
    run.drain()
    os.utime("drop/a.csv")
    restart(run)
    run.drain()
    assert ids(seen) == [1, 2, 3] and not list(run._context.app.data_dir.glob("files/*"))


@pytest.mark.parametrize("seed", range(5))
def test_each_row_comes_once_through_kills_and_failed_commits(watch, monkeypatch, seed):
    luck, (run, seen) = random.Random(seed), watch(settle=0)
    monkeypatch.setattr(tables, "MAX_MESSAGES", 4)
    store = Outbox.append

    def append_or_fail(*arguments):
        if luck.random() < 0.2:
            raise StoreFull("The store is full.")
        return store(*arguments)

    monkeypatch.setattr(Outbox, "append", append_or_fail)
    for first in (0, 20, 40):
        drop(f"{first:02}.csv", *("x" if id % 9 == 0 else id for id in range(first, first + 20)))
    worker = restart(run)
    for _ in range(150):
        run._exchange.now += 1
        run._exchange.step(worker)
        if luck.random() < 0.1:
            restart(run)
    run.drain()
    assert ids(seen) == [id for id in range(60) if id % 9] and len(run.failures()) == 7


def begin_a_long_file(run):
    drop("a.csv", *range(5000))
    worker = restart(run)
    while not StatusReader(run._context.app).read().total("queued"):
        run._exchange.step(worker)


def test_a_file_that_is_replaced_while_it_is_read_is_finished_first(watch):
    run, seen = watch(settle=0)
    begin_a_long_file(run)
    drop("a.csv", -1)
    restart(run)
    run.drain()
    assert ids(seen) == [*range(5000), -1]


@pytest.mark.parametrize("is_file_gone", [False, True])
def test_a_restored_store_needs_the_file_again(watch, is_file_gone):
    run, seen = watch(settle=0)
    begin_a_long_file(run)
    shutil.rmtree(run._context.app.data_dir / "files")
    restart(run)
    if is_file_gone:
        os.remove("drop/a.csv")
        with pytest.raises(RestanteError, match=r"4,096 of the 5,000 rows of .*a.csv were read.*--accept"):
            run.drain()
    else:
        run.drain()
        assert ids(seen) == list(range(5000))


def test_a_file_is_left_alone_while_it_grows_or_has_a_temporary_name(watch):
    run, seen = watch(settle=5)
    for name in ("a.csv", "b.csv.part", ".c.csv", "~$d.csv"):
        drop(name, len(name))
    for id in (6, 7):
        run.advance(4)
        append("a.csv", f"{id},\n")
    append("a.csv", "8,half")
    run.advance(25)
    assert not seen
    append("a.csv", "@example.com\n")
    run.advance(10)
    assert ids(seen) == [5, 6, 7, 8] and seen[-1].email == "half@example.com"


@pytest.mark.parametrize("restarts", [False, True])
def test_a_file_that_stalls_keeps_its_turn(watch, restarts):
    run, seen = watch(settle=None)
    drop("a.csv", text="id,email\n1,half")
    run.advance(2)
    drop("b.csv", 2), touch("b.csv", 1)
    run.advance(14)
    append("a.csv", "\n"), touch("a.csv", 2)
    if restarts:
        restart(run)
    run.advance(10)
    assert ids(seen) == [1, 2] and not problems(run)


def test_a_file_that_keeps_growing_is_shown_and_is_late_once_it_has_been_overtaken(watch):
    run, seen = watch(settle=None)
    drop("a.csv", 1), drop("b.csv", 2), touch("b.csv", 1)
    for _ in range(35):
        run.advance(2)
        append("a.csv", "1,again\n")
    run.advance(2)
    assert ids(seen) == [2] and "a.csv is not read, since it keeps changing" in problems(run)
    touch("a.csv", 2), restart(run)
    run.advance(10)
    assert ids(seen) == [2] and "a.csv is not read: its turn came before" in problems(run)


def test_by_default_a_file_that_stops_in_a_line_is_held_until_that_ends(watch):
    run, seen = watch(settle=None)
    drop("a.csv", text="id,email\n1,\n2,half")
    run.advance(40)
    assert not seen and "a.csv is not read: its last line has no line end" in problems(run)
    append("a.csv", "@example.com\n")
    run.advance(10)
    assert seen == [Customer(1), Customer(2, "half@example.com")] and not problems(run)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows who has a file open")
def test_a_file_that_is_open_for_writing_waits_and_holds_up_no_other(watch):
    run, seen = watch(settle=1)
    drop("a.csv", 1), drop("b.csv", 2)
    with Path("drop/a.csv").open("a"):
        run.advance(65)
        assert ids(seen) == [2] and f"process {os.getpid()} has it open" in problems(run)
    run.advance(2)
    assert ids(seen) == [2] and "its turn came before" in problems(run)
    touch("a.csv")
    run.advance(3)
    assert ids(seen) == [2, 1] and not problems(run)


def test_a_marker_says_when_a_file_is_complete(watch):
    run, seen = watch(marker=".done", settle=1)
    drop("a.csv", 1), drop("a.csv.done", text="ok")
    os.utime("drop/a.csv.done", (1, 1))
    run.advance(65)
    assert not seen and "a.csv.done is missing, or older" in problems(run)
    os.utime("drop/a.csv.done")
    run.advance(2)
    assert ids(seen) == [1] and not problems(run)


def test_an_append_gives_the_new_rows_and_a_replacement_all(watch):
    run, seen = watch()
    drop("a.csv", text="id,email\n1,a")
    for change in (lambda: append("a.csv", "\n2,b\n"), lambda: append("a.csv", "3,c\n"), lambda: drop("a.csv", 1, 4)):
        run.drain()
        change()
    run.drain()
    assert ids(seen) == [1, 2, 3, 1, 4] and not run.failures()


def test_a_row_that_was_read_before_its_end_came_is_reported(watch):
    run, seen = watch()
    drop("a.csv", text="id,email\n1,half")
    run.drain()
    append("a.csv", "@example.com\n2,b\n")
    run.drain()
    assert "line 2: The file grew" in run.failures()[0].error
    run.retry()
    run.drain()
    assert [each.email for each in seen] == ["half", "b", "half@example.com"]


@pytest.mark.parametrize(("repeats", "applied"), [(None, [1, 2]), ("skip", [1, 2]), ("read", [1, 1, 2, 1])])
def test_the_same_content_under_another_name(watch, repeats, applied):
    run, seen = watch(repeats=repeats)
    for name, id in (("a.csv", 1), ("b.csv", 1), ("c.csv", 2), ("d.csv", 1)):
        drop(name, id)
        run.advance(2)
    assert ids(seen) == applied
    assert ("d.csv is not read: it equals" in problems(run)) == (repeats is None)


def test_a_bad_row_fails_alone_and_never_overwrites_a_later_one(watch):
    run, seen = watch()
    drop("a.csv", text='ID;Email\n1;a\n2,000;old\n2;new\n3;"x" y\n4,000;d\n')
    drop("b.jsonl", text='{"id": 5}\n{"id": 6\n{"id": 7}\n')
    run.drain()
    failures = sorted(run.failures(), key=lambda failure: failure.key)
    assert ids(seen) == [1, 2, 5, 7] and len(failures) == 4
    assert "a.csv, line 3, column 'ID': Customer.id is '2,000': it is ambiguous" in failures[0].error
    assert [each.body for each in failures[:2]] == ["ID;Email\n2,000;old\n", 'ID;Email\n3;"x" y']
    assert "b.jsonl, line 2: The message is not JSON" in failures[3].error
    run._context.app.sources["erp"].drops.update(watching(decimal=",")[0].sources["erp"].drops)
    run.retry()
    run.drain()
    assert seen[4:] == [Customer(4, "d")] and len(run.failures()) == 2


def test_a_bad_row_that_is_mended_wins_by_its_version(harness):
    app, stock = Topology("shop"), make_dataclass("Stock", [("id", int), ("sequence", int), ("weight", Decimal)])
    app.message(key="id", version="sequence")(stock)
    app.source("erp").files(Path("drop").absolute() / "*", stock, settle=0)
    seen = into_list(app, classes=[stock])
    Path("drop").mkdir()
    drop("a.csv", text="id;sequence;weight\n1;5;1,000\n2;1;1,000\n3;2;1,000\n1;2;7\n2;2;7\n3;2;7\n")
    (run := harness(app)).drain()
    drops = run._context.app.sources["erp"].drops
    drops["Stock"] = [replace(each, options=replace(each.options, decimal=",")) for each in drops["Stock"]]
    run.retry()
    run.drain()
    assert seen == [stock(1, 2, 7), stock(2, 2, 7), stock(3, 2, 7), stock(1, 5, 1)] and not run.failures()


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"id,email\n" + b"1,a\n" * 5000 + b"2,\xc5\n", "line 5002: The byte 0xc5 is not UTF-8"),
        (b'[{"id": 1},\n', "closing ]"),
        (b"id,mail\n1,a\n", "Did you mean 'email'"),
    ],
    ids=["encoding", "cut short", "header"],
)
def test_a_file_that_cannot_be_read_shows_and_holds_up_no_other(watch, data, says):
    run, seen = watch(late="read")
    Path("drop/a").write_bytes(data)
    drop("b.csv", 9)
    with pytest.raises(RestanteError, match=says):
        run.drain()
    assert ids(seen) == [9] and says in problems(run)
    drop("a", 1)
    run.drain()
    assert ids(seen) == [9, 1]


@pytest.mark.parametrize("cause", ["option", "corrected", "marker", "old date"])
def test_a_late_file_is_held_until_it_is_touched(watch, cause):
    run, seen = watch(marker=".done" if cause == "marker" else None)
    if cause != "old date":
        drop("mon.csv", text="id,email\n1,old\n" if cause == "marker" else "id,email,colour\n1,old,red\n")
        touch("mon.csv", -100)
    drop("tue.csv", text="id,email\n1,new\n")
    if cause == "marker":
        drop("tue.csv.done")
    run.advance(2)
    if cause == "option":
        run._context.app.sources["erp"].drops.update(watching(ignore_unknown=True)[0].sources["erp"].drops)
    elif cause == "marker":
        drop("mon.csv.done")
    else:
        drop("mon.csv", text="id,email\n1,old\n")
        touch("mon.csv", -100 if cause == "old date" else 1)
    for _ in range(2):
        restart(run)
        with pytest.raises(RestanteError, match=r"mon.csv is not read: its turn came before that of .*tue.csv"):
            run.drain()
    assert seen == [Customer(1, "new")]
    touch("mon.csv", 2)
    if cause == "marker":
        touch("mon.csv.done", 60)
    run.drain()
    drop("mon.csv", 2), touch("mon.csv", 3)
    run.advance(2)
    assert seen[1:] == [Customer(1, "old"), Customer(2, "a2")] and not problems(run)


@pytest.mark.parametrize(
    ("rows", "applied"), [((1, 2), [1, 3]), ((1, "x", 2), [1, 3, 2])], ids=["corrected", "appended"]
)
def test_a_file_with_bad_rows_keeps_its_turn_unless_it_only_grows(watch, rows, applied):
    run, seen = watch()
    drop("a.csv", 1, "x"), touch("a.csv", -100), drop("b.csv", 3)
    run.drain()
    touch("a.csv")
    run.drain()
    drop("a.csv", *rows), touch("a.csv", 2)
    run.advance(2)
    assert ids(seen) == applied and ("its turn came before" in problems(run)) == (2 not in applied)


def test_a_refused_file_that_none_has_overtaken_is_read_when_corrected(watch):
    run, seen = watch()
    drop("b.csv", 1), touch("b.csv", 3600)
    run.drain()
    drop("a.csv", text="id,mail\n2,a\n")
    time.sleep(0.02)  # file times are coarse
    touch("a.csv")
    run.advance(2)
    drop("a.csv", 2)
    run.drain()
    assert ids(seen) == [1, 2]


def test_a_file_that_returns_to_its_earlier_content_says_so(watch):
    run, _ = watch()
    for id in (1, 22, 1):
        drop("a.csv", id)
        run.advance(2)
    assert "a.csv is not read: it has gone back to content that it had earlier" in problems(run)


def test_a_missing_folder_shows(watch):
    run, _ = watch()
    os.rmdir("drop")
    with pytest.raises(RestanteError, match="drop cannot be read: No such file"):
        run.drain()


def test_the_cursor_does_not_grow_with_the_files(watch):
    run, seen = watch()
    for id in range(50):
        drop(f"{id}.csv", id)
    (feed,) = run.drain().sources["erp"].feeds.values()
    assert len(seen) == 50 and len(feed.cursor) < 100 + len(str(Path("drop/49.csv").absolute()))


def watching_app():
    return watching()[0]


@pytest.mark.slow
def test_an_operator_edits_and_discards_rows():
    Path("drop").mkdir()
    drop("a.csv", 1, "x", "y")
    file, _ = app_file(watching_app)
    restante("run", file, "--drain", code=3)
    assert "Edited" in restante("errors", file, "edit", "Customer", f"{Path.cwd()}/drop/a.csv:3", "--set", "id=2")
    assert "id,email\ny,ay" in restante("errors", file, "show", "Customer")
    restante("errors", file, "discard", "--all")
    assert "Applied 1 message" in restante("run", file, "--drain")
