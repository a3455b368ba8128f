"""A publisher with url=, against the real HTTP server."""

import asyncio
import datetime as dt
import enum
import http.server
import socket
import threading
import time
import traceback
from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Optional
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import msgpack
import pydantic
import pytest

from restante import AsyncPublisher, Deletion, InvalidMessage, Publisher, RestanteError, StoreFull, Topology
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.outline import outline_of
from restante.runtime.ports.outbox import Unreachable
from restante.runtime.publishing import wire
from restante.runtime.store import ids, opening
from restante.runtime.store.folder import Folder
from restante.topology.errors import CommitInDoubt
from restante.web.server import serving
from tests.conformance.test_outbox import only_app
from tests.servers import wait_until
from tests.support import Customer, Invoice, app_file, into_list, status_of, url_of, wait_for_count
from tests.unit.test_async_publisher import Gate, forming, in_span, run_exchange, stored_keys, traced_keys

TOKEN = "the-secret-of-the-source"


@pytest.fixture(autouse=True)
def _token(_private_place, monkeypatch):
    monkeypatch.setenv("RESTANTE_TOKEN_ERP", TOKEN)


@pytest.fixture
def serve(stack):
    return lambda app: stack.enter_context(serving(app, "0", "app.py")).url.rstrip("/")


def remote(app, url, kind=Publisher, **options):
    app.data_dir = Path("never made").absolute()
    return kind(app, "erp", **{"url": url, "token": TOKEN, **options})


@pytest.fixture
def proxy(stack):
    """Starts a proxy that treats one request after another as the script says, and then passes them all on."""

    def started(url, *script):
        steps = list(script)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body, step = self.rfile.read(int(self.headers["Content-Length"])), steps.pop(0) if steps else "pass"
                status, text = step, str(self.headers).encode()
                if step in ("pass", "lose the answer"):
                    answer = httpx.post(url + self.path, content=body, headers=dict(self.headers), trust_env=False)
                    status, text = answer.status_code, answer.content
                elif step == "echo":
                    status, text = 400, b'{"error": "%s"}' % self.headers["Authorization"].encode()
                if step != "lose the answer":
                    self.send_response(status)
                    self.send_header("Location", url + self.path)
                    self.end_headers()
                    self.wfile.write(text)

        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    return started


def test_every_call_works_in_order_and_with_no_data_folder(serve):
    app, seen = forming()
    with remote(forming()[0], serve(app) + "/") as out:
        assert [out.publish(Customer(1), id=7), out.publish(Customer(0), id="7")] == [True, False]
        mixed = [Invoice(1, 2), Customer(2), Deletion(Customer, 1), Customer(1, "back"), Invoice(2, 1)]
        assert out.publish_many(mixed) == 5
        assert [out.delete(Invoice, 2, id="gone"), out.delete("Invoice", 1, id="gone")] == [True, False]
        out.register(Customer, 8, 9)
        assert out.publish_many(Customer(n) for n in range(10, 5000)) == 4990
    with pytest.raises(RestanteError, match="closed"):
        out.publish(Customer(0))
    assert stored_keys(app) == [1, 1, 2, 1, 1, 2, 2, *range(10, 5000)]
    run_exchange(app)
    assert len(seen) == 4999 and Customer(9, "formed") in seen and not Path("never made").exists()


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: float
    y: float


@dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclass
class Rich:
    id: UUID
    day: dt.date
    amount: Decimal
    at: dt.datetime
    prices: list[Price]
    point: Point
    colour: Colour
    anything: Any
    inner: "Rich | None" = None
    runs: int = field(init=False, default=0)

    def __post_init__(self):
        self.runs += 1


def one_class(cls, key="id", **options):
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key=key, **options)(cls)
    app.source("erp")
    return app, into_list(app, classes=[cls])


def test_values_arrive_equal_and_the_classes_code_has_run_once(serve):
    app, seen = one_class(Rich, key := ("id", "day", "amount", "colour"))
    at = dt.datetime(2026, 10, 25, 2, 30, 0, 1, ZoneInfo("Europe/Berlin"), fold=1)
    anything = {1: (2**80, {b"\xff"}), "b": [Decimal("1.10"), float("inf"), dt.timedelta(1), "007", None]}
    values = [UUID(int=1), dt.date(1, 1, 1), Decimal("0.1234567890123456789012345678901"), at, [Price(1)]]
    inner = Rich(*values, Point(0.1, -0.0), Colour.RED, ())
    sent = Rich(*values, Point(1e300, 2.0), Colour.RED, anything, inner)
    out = remote(one_class(Rich, key)[0], serve(app))
    out.publish(sent)
    out.delete(Rich, own_key := (*values[:3], Colour.RED))
    run_exchange(app)
    assert repr(seen) == repr([sent, (Rich, own_key)]) and seen[0].prices[0].cents == 100 and seen[0].runs == 1


