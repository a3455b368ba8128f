"""AsyncPublisher: shared commits, order, each call's own outcome, cancellation, and event loops."""

import asyncio
import inspect
import os
import sys
import threading
from pathlib import Path

import anyio
import pytest
from opentelemetry import trace

from restante import AsyncPublisher, Deletion, InvalidMessage, Publisher, RestanteError, StoreFull
from restante.actors.driven import DrivenExchange
from restante.runtime.messages.frames import FrameView
from restante.runtime.processes import loading
from restante.runtime.store import node, opening
from restante.runtime.store.folder import Folder
from restante.topology.errors import CommitInDoubt
from tests.support import Customer, Invoice, into_list, shop


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def forming(**options):
    app = shop(**options)
    app.sources["erp"].former(Customer)(lambda key: Customer(key, "formed"))
    return app, into_list(app)


def run_exchange(app):
    exchange = DrivenExchange(app, app.data_dir)
    for _ in range(3):
        exchange.run()
        exchange.now += 1
    exchange.close()


def stored_frames(app):
    """In the order of acceptance."""
    with opening.open_node(Folder(app.data_dir)).read() as txn:
        keys = [(*lane, entry.number) for lane in node.OUTBOX.totals(txn) for entry in node.OUTBOX.entries(txn, lane)]
        return [FrameView(node.FRAMES.get(txn, key)).decode() for key in sorted(keys, key=lambda key: key[-1])]


def stored_keys(app):
    return [key for frame in stored_frames(app) for key in frame.keys]


class Gate:
    """Holds every commit until it is opened, and counts the messages of each."""

    def __init__(self, monkeypatch):
        self.commits, self.opened, self.error = [], threading.Event(), None
        commit = Publisher.commit

        def held(publisher, call):
            self.commits.append(call.messages)
            assert self.opened.wait(30)
            if self.error:
                raise self.error
            return commit(publisher, call)

        monkeypatch.setattr(Publisher, "commit", held)

    async def wait_for_a_commit(self):
        with anyio.fail_after(30):
            while not self.commits:
                await anyio.sleep(0.001)

    async def outcomes(self, first, *others):
        """Begins the other calls, in order, during the commit of the first. Returns each result or error."""
        found = {}

        async def note(at, call):
            try:
                found[at] = await call
            except RestanteError as error:
                found[at] = error

        async with anyio.create_task_group() as tasks:
            for at, call in enumerate([first, *others]):
                tasks.start_soon(note, at, call)
                await self.wait_for_a_commit()
                await anyio.wait_all_tasks_blocked()
            self.opened.set()
        return [found[at] for at in sorted(found)]


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.opened.set()


def test_it_has_publishers_methods_with_the_same_parameters():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for name in ("__init__", "publish", "publish_many", "delete", "register", "close"):
        assert parameters(getattr(AsyncPublisher, name)) == parameters(getattr(Publisher, name))


@pytest.mark.anyio
async def test_waiting_calls_share_a_commit_and_each_has_its_own_result(gate):
    app, seen = forming()
    out = AsyncPublisher(app, "erp")
    results = await gate.outcomes(
        out.publish(Customer(1), id="a"),
        out.publish(Customer(2), id="b"),
        out.publish(Customer(0), id="a"),
        out.publish(Customer("wrong")),
        out.publish(Customer(0), id="b"),
        out.publish_many([Invoice(1, 2), Customer(3)]),
        out.register(Customer, 9),
        out.delete(Customer, 3, id="c"),
        out.delete(Customer, 1, id="c"),
        out.publish(Customer(3, "back")),
    )
    assert isinstance(results.pop(3), InvalidMessage)
    assert results == [True, True, False, False, 2, None, True, False, True]
    assert gate.commits == [1, 8]
    assert stored_keys(app) == [1, 2, 1, 3, 3, 3]
    run_exchange(app)
    assert Customer(9, "formed") in seen and Invoice(1, 2) in seen
    versions = [Customer(3), (Customer, 3), Customer(3, "back")]
    assert [each for each in seen if each in versions] == versions


