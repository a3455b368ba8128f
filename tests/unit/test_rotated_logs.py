"""A dropped file that grows and is rotated neither loses nor repeats rows in silence."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

from tests.drop_folders import append, drop, ids, problems, touch, watching


@pytest.mark.parametrize(("repeats", "applied"), [(None, [1, 2]), ("skip", [1, 2, 3]), ("read", [1, 2, 1, 2, 3])])
def test_a_log_that_grows_and_is_renamed_does_not_repeat_its_rows_unasked(watch, repeats, applied):
    run, seen = watch(repeats=repeats)
    drop("log.csv", 1, 2)
    run.advance(2)
    append("log.csv", "3,a3\n")
    os.rename("drop/log.csv", "drop/log-1.csv")
    run.advance(2)
    assert ids(seen) == applied
    assert ("log-1.csv is not read: it may be" in problems(run)) == (repeats is None)


@pytest.mark.parametrize("read", [(1, 2), ()])
@pytest.mark.parametrize(("new_name", "rest"), [("log.csv.1", [3, 4]), (None, [4])])
def test_a_log_that_is_renamed_out_of_the_pattern_with_rows_unread_holds_the_next(watch, read, new_name, rest):
    run, seen = watch(repeats="skip")
    drop("log.csv", *read)
    run.advance(2)
    append("log.csv", "3,a3\n")
    os.rename("drop/log.csv", "drop/log.csv~")
    drop("log.csv", 4)
    run.advance(10)
    assert ids(seen) == [*read] and "log.csv~, which no pattern matches" in problems(run)
    os.rename("drop/log.csv~", f"drop/{new_name}" if new_name else "removed")
    run.advance(10)
    assert ids(seen) == [*read, *rest] and not problems(run)


@pytest.mark.parametrize("text", ["id,email\n1,a1\n", "id,email\n7,a7\n8,a8\n"])
def test_a_renamed_file_that_has_not_grown_from_what_was_read_holds_nothing(watch, text):
    run, seen = watch()
    drop("log.csv", 1)
    run.advance(2)
    os.rename("drop/log.csv", "drop/log.csv~")
    drop("log.csv~", text=text)
    drop("log.csv", 4)
    run.advance(2)
    assert ids(seen) == [1, 4] and not problems(run)


def test_other_content_on_an_old_inode_is_a_new_file(watch):
    run, seen = watch()
    drop("a.csv", 1)
    run.advance(2)
    os.rename("drop/a.csv", "drop/b.csv")
    drop("b.csv", 2, 3)
    run.advance(2)
    assert ids(seen) == [1, 2, 3]


@pytest.mark.parametrize("rotated", ["log.csv.1", "log.csv-20270131", "log.csv.2027-01-31_10", "log-20270131.csv"])
def test_a_numbered_log_that_was_never_seen_holds_the_next_until_the_pattern_matches_it(watch, rotated):
    run, seen = watch(pattern="log.csv")
    drop("log.csv.20250101", 9)  # from before the first start
    run.advance(2)
    assert not problems(run)
    os.remove("drop/log.csv.20250101")
    drop(rotated, 1, 2)
    run.advance(2)
    assert f"rotated to {Path('drop', rotated).absolute()}" in problems(run)
    drop("log.csv", 3)
    touch("log.csv")
    run.advance(10)
    assert not seen and problems(run).count("is held") == 1
    run._context.app.sources["erp"].drops.update(watching("log*", repeats="skip")[0].sources["erp"].drops)
    run.advance(10)
    assert ids(seen) == [1, 2, 3] and not problems(run)


def test_rotated_logs_that_have_no_unread_rows_hold_nothing_until_one_grows(watch):
    run, seen = watch(pattern="log.csv")
    drop("log.csv", 1)
    run.advance(2)
    os.rename("drop/log.csv", "drop/log.csv.3")
    drop("log.csv.2"), drop("log.csv.1", text=""), drop("log.csv", 2)
    run.advance(2)
    assert ids(seen) == [1, 2] and not problems(run)
    append("log.csv.3", "3,a3\n")
    run.advance(2)
    assert "log.csv.3, which no pattern matches" in problems(run)


@pytest.mark.parametrize("first", ["log.csv", "log.csv.1"])
def test_a_log_that_is_copied_and_emptied_does_not_repeat_its_rows(watch, first):
    run, seen = watch(repeats="skip")
    drop("log.csv", 1, 2)
    run.advance(2)
    append("log.csv", "3,a3\n")
    shutil.copy("drop/log.csv", "drop/log.csv.1")
    drop("log.csv", text="")
    touch("log.csv", 1), touch("log.csv.1", 1), touch(first, 0.5)
    run.advance(10)
    assert ids(seen) == [1, 2, 3] and not problems(run)


def test_a_growing_file_that_goes_away_unread_is_logged(watch, caplog):
    run, seen = watch(settle=5)
    drop("log.csv", 1)
    run.advance(2)
    append("log.csv", "2,a2\n")
    touch("log.csv")
    run.advance(2)
    os.remove("drop/log.csv")
    run.advance(2)
    assert not seen and "log.csv went away while it was growing" in caplog.text


def test_a_log_that_is_rotated_again_while_it_is_held_is_read_last(harness):
    Path("drop").mkdir()
    run = harness(watching("log.csv")[0])
    run.advance(2)
    for id in (1, 2, 3):
        if id > 1:
            os.rename("drop/log.csv", f"drop/log.csv.{4 - id}")
        drop("log.csv", id)
        touch("log.csv", id)
        run.advance(10 * (id > 1))
    assert "is held" in problems(run)
    run.close()
    app, seen = watching("log.csv*", repeats="skip")
    harness(app).advance(10)
    assert ids(seen) == [1, 2, 3]


@pytest.mark.parametrize("pattern", ["log.csv", "log.csv*"])
def test_a_packed_rotation_holds_its_log_only_if_it_has_unread_rows(watch, pattern):
    run, seen = watch(pattern=pattern, repeats="skip")
    drop("log.csv", 1)
    run.advance(2)
    for number, id in ((2, 2), (1, 4)):
        Path(f"drop/log.csv.{number}.gz").write_bytes(gzip.compress(Path("drop/log.csv").read_bytes()))
        drop("log.csv", id)
        run.advance(2)
        append("log.csv", "3,a3\n")
    assert ids(seen) == [1, 2] and "log.csv.1.gz, which is packed" in problems(run) and "2.gz" not in problems(run)


@pytest.mark.parametrize("content", [gzip.compress(b"id,email\n1,a\n", mtime=0), b"damaged"], ids=["whole", "damaged"])
def test_a_packed_file_that_the_pattern_asks_for_is_reported_from_the_first_start(watch, content):
    run, seen = watch(pattern="*.gz")
    Path("drop/log-20270131.gz").write_bytes(content)
    run.advance(2)
    assert not seen and "log-20270131.gz, which is packed" in problems(run)


@pytest.mark.parametrize("name", ["log.csv-{}", "log-{}.csv"])
def test_copies_of_a_log_that_goes_on_growing_repeat_no_row(watch, name):
    run, seen = watch(repeats="skip")
    drop("log.csv", 1)
    run.advance(2)
    for id in (2, 3):
        append("log.csv", f"{id},a\n")
        shutil.copy("drop/log.csv", f"drop/{name.format(id)}")
        touch(name.format(id), id)
    append("log.csv", "4,a\n")
    touch("log.csv", 4)
    run.advance(2)
    assert ids(seen) == [1, 2, 3, 4] and not problems(run)


def test_dated_files_that_each_hold_all_rows_so_far_are_read_whole(watch):
    run, seen = watch()
    for day in (1, 2):
        drop(f"stock-{day}.csv", *range(day))
        run.advance(2)
    assert ids(seen) == [0, 0, 1] and not problems(run)


def test_no_newer_rotation_overtakes_a_packed_one(watch):
    run, seen = watch(repeats="skip")
    Path("drop/log.csv.2.gz").write_bytes(gzip.compress(b"id,email\n1,a1\n"))
    drop("log.csv.1", 2), drop("log.csv", 3)
    touch("log.csv.1", 2), touch("log.csv", 3)
    run.advance(2)
    assert not seen
    drop("log.csv.2", 1)
    os.remove("drop/log.csv.2.gz")
    run.advance(10)
    assert ids(seen) == [1, 2, 3]