@pytest.mark.parametrize(
    ("annotation", "keys"),
    [
        (int | str, [7, "7", 2**70]),
        (bytes, [b"abcd"]),
        (float, [1.0, 0.5]),
        (bool, [True]),
        (dt.datetime, [dt.datetime(2026, 1, 1, tzinfo=dt.UTC)]),
    ],
)
def test_a_delete_names_the_very_object(serve, annotation, keys):
    app, seen = one_class(cls := make_dataclass("Thing", [("id", annotation)]))
    remote(one_class(cls)[0], serve(app)).publish_many([*map(cls, keys), *(Deletion(cls, key) for key in keys)])
    run_exchange(app)
    assert repr([each for each in seen if type(each) is tuple]) == repr([(cls, key) for key in keys])


@pytest.mark.parametrize(
    "versions",
    [
        [2**70, 2**70 + 1],
        [0.1, 0.1 + 2**-56],
        [Decimal("1.000000000000000000000000000001"), Decimal("1.000000000000000000000000000002")],
        [dt.date(2026, 1, 1), dt.date(2026, 1, 2)],
        [dt.datetime(2026, 1, 1, microsecond=n, tzinfo=ZoneInfo("Asia/Tokyo")) for n in (1, 2)],
    ],
)
def test_a_delete_keeps_its_version(serve, versions):
    older, newer = versions
    app, seen = one_class(cls := make_dataclass("Thing", [("id", int), ("at", type(older))]), version="at")
    out = remote(one_class(cls, version="at")[0], serve(app), AsyncPublisher)
    asyncio.run(out.publish_many([cls(1, newer), cls(2, newer)]))
    run_exchange(app)
    asyncio.run(out.delete(cls, 1, version=older))
    asyncio.run(out.delete(cls, 2, version=newer))
    run_exchange(app)
    assert seen == [cls(1, newer), cls(2, newer), (cls, 2)]


class Card(pydantic.BaseModel):
    kind: Literal["card"] = "card"
    number: pydantic.SecretStr


class Cash(pydantic.BaseModel):
    kind: Literal["cash"] = "cash"


class Paid(pydantic.BaseModel, extra="allow"):
    id: int = pydantic.Field(alias="ID")
    cents: Annotated[int, pydantic.AfterValidator(lambda whole: whole * 100)]
    ways: list[Annotated[Card | Cash, pydantic.Field(discriminator="kind")]]
    counts: pydantic.RootModel[dict[str, int]]
    note: str = ""
    _seen: int = 0


def test_a_model_arrives_equal_and_is_validated_once(serve):
    app, seen = one_class(Paid)
    sent = Paid(ID=1, cents=2, ways=[Card(number="4"), Cash()], counts={"a": 1}, more=Decimal("1.10"))
    sent._seen = 3
    remote(one_class(Paid)[0], serve(app)).publish(sent)
    run_exchange(app)
    assert seen == [sent] and seen[0].cents == 200 and seen[0].model_fields_set == sent.model_fields_set


def test_the_keys_of_a_once_class_are_its_ids(serve):
    out = remote(one_class(Customer, once=True)[0], serve(one_class(Customer, once=True)[0]))
    assert out.publish_many(map(Customer, (1, 2, 1))) == 2 and not out.publish(Customer(2), id="new")


def thing(*fields, nested=(("sku", str),), key="id", **options):
    own = fields or [("id", int), ("n", int | None), ("items", list[make_dataclass("Item", nested)])]
    return one_class(cls := make_dataclass("Thing", own), key, **options)[0], cls


@pytest.mark.parametrize(
    ("declare", "named"),
    [
        (lambda: thing(("id", int), ("n", int | None), ("other", list)), "sender has: .*Thing.other: list"),
        (lambda: thing(("id", int), ("n", float | None), ("items", list)), r"sender has: .*Thing.n: NoneType \| float"),
        (lambda: thing(nested=[("sku", str), ("size", int, 0)]), r"sender has: Item.size: int\. Run"),
        (lambda: thing(nested=[]), r"server's\. Only the server has: Item.sku: str"),
        (lambda: thing(nested=[("sku", enum.IntEnum("Sku", "A B"))]), r"sender has: .*Sku.A = 1; Sku.B = 2"),
        (lambda: thing(key="n"), "key=, parents= and version="),
        (lambda: thing(revision=2), "sender has: Thing in revision 2"),
    ],
)
def test_a_class_that_differs_is_refused_with_the_difference(serve, declare, named):
    url, (other, cls) = serve(app := thing()[0]), declare()
    with pytest.raises(InvalidMessage, match=named):
        remote(other, url).publish(cls(1, 2, []))
    same, cls = thing()
    assert remote(same, url).publish(cls(3, 2, [])) and stored_keys(app) == [3]


