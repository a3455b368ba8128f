"""A listener on JetStream: what the stream drops unread halts it, and what loses nothing does not."""

import asyncio
import json
import re

import nats as nats_client
import pytest
from nats.js import api

from restante.connectors.brokers.consumer import Loss
from restante.connectors.brokers.nats_bus import Bus
from restante.connectors.brokers.nats_gaps import Stream as StreamFacts
from restante.connectors.brokers.nats_gaps import StreamPosition, covers
from restante.topology.brokers import NATS, parse_broker
from tests import servers
from tests.brokers import Reader, Stream, payments
from tests.servers import wait_until
from tests.support import ROOT


def on(server, act):
    async def run():
        client = await nats_client.connect(server.url)
        try:
            return await act(client.jetstream())
        finally:
            await client.close()

    return asyncio.run(run())


def send(server, subject, keys):
    async def act(jetstream):
        for key in keys:
            await jetstream.publish(subject, json.dumps({"id": key}).encode())

    on(server, act)


def shared(server, **settings):
    """A reader of the subject "ours", in a stream that has "theirs" too."""
    return Reader(Stream(server, subjects=["ours", "theirs"], **settings), subject="ours")


@pytest.mark.parametrize("retention", ["limits", "workqueue", "interest"])
def test_what_a_limit_drops_unread_halts_until_accepted(nats, retention):
    reader = Reader(stream := Stream(nats, max_msgs=5, retention=retention))
    assert reader.run() == []
    stream.send(payments(1, 2, 3))
    assert reader.run() == [1, 2, 3]
    stream.send(payments(*range(4, 12)))
    for _ in range(2):
        with reader:
            assert "dropped messages from 4 to 6, never read" in reader.halt() and reader.keys == [1, 2, 3]
    reader.accept()
    assert reader.run() == [1, 2, 3, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("drop", "left"),
    [
        (lambda jetstream: jetstream.purge_stream("theirs"), []),
        (lambda jetstream: jetstream.delete_msg("theirs", 3), [2, 4]),
        (lambda jetstream: jetstream.delete_msg("theirs", 4), [2, 3]),
    ],
    ids=["purge", "hole", "end"],
)
def test_a_purge_or_a_delete_of_unread_messages_halts_once(nats, drop, left):
    reader = Reader(stream := Stream(nats))
    stream.send(payments(1))
    reader.run()
    stream.send(payments(2, 3, 4))
    on(nats, drop)
    with reader:
        assert "never read" in reader.halt()
        reader.accept()
        assert reader.catch_up() == [1, *left]


def test_a_limit_that_overtakes_a_listener_with_no_room_halts_it(nats):
    with Reader(stream := Stream(nats, max_msgs=1000)) as reader:
        send(nats, stream.queue, range(1000))
        reader.fill(1000)
        send(nats, stream.queue, range(1000, 2010))
        assert "from 1,001 to 1,010" in reader.halt() and reader.keys == list(range(1000))


def test_other_subjects_that_are_dropped_are_no_loss(nats):
    with shared(nats, max_msgs=10) as reader:
        reader.catch_up()
        for key in range(3):
            send(nats, "theirs", range(30))
            send(nats, "ours", [key])
            reader.catch_up()
        send(nats, "theirs", range(5))
    reader.run()
    send(nats, "theirs", range(9))
    send(nats, "ours", [3])
    assert reader.run() == [0, 1, 2, 3]


@pytest.mark.parametrize("limit", ["max_msgs", "max_msgs_per_subject"])
def test_a_gap_that_may_have_had_the_subject_halts(nats, limit):
    reader = shared(nats, **{limit: 3})
    send(nats, "theirs", [0])
    send(nats, "ours", [1])
    reader.run()
    send(nats, "ours", range(2, 7))
    with reader:
        assert "does not say how many were for 'ours'" in reader.halt()
        reader.accept()
        assert reader.catch_up() == [1, 4, 5, 6]