@pytest.mark.anyio
async def test_a_message_for_which_there_is_no_room_fails_alone(gate):
    out = AsyncPublisher(app := forming(max_bytes=2**20)[0], "erp")
    half = "x" * 600_000
    results = await gate.outcomes(*(out.publish(Customer(n, half if n in (0, 2) else ""), id=n) for n in range(5)))
    assert isinstance(results.pop(2), StoreFull) and results == [True] * 4
    assert stored_keys(app) == [0, 1, 3, 4]


@pytest.mark.anyio
async def test_a_commit_in_doubt_is_told_to_each_call_and_not_tried_again(gate):
    out = AsyncPublisher(forming()[0], "erp")
    gate.error = CommitInDoubt("The disk failed.")
    errors = await gate.outcomes(out.publish(Customer(1)), out.publish_many([Customer(2)]), out.publish(Customer(3)))
    assert [type(error) for error in errors] == [CommitInDoubt] * 3 and gate.commits == [1, 2]
    assert str(errors[2]) == "The disk failed." != str(errors[1])
    gate.error = None
    assert await out.publish(Customer(4))


@pytest.mark.anyio
async def test_a_long_list_is_not_overtaken_and_a_shared_commit_is_bounded(gate):
    out = AsyncPublisher(app := forming()[0], "erp")
    large = [out.publish(Customer(n, "x" * 400_000)) for n in range(5000, 5005)]
    await gate.outcomes(out.publish(Customer(0)), out.publish_many([Customer(n) for n in range(1, 5000)]), *large)
    assert stored_keys(app) == list(range(5005)) and gate.commits[-3:] == [2, 2, 1]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["list", "generator", "async generator"])
@pytest.mark.parametrize("count", [3, 700])
async def test_a_stream_says_how_far_it_got_as_with_a_publisher(kind, count):
    def given(messages):
        async def slowly():
            for message in messages:
                yield message

        return {"list": list, "generator": iter, "async generator": lambda _: slowly()}[kind](messages)

    out, good = AsyncPublisher(app := forming()[0], "erp"), [Customer(n) for n in range(count)]
    assert await out.publish_many(given([])) == 0
    assert await out.publish_many(given([*good, Deletion(Customer, 1)])) == count + 1
    with pytest.raises(InvalidMessage, match=f"^Message {count + 1}: ") as refusal:
        await out.publish_many(given([*good, Customer("wrong")]))
    assert stored_keys(app) == [*range(count), 1, *range(576 if count > 576 else 0)]
    with pytest.raises(InvalidMessage) as expected:
        Publisher(app, "erp").publish_many([*good, Customer("wrong")])
    assert str(refusal.value) == str(expected.value)


@pytest.mark.anyio
async def test_a_stream_is_read_no_further_than_its_commits(gate):
    taken = []

    async def endless():
        while True:
            taken.append(len(taken))
            yield Customer(taken[-1], "x" * 100_000)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(AsyncPublisher(forming()[0], "erp").publish_many, endless())
        await gate.wait_for_a_commit()
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    assert len(taken) == 16


@pytest.mark.anyio
async def test_the_loop_goes_on_while_the_store_is_locked_or_a_generator_blocks():
    out = AsyncPublisher(app := forming()[0], "erp")
    assert not app.data_dir.exists()
    locked, release = threading.Event(), threading.Event()

    def lock():
        with opening.open_node(Folder(app.data_dir).prepare()).write():
            locked.set()
            assert release.wait(30)

    def blocking():
        assert release.wait(30)
        yield Customer(2)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, lock)
        await anyio.to_thread.run_sync(locked.wait)
        tasks.start_soon(out.publish, Customer(1))
        tasks.start_soon(out.publish_many, blocking())
        await anyio.wait_all_tasks_blocked()
        release.set()
    assert stored_keys(app) == [1, 2]


