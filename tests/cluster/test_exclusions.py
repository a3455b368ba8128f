"""The rows of an excluded table stay out of the target, whatever a migration does with them."""

import pytest

from tests.cluster.test_exit_0_means_equal import problems
from tests.cluster.test_migrating import everything
from tests.servers import wait_until
from tests.support import restante


@pytest.mark.parametrize("successor", ["", "CREATE TABLE secret (other int);"])
def test_a_change_of_case_is_no_problem_and_an_excluded_table_stays_out_under_a_new_name(new_db, start, successor):
    source = new_db("sqlite", "CREATE TABLE item (id int PRIMARY KEY, v int); CREATE TABLE secret (id int)")
    target = new_db("sqlite")
    run = start("sync", source.url, target.url, "--create", "--follow", "--data", "sync", "--exclude", "secret")
    source.script(f"""BEGIN; ALTER TABLE item RENAME TO other; ALTER TABLE other RENAME TO Item;
        ALTER TABLE Item RENAME v TO V; INSERT INTO Item VALUES (1, 1); ALTER TABLE secret RENAME TO secrets;
        {successor} CREATE VIRTUAL TABLE words USING fts5 (word); COMMIT""")
    wait_until(lambda: target.count("item") and "the virtual table words" in run.output)
    (problem,) = restante("status", "sync", "--json")["problems"]
    assert "--exclude secrets" in problem and everything(target).keys() == {"item"}


SECRET = """CREATE TABLE gap (id int); CREATE TABLE secret (id int PRIMARY KEY, v text);
    CREATE TABLE item (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY); DROP TABLE gap;
    INSERT INTO secret VALUES (1, 'secret'); INSERT INTO item VALUES (1, 'plain');"""


def follow_without_secret(start, source, target, *options):
    return start("sync", source.url, target.url, "--create", "--follow", "--data", "sync", "--exclude=secret", *options)


@pytest.mark.parametrize("then", ["ALTER TABLE item ADD w int", "ALTER TABLE old RENAME TO secret"])
def test_an_excluded_table_stays_out_under_the_name_of_a_copied_one(new_db, start, kind, then):
    run = follow_without_secret(start, source := new_db(kind, SECRET), target := new_db(kind))
    wait_until(lambda: target.count("item"))
    source.script(f"BEGIN; ALTER TABLE item RENAME TO old; ALTER TABLE secret RENAME TO item; {then}; COMMIT")
    wait_until(lambda: "excluded as 'secret'" in problems())
    run.stop()
    source("VACUUM")
    source("INSERT INTO other VALUES (1)")
    run = follow_without_secret(start, source, target)
    wait_until(lambda: target.count("other"))
    assert "add --table '*' --table item." in problems() and target("SELECT * FROM item") == [(1, "plain")]
    run.stop()
    follow_without_secret(start, source, target, "--table=*", "--table=item")
    wait_until(lambda: target.column("SELECT v FROM item") == ["secret"])


def test_a_table_that_is_rebuilt_or_vacuumed_is_not_taken_for_an_excluded_one(new_db, start):
    source = new_db("sqlite", SECRET.replace("PRIMARY KEY", ""))  # with no index between them, item gets secret's oid
    follow_without_secret(start, source, target := new_db("sqlite"))
    wait_until(lambda: target.count("item"))
    rebuild = "BEGIN; CREATE TABLE new (id int, v text); DROP TABLE item; ALTER TABLE new RENAME TO item; COMMIT"
    for migration in ("VACUUM", rebuild):
        source.script(f"{migration}; DELETE FROM item; INSERT INTO item VALUES (2, '{migration[0]}')")
        wait_until(lambda: target("SELECT * FROM item") == source("SELECT * FROM item") and not problems())


RENAMING = "ALTER TABLE secret RENAME TO hidden;"


def catch_up(source, target, *options, code):
    return restante("sync", source.url, target.url, "--create", "--data", "sync", *options, code=code)


def stopped_pair(new_db, start, kind, schema=SECRET):
    run = follow_without_secret(start, source := new_db(kind, schema), target := new_db(kind))
    wait_until(lambda: target.count("item"))
    run.stop()
    return source, target


@pytest.mark.parametrize(
    "migration",
    [
        RENAMING,
        RENAMING + "CREATE TABLE secret (id int, v text); ALTER TABLE hidden RENAME v TO w",
        "CREATE TABLE hidden AS SELECT *, 1 AS more FROM secret",
    ],
)
def test_nor_does_it_flow_into_a_table_that_the_target_has_too(new_db, start, kind, migration):
    source, target = stopped_pair(new_db, start, kind)
    source.script(migration)
    target("CREATE TABLE hidden (id int PRIMARY KEY, v text)")
    for _ in range(2):
        assert "add --exclude hidden." in catch_up(source, target, "--exclude=secret", code=3)
    assert "another choice of tables" in catch_up(source, target, code=2)
    assert not target.count("hidden")


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("then", ["", "CREATE TABLE secret (id int, v text);"])
def test_nor_when_vacuum_gives_it_the_oid_of_the_table_that_it_replaces(new_db, start, is_running, then):
    schema = """CREATE TABLE item (id int, v text); CREATE TABLE secret (id int, v text);
        INSERT INTO secret VALUES (1, 'secret')"""
    run = follow_without_secret(start, source := new_db("sqlite", schema), target := new_db("sqlite"))
    source("INSERT INTO item VALUES (1, 'plain')")  # after the first copy, so that it shows the feed to be running
    wait_until(lambda: target.count("item"))
    if not is_running:
        run.stop()
    source.script(f"BEGIN; DROP TABLE item; ALTER TABLE secret RENAME TO item; {then} COMMIT; VACUUM")
    if is_running:
        wait_until(lambda: "excluded" in problems())
        run.stop()
    assert "add --exclude item." in catch_up(source, target, "--exclude=secret", code=3)
    assert target("SELECT * FROM item") == [(1, "plain")]


def test_nor_do_its_partitions_or_a_copy_in_another_schema(new_db, start):
    schema = """CREATE SCHEMA archive; CREATE TABLE item (n int); INSERT INTO item VALUES (1);
        CREATE TABLE secret (id int, v text) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF secret DEFAULT"""
    source, target = stopped_pair(new_db, start, "postgres", schema)
    source.script("""ALTER TABLE secret DETACH PARTITION part; ALTER TABLE part SET SCHEMA archive;
        ALTER TABLE archive.part RENAME v TO w; CREATE TABLE archive.secret AS TABLE secret""")
    output = catch_up(source, target, "--exclude=secret", code=3)
    assert "add --exclude archive.part." in output and "add --exclude archive.secret." in output


def test_nor_as_a_partition(new_db, start):
    whole = "CREATE TABLE whole (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);"
    follow_without_secret(start, source := new_db("postgres", SECRET + whole), target := new_db("sqlite"))
    wait_until(lambda: target.count("item"))
    source("ALTER TABLE whole ATTACH PARTITION secret DEFAULT")
    wait_until(lambda: "add --exclude whole." in problems())
    assert not target.count("whole")
    source("ALTER TABLE whole DETACH PARTITION secret")
    wait_until(lambda: not problems())


def test_a_new_table_is_copied_after_an_excluded_one_has_gone(new_db, start, kind):
    source, target = stopped_pair(new_db, start, kind)
    for migration in (
        "DROP TABLE secret",
        "CREATE TABLE new (id int PRIMARY KEY, n int); INSERT INTO new VALUES (1, 1)",
    ):
        source.script(migration)
        catch_up(source, target, "--exclude=secret", code=0)
    assert target.count("new")