def test_a_limit_or_a_purge_of_another_subject_is_no_loss(nats):
    reader = shared(nats, max_msgs_per_subject=3)
    send(nats, "ours", [1])
    reader.run()
    send(nats, "theirs", range(10))
    send(nats, "ours", [2, 3])
    on(nats, lambda jetstream: jetstream.purge_stream("theirs", subject="theirs"))
    assert reader.run() == [1, 2, 3]


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
def test_what_other_consumers_have_taken_is_no_loss(nats, retention):
    async def take_theirs(jetstream):
        subscription = await jetstream.pull_subscribe("theirs", "other")
        for _ in range(3):
            await jetstream.publish("theirs", b"")
            await (await subscription.fetch())[0].ack_sync()

    reader = shared(nats, retention=retention, deny_purge=True)
    reader.run()
    on(nats, take_theirs)
    send(nats, "ours", [1])
    assert reader.run() == [1]


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
@pytest.mark.parametrize("limit", ["max_msgs", "max_bytes", "max_msgs_per_subject"])
def test_a_limit_whose_drops_would_look_like_other_consumers_work_is_refused(nats, retention, limit):
    with shared(nats, retention=retention, **{limit: 1000}) as reader:
        reader.wait_for_problem(f"nothing shows when its {limit} drops")


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
def test_a_stream_whose_purge_would_look_like_other_consumers_work_is_refused(nats, retention):
    with shared(nats, retention=retention) as reader:
        reader.wait_for_problem("set deny_purge")


def test_accepting_a_loss_after_a_restore_skips_nothing_that_the_stream_has(nats):
    reader = Reader(stream := Stream(nats, max_msgs=2))
    reader.run()
    later = Reader(stream, cursor=reader.cursor)
    for keys in ([1, 2], [3]):
        stream.send(payments(*keys))
        later.run()
    with reader:
        assert "from 1 to 1" in reader.halt()
    reader.accept()
    assert reader.run() == [2, 3]


def test_a_shared_work_queue_whose_limits_refuse_new_messages_is_read(nats):
    limits = {"max_msgs": 9, "max_msgs_per_subject": 9, "discard": "new", "discard_new_per_subject": True}
    reader = shared(nats, retention="workqueue", deny_purge=True, **limits)
    send(nats, "ours", [1])
    assert reader.run() == [1]


def test_versions_that_a_stream_of_last_values_has_replaced_are_no_loss(nats):
    reader = Reader(Stream(nats, subjects=["prices.*"], max_msgs_per_subject=1), subject="prices.*")
    reader.run()
    for key in (1, 2, 1, 3, 3):
        send(nats, f"prices.{key}", [key])
    assert reader.run() == [2, 1, 3]


def test_a_shared_work_queue_that_was_left_for_longer_than_its_age_limit_halts():
    config = {"name": "jobs", "subjects": ["a", "b"], "retention": "workqueue", "max_age": 60e9}
    state = {"first_seq": 9, "last_seq": 9, "messages": 1, "bytes": 9}
    stream, position = (
        StreamFacts({"config": config, "state": state, "created": ""}, "a"),
        StreamPosition("", 5, since=100),
    )
    stream.check_skip(position, 9, now=159)
    with pytest.raises(Loss, match="from 5 to 8"):
        stream.check_skip(position, 9, now=161)


def test_a_subject_covers_only_what_it_always_matches():
    assert all(covers(*pair) for pair in [("a", "a"), ("a.*", "a.b"), ("a.>", "a.*.c"), (">", "a.>"), ("*.*", "a.*")])
    assert not any(covers(*pair) for pair in [("a.b", "a.*"), ("a.*", "a.>"), ("a.>", "a"), ("a.*", "a.b.c")])


def test_a_wildcard_that_comes_to_span_two_streams_is_refused(nats):
    with Reader(Stream(nats, subjects=["orders.eu"]), subject="orders.*") as reader:
        reader.catch_up()
        on(nats, lambda jetstream: jetstream.add_stream(name="west", subjects=["orders.us"]))
        reader.wait_for_problem("'orders.*' spans the streams theirs, west")


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_a_stream_that_allows_one_consumer_is_read_through_restarts(nats, retention):
    reader = Reader(stream := Stream(nats, max_consumers=1, retention=retention))
    for key in range(3):
        stream.send(payments(key))
        assert reader.run() == list(range(key + 1))


def test_the_only_consumer_of_an_interest_stream_is_not_deleted(nats):
    reader = Reader(stream := Stream(nats, max_consumers=1, retention="interest"))
    reader.run()
    stream.send(payments(1))
    with reader:
        reader.wait_for_problem("raise its max_consumers")
    assert on(nats, lambda jetstream: jetstream.stream_info("theirs")).state.messages == 1