def test_a_cancelled_call_is_withdrawn_unless_its_commit_has_begun(gate):
    out = AsyncPublisher(app := forming()[0], "erp")

    async def main():
        begun = asyncio.create_task(out.publish(Customer(1)))
        await gate.wait_for_a_commit()
        calls = [out.publish(Customer(2)), out.publish_many([Customer(0)] * 100), out.publish(message := Customer(3))]
        waiting, long, kept = map(asyncio.create_task, calls)
        await asyncio.sleep(0)
        message.id = 4  # too late: the call has its values
        for task in (begun, waiting, long):
            task.cancel()
        await asyncio.wait([begun, waiting, long])
        with anyio.CancelScope() as scope:
            scope.cancel()
            await out.publish(Customer(5))
        gate.opened.set()
        assert await kept and begun.cancelled()

    asyncio.run(main())
    assert stored_keys(app) == [1, 3]


def test_a_cancelled_list_stops_early_and_a_loop_may_end_during_a_commit(gate):
    out = AsyncPublisher(app := forming()[0], "erp")

    async def abandon():
        task = asyncio.create_task(out.publish_many([Customer(n) for n in range(1000)]))
        await gate.wait_for_a_commit()
        assert not task.done()

    asyncio.run(abandon())
    gate.opened.set()
    asyncio.run(out.publish(Customer(-1)))
    assert stored_keys(app) == [*range(64), -1]


def test_one_object_serves_loops_in_turn_and_side_by_side_and_can_be_entered_again():
    out = AsyncPublisher(app := forming()[0], "erp")

    async def publish(start):
        async with anyio.create_task_group() as tasks:
            for n in range(start, start + 50):
                tasks.start_soon(out.publish, Customer(n))

    async def lifespan(start):
        async with out:
            await publish(start)

    backends = {0: "asyncio", 50: "trio", 100: "asyncio"}
    threads = [
        threading.Thread(target=anyio.run, args=(publish, n), kwargs={"backend": b}) for n, b in backends.items()
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    anyio.run(lifespan, 150)
    with pytest.raises(RestanteError, match="closed"):
        anyio.run(out.publish, Customer(0))
    anyio.run(lifespan, 200, backend="trio")
    assert sorted(stored_keys(app)) == list(range(250))


@pytest.mark.anyio
async def test_closing_waits_for_the_calls_that_are_queued(gate):
    out = AsyncPublisher(app := forming()[0], "erp")
    *done, late = await gate.outcomes(*map(out.publish, map(Customer, (1, 2))), out.close(), out.publish(Customer(3)))
    assert done == [True, True, None] and "closed" in str(late) and stored_keys(app) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_after_a_fork():
    out = AsyncPublisher(app := forming()[0], "erp")
    asyncio.run(out.publish(Customer(1)))
    if not (child := os.fork()):
        try:
            asyncio.run(asyncio.wait_for(out.publish(Customer(2)), 20))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    asyncio.run(out.publish(Customer(3)))
    assert stored_keys(app) == [1, 2, 3]


def test_the_topologys_own_file_may_make_one_but_not_publish(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    text = f"from restante import *\nfrom {__name__} import *\napp = forming()[0]\nout = AsyncPublisher(app, 'erp')\n"
    Path("makes_one.py").write_text(text)
    Path("publishes.py").write_text(f"{text}asyncio.run(out.publish(Customer(1)))")
    assert loading.load("makes_one.py").name == "shop"
    with pytest.raises(RestanteError, match="when its file is imported"):
        loading.load("publishes.py")


async def in_span(number, call):
    context = trace.SpanContext(number, number, is_remote=False, trace_flags=trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(context)):
        return await call


def traced_keys(app):
    """The key of each message that continues a trace, with that trace."""
    marks = [(frame.keys[at], mark) for frame in stored_frames(app) for at, mark in frame.traces.items()]
    return {key: int.from_bytes(trace_id) for key, (trace_id, parent, _) in marks if parent}


@pytest.mark.anyio
async def test_each_call_keeps_its_trace(gate):
    out = AsyncPublisher(app := forming(traces_per_second=1000)[0], "erp")
    calls = [*(out.publish(Customer(n)) for n in (1, 2, 3)), out.publish_many([Customer(4)] * 100)]
    calls.append(out.publish_many(iter([Customer(5)])))
    await gate.outcomes(*(in_span(n, call) for n, call in enumerate(calls, 1)))
    assert traced_keys(app) == {n: n for n in range(1, 6)}
