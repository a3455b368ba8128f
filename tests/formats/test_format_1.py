"""All that release 0.1.0 stored opens, and ends as it would have ended under that release."""

import json
from pathlib import Path

from restante import Cluster
from restante.runtime.operations.status import StatusReader
from restante.syncing.pair import Pair, stored_spec, topology_of
from restante.topology.databases import parse_database
from tests.formats import story
from tests.support import followed_spec


def test_a_data_folder_with_its_outbox_receipts_and_log_is_finished(new_db, kind):
    notes = story.unpack(f"exchange-{kind}")
    expected = notes["result"]
    source, target = (story.restored(new_db, kind, name) for name in ("source", "target"))
    # The release did not note where an undecodable message stood among its object's versions.
    result = story.finish(source, target, notes["token"], "--force")
    new_keys = []  # of messages that are accepted only now
    for object_id, calls in expected["calls"].items():
        for theirs, ours in zip(calls, result["calls"].get(object_id, ())):
            if theirs[1] is None:
                new_keys.append(ours[1])
                ours[1] = None
    old_keys = {call[1] for calls in expected["calls"].values() for call in calls}
    assert len(set(new_keys) - old_keys) == len(new_keys)
    for part in expected:
        assert result[part] == expected[part], part
    assert result["tables"]["charges"] == [[1, 100], [2, 200], [3, 300], [4, 400], [5, 500], [6, 1]]
    assert result["is new"] == [False, False] and result["posted again"] == {"accepted": 0, "duplicates": [0]}


def test_a_followed_pair_goes_on_from_its_log(new_db, kind):
    notes = story.unpack(f"pair-{kind}")
    source, target = (story.restored(new_db, kind, name) for name in ("source", "target"))
    assert Pair(*map(parse_database, notes["urls"])).name == notes["name"]
    pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=Path("data"))
    pair.name = notes["name"]  # which comes from the URLs, and the databases have moved
    assert stored_spec(pair.folder).tables.keys() == {"customers", "invoices", "notes"}
    source("INSERT INTO invoices VALUES (4, 3)")  # through the old triggers
    target("UPDATE customers SET email = 'not copied again' WHERE id = 3")
    with Cluster(topology_of(followed_spec(pair, 1), pair.folder)) as cluster:
        source("INSERT INTO customers VALUES (5, 'e')")
        assert not (status := cluster.drain()).unsettled
    assert [problem.partition(" of")[0] for problem in status.problems] == ["The table 'customers' differs in 1"]
    assert target("SELECT * FROM customers ORDER BY id") == [(2, "a"), (3, "not copied again"), (5, "e")]
    assert target("SELECT * FROM invoices ORDER BY id") == [(2, 2), (4, 3)]
    assert target.column("SELECT note FROM notes ORDER BY note") == ["taken", "twice", "twice"]
    assert source.is_sqlite or not source.count("pg_sequences WHERE sequencename ~ '^restante_changes'")


def test_packets_that_were_on_the_bus_are_taken_in():
    notes = story.unpack("nodes")
    packets = {to: [(sender, bytes.fromhex(data)) for sender, data in own] for to, own in notes["packets"].items()}
    for_hq, packets["hq"] = packets["hq"], []
    story.Node("branch", packets, 1_800_000_000).run()
    calls = Path("calls.jsonl").read_text().splitlines()
    assert sorted(map(json.loads, calls)) == sorted(map(json.loads, notes["calls"]))
    order = [tuple(json.loads(call)[:2]) for call in calls]
    assert order.index(("Order 1", "deleted")) < order.index(("Customer 1", "deleted"))

    hq, later = story.Node("hq", wire := {"hq": for_hq, "branch": []}, 1_800_000_000), packets["hq"]
    assert StatusReader(hq.context.app).read().unsettled == 5
    hq.run()
    assert StatusReader(hq.context.app).read().unsettled == 4
    wire["hq"] += later
    hq.run()
    assert StatusReader(hq.context.app).read().unsettled == 0