def test_a_push_consumer_with_the_cursor_0_is_taken_over_where_it_stood(nats):
    async def read_two(jetstream):
        config = api.ConsumerConfig(durable_name=f"{reader.consumer.durable}_a", max_ack_pending=1000, ack_wait=3600)
        subscription = await jetstream.subscribe(stream.queue, durable=config.durable_name, config=config)
        for _ in range(2):
            await (await subscription.next_msg()).ack_sync()

    (stream := Stream(nats)).send(payments(1, 2, 3, 4))
    with Reader(stream, cursor=0) as reader:
        on(nats, read_two)
        assert reader.catch_up() == [3, 4]
    assert len(on(nats, lambda jetstream: jetstream.consumers_info("theirs"))) == 1


def test_a_message_with_no_id_is_known_by_its_sequence_and_timestamp(nats):
    async def ids(jetstream):
        messages = await (await jetstream.pull_subscribe(stream.queue)).fetch(50)
        return [f"{each.metadata.sequence.stream}/{each.metadata.timestamp.timestamp():.6f}" for each in messages]

    (stream := Stream(nats)).send([(body, None) for body in payments(*range(50))])
    (reader := Reader(stream)).run()
    assert [id_ for _, id_ in reader.ids] == on(nats, ids)


def test_ids_that_are_not_utf_8_stay_different(nats):
    async def act(jetstream):
        for key, id_ in enumerate([b"\xfe", b"\xff"]):
            headers, body = b"NATS/1.0\r\nNats-Msg-Id: %b\r\n\r\n" % id_, b'{"id": %d}' % key
            line = f"HPUB {stream.queue} {len(headers)} {len(headers + body)}\r\n".encode()
            await jetstream._nc._send_command(line + headers + body + b"\r\n")
        await jetstream.publish(stream.queue, b'{"id": 2}')

    stream = Stream(nats)
    on(nats, act)
    assert Reader(stream).run() == [0, 1, 2]


def permissions(page):
    return re.search(r"```conf\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_a_listener_needs_only_the_permissions_that_the_manual_shows(tmp_path):
    user = permissions("inputs.md").replace("STREAM_NAME", "theirs").replace("PASSWORD", "hunter2")
    users = f"users: [{user} {{user: owner, password: owner}}]"
    (tmp_path / "nats.conf").write_text(f"authorization {{ {users} }}\nno_auth_user: owner")
    with servers.Nats("-c", tmp_path / "nats.conf") as server:
        stream = Stream(server)
        url, stream.url = stream.url, stream.url.replace("//", "//restante:hunter2@")
        reader, stream.url = Reader(stream), url
        for key in (1, 2):
            stream.send(payments(key))
            assert reader.run()[-1] == key and not reader.problem


@pytest.mark.parametrize(("page", "stream"), [("nodes.md", "restante_TOPOLOGY_to_NODE"), ("inputs.md", "STREAM_NAME")])
def test_the_manuals_permissions_allow_both_forms_of_acknowledgement_and_none_for_another_stream(page, stream):
    def is_allowed(subject):
        return any(covers(allowed, subject) for allowed in re.findall(r'"(.*?)"', permissions(page)))

    assert is_allowed(f"$JS.ACK.{stream}.link.1.7.7.1700.0") and is_allowed(
        f"$JS.ACK._.hash.{stream}.link.1.7.7.1700.0"
    )
    assert not is_allowed(f"$JS.ACK.other.link.{stream}.7.7.1700.0")


def test_the_bus_holds_a_bounded_number_of_bytes_while_the_link_is_busy(nats, stack, monkeypatch):
    monkeypatch.setattr("restante.connectors.brokers.nats_bus._INBOX_BYTES", 10_000)
    stack.callback((bus := Bus(parse_broker("The bus", nats.url, NATS), "shop", "hq")).close)
    wait_until(lambda: not bus.problem)
    for _ in range(50):
        bus.send("hq", b"x" * 1000, is_kept=False)
    wait_until(bus.is_empty)  # whose answer comes behind the packets
    assert len(bus.take()) == 10
    bus.send("hq", b"later", is_kept=True)
    wait_until(lambda: ("hq", b"later") in bus.take())