def test_an_outline_does_not_depend_on_how_an_annotation_is_spelled():
    one = thing(("id", int), ("a", Optional[int | str]), ("b", Literal["x", "y"]))[0]  # noqa: UP045
    other = thing(("id", int), ("a", str | None | int), ("b", Literal["y", "x"]))[0]
    assert outline_of(Codecs(one)["Thing"]) == outline_of(Codecs(other)["Thing"])


def test_another_topology_is_refused(serve):
    (other := forming()[0]).name = "till"
    with pytest.raises(RestanteError, match="runs the topology 'shop', not 'till'"):
        remote(other, serve(forming()[0])).publish(Customer(1))


def test_a_retry_publishes_nothing_twice_and_gives_the_first_answer(serve, proxy):
    url = serve(app := forming(retention=0.001)[0])
    assert remote(forming()[0], proxy(url, "lose the answer", 502, 429)).publish(Customer(1))
    assert stored_keys(app) == [1]
    with opening.open_node(Folder(app.data_dir)).write() as txn:
        for age, left in ((ids.lifetimes(None)[ids.ANSWERS], 1), (-2, 0)):
            ids.sweep(txn, ids.ANSWERS, b"", time.time() - age)
            assert ids.ANSWERS.count(txn) == left


def test_async_calls_share_a_request_and_keep_their_results_errors_and_traces(serve, proxy, monkeypatch):
    app = forming()[0]
    del app.sources["erp"].formers["Customer"]
    gate = Gate(monkeypatch)
    out = remote(forming()[0], proxy(serve(app), "pass", "lose the answer"), AsyncPublisher)
    given = [(1, "a"), (2, "b"), (0, "a"), (3, None), (0, "b")]
    calls = [in_span(key or 9, out.publish(Customer(key), id=id_)) for key, id_ in given]
    assert asyncio.run(gate.outcomes(*calls)) == [True, True, False, True, False] and gate.commits == [1, 4]
    gate.opened.clear()
    gate.commits.clear()
    calls = [out.publish(Customer(4)), out.publish(Customer(5)), out.register(Customer, 0), out.publish(Customer(6))]
    results = asyncio.run(gate.outcomes(*calls))
    assert "has no former" in str(results.pop(2)) and results == [True] * 3
    assert stored_keys(app) == [1, 2, 3, 4, 5, 6] and traced_keys(app) == {1: 1, 2: 2, 3: 3}


