"""`forget`, `compact` and the daily cleaning, with real processes."""

from restante import Cluster, Publisher
from restante.runtime.operations import daily_cleaning, watchdog
from restante.runtime.processes.loading import from_factory
from tests.erasing import FIELD, KEY, SCHEMA, Person, clinic, holding
from tests.servers import wait_until
from tests.support import app_file, restante, wait_for_count


def quiet_clinic():
    return clinic()[0]


def test_an_operator_compacts_a_running_cluster_and_forgets_in_a_stopped_one(start):
    file, app = app_file(quiet_clinic)
    run = start("run", file)
    with Publisher(app, "erp") as out:
        out.publish(Person(KEY, FIELD))
        wait_for_count(app, 1)
        assert restante("compact", file, "--json")["freed"] > 0 and holding(FIELD) == []
        assert "stop it first" in restante("forget", file, "Person", KEY, "--yes", code=1)
        out.publish(Person("other"), id=KEY)
        wait_for_count(app, 2)
        assert run.stop() == 0
        assert "A later child waits" in restante("forget", file, "Person", KEY, code=2)
        said = restante("forget", file, "Person", KEY, "--yes", "--json", code=3)
        assert not said["erased"] and "ids that publishers gave" in said["remains"][0]
        assert holding(KEY) == ["node.lmdb"]


def test_a_running_cluster_cleans_by_itself(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(daily_cleaning, "_LOOK_SECONDS", 0.1)
    app = from_factory(quiet_clinic)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish(Person("p", FIELD))
        wait_for_count(app, 1)
        assert holding(FIELD)
        monkeypatch.setattr(daily_cleaning, "DAY", 0)
        wait_until(lambda: not holding(FIELD))
        out.publish_many(Person(str(n)) for n in range(100))
        status = cluster.drain()
        assert (status.total("applied"), cluster.status().problems) == (101, [])


def test_a_sync_that_keeps_its_folder_for_a_failed_row_leaves_no_other_fields(new_db):
    schema = f"{SCHEMA} CREATE TABLE visits (id int PRIMARY KEY, person text REFERENCES persons);"
    source, target = (
        new_db("sqlite", schema),
        new_db("sqlite", schema.replace("note text)", "note text CHECK (note <> 'bad'))")),
    )
    source("INSERT INTO persons VALUES (?, ?), ('stuck', 'bad')", KEY, FIELD)
    restante("sync", source.url, target.url, "--data", "data", code=3)
    assert target.count("persons") == 1 and holding(FIELD) == [] and holding(KEY)
    assert f"Forgot persons {KEY!r}." in restante("forget", "data", "persons", KEY, "--yes")
    assert holding("zq-") == []
    assert "No record had that key" in restante("forget", "data", "persons", "misspelled", "--yes")


def test_a_syncs_key_in_another_spelling_is_not_called_forgotten(new_db, start):
    schema = "CREATE TABLE tokens (id uuid PRIMARY KEY); CREATE TABLE notes (note text);"
    key, target = "abcdef00-0000-4000-8000-00000000000a", new_db("postgres", schema)
    source = new_db("postgres", f"{schema} INSERT INTO tokens VALUES ('{key}')")
    run = start("sync", source.url, target.url, "--follow", "--keep-extra", "--data", "data")
    wait_until(lambda: target.count("tokens") and holding(key))
    run.stop()
    assert "no key to name one by" in restante("forget", "data", "notes", "x", "--yes", code=2)
    assert "none is spelled just so" in restante("forget", "data", "tokens", key.upper(), "--yes", code=3)
    assert holding(key)
    restante("forget", "data", "tokens", key, "--yes")
    assert not holding(key)