def test_an_error_says_whether_the_call_may_have_landed_and_never_shows_the_token(serve, proxy, stack, caplog):
    caplog.set_level("DEBUG")
    url = serve(app := forming()[0])
    closed, silent = stack.enter_context(socket.socket()), stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    closed.bind(("127.0.0.1", 0))
    for options, kind, text in [
        ({"url": f"http://127.0.0.1:{closed.getsockname()[1]}", "timeout": 0.2}, Unreachable, "Nothing was published"),
        ({"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "timeout": 0.2}, CommitInDoubt, "may stand or not"),
        ({"url": proxy(url, 504, 403)}, CommitInDoubt, "answered 403"),
        ({"url": proxy(url, 200)}, RestanteError, "not as Restante does"),
        ({"url": proxy(url, 307)}, RestanteError, "answered 307"),
        ({"url": proxy(url, "echo")}, RestanteError, r"Bearer \*\*\*"),
        ({"url": url.replace("http:", "https:")}, RestanteError, "does not answer with TLS"),
        ({"url": f"{url}/wrong"}, RestanteError, "answered 404"),
        ({"url": url, "token": f"{TOKEN}!"}, RestanteError, "refuses token="),
        ({"url": url, "token": f"{TOKEN}\nX: y"}, RestanteError, "needs token="),
        ({"url": url, "token": None}, RestanteError, "needs token="),
        ({"url": url, "timeout": float("nan")}, RestanteError, "timeout= is nan"),
        *(
            ({"url": wrong}, RestanteError, "url= must be")
            for wrong in (None, TOKEN, f"{url}/#token={TOKEN}", url.replace("//", f"//me:{TOKEN}@"), f"{url}{TOKEN}")
        ),
    ]:
        with pytest.raises(kind, match=text) as refusal:
            remote(forming()[0], **options).publish_many([Customer(1, "x" * 3_000_000 * ("token" in options))])
        assert TOKEN not in "".join(traceback.format_exception(refusal.value))
        assert isinstance(refusal.value, CommitInDoubt) == (kind is CommitInDoubt)
    assert TOKEN not in caplog.text and stored_keys(app) == []


@pytest.mark.slow
def test_large_messages_are_spread_over_requests_until_the_store_is_full(serve):
    out = remote(forming()[0], serve(app := forming(max_bytes=40 * 2**20)[0]))
    with pytest.raises(StoreFull, match=r"max_bytes.* The first 3 messages were published"):
        out.publish_many(Customer(n, "x" * 12 * 2**20) for n in range(5))
    assert stored_keys(app) == [0, 1, 2]


def test_a_request_does_not_overtake_the_sql_outbox(serve, new_db):
    out = remote(only_app((db := new_db()).url), serve(only_app(db.url)), timeout=0.2)
    out.publish(Customer(1), db=db.connection)
    with pytest.raises(Unreachable, match="wait in its SQL outbox"):
        out.publish(Customer(2))


def test_the_server_checks_all_of_a_body(serve):
    url = serve(app := forming()[0])
    classes, pack = {"Customer": sorted(outline_of(Codecs(app)["Customer"]))}, msgpack.packb
    good = {"op": "put", "name": "Customer", "items": [pack([1, None])]}

    def body(part=(), **fields):
        return pack({"format": 1, "topology": "shop", "classes": classes, "parts": [good, good | dict(part)]} | fields)

    def post(content, key="0" * 32, kind=wire.MEDIA_TYPE, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind, "Idempotency-Key": key}
        return httpx.post(f"{url}/sources/erp", content=content, headers=headers, trust_env=False, verify=False)

    nested, many = pack(None), msgpack.ExtType(9, pack([None] * 600_000))
    for _ in range(200):
        nested = pack([msgpack.ExtType(9, nested)])
    items = [
        pack(row) for row in (["1", None], [None, None], [1], [1, None, 2], {"id": 1}, [1, msgpack.ExtType(77, b"")])
    ]
    items += [b"", b"\xdd\xff\xff\xff\xff", pack([1, None]) * 2, b"\x92\x01\xa1\xff", b"\x92\x01" + nested]
    for part in [
        *({"items": [item]} for item in items),
        *({"op": op, "items": [pack(key)]} for op in ("delete", "register") for key in (None, "x", [1], 1.5)),
        {"name": "Invoice"},
        {"name": "Unknown"},
    ]:
        assert ((refusal := post(body(part))).status_code, refusal.json()["item"]) == (422, 1), part
    for content in [
        *(body(part) for part in ({"ids": ["a", "b"]}, {"ids": [b"own"]}, {"op": "x"}, {"keys": [2]})),
        *(body({"traces": [[0, b"", b"short"]]}), body(format=3), body()[:-1], b"", b"\x81\xa1x" + b"\x91" * 100_000),
    ]:
        assert post(content).status_code == 400, content[:200]
    assert post(body({"items": [pack([1, [many, many]])]})).status_code == 413
    assert [post(body(), **wrong).status_code for wrong in ({"key": "k"}, {"kind": "a/b"}, {"token": "x"})] == [
        400,
        415,
        401,
    ]
    assert stored_keys(app) == []
    assert post(body()).json() == post(body()).json() == {"accepted": 2, "duplicates": []}
    assert post(body({"ids": ["a"]})).status_code == 422 and stored_keys(app) == [1, 1]


def forming_app():
    return forming()[0]


@pytest.mark.slow
def test_each_message_lands_once_through_a_kill_of_the_server(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    file, app = app_file(forming_app)
    run = start("run", file, "--http", port)
    out, results = remote(forming_app(), url_of(run), AsyncPublisher, timeout=120), []

    is_over = threading.Event()

    def kill_and_restart():
        try:
            wait_until(lambda: len(results) > 50)
            run.kill()
            before = len(results)
            run.restart()
            wait_until(lambda: len(results) > before + 50)
        finally:
            is_over.set()

    async def keep_publishing(first):
        for key in takewhile(lambda _: not is_over.is_set(), count(first, 10)):
            results.append(await out.publish(Customer(key)))

    async def main():
        await asyncio.gather(asyncio.to_thread(kill_and_restart), *map(keep_publishing, range(10)))

    asyncio.run(main())
    wait_for_count(app, len(results))
    wait_until(lambda: not status_of(app).total("queued"))
    assert all(results) and status_of(app).total("applied") == len(results)
