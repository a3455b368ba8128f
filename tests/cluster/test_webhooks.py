"""Other people's webhooks, in a service of the user's own and under `restante run --http`."""

import gzip
import hmac
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.testclient import TestClient

from restante import Publisher, RestanteError, Topology, TopologyError, Unavailable, Webhooks
from restante.actors.driven import DrivenExchange
from restante.actors.wiring import prepared_context
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.topology.decoders import SERVED_PATHS
from restante.topology.validation import validate
from tests.servers import wait_until
from tests.support import Customer, app_file, into_list, shop, status_of, url_of, wait_for_count, web_application


def signature(body):
    return hmac.new(b"shared", body, "sha256").hexdigest()


def is_signed(body, headers):
    return hmac.compare_digest(signature(body), headers["X-PROOF"])


def customer(body, headers):
    if body == b"crash":
        os._exit(1)
    return Customer(**json.loads(body))


def hooked(decode=customer, verify=is_signed, max_bytes=2**30, **options):
    into_list(app := shop(max_bytes=max_bytes))
    app.sources["erp"].webhook("/in", verify=verify, **options)(decode)
    return app


def post(client, body, id_="a", path="/hooks/in", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"X-Proof": signature(body), **({"Webhook-Id": id_} if id_ else {}), **headers}
    return client.post(path, content=body, headers=headers).status_code


def failures(app):
    return list(Review(prepared_context(app)).failures(Selection(["erp"])))


@pytest.fixture
def mount(stack):
    def mounted(app):
        (api := Starlette()).mount("/hooks", Webhooks(app, "erp"))
        api.add_route("/own", lambda request: Response())
        return stack.enter_context(TestClient(api))

    return mounted


def raising(error):
    def verify(body, headers):
        raise error

    return verify


@pytest.mark.parametrize(
    ("verify", "status"),
    [
        *((lambda body, headers, result=result: result, 403) for result in (None, False, 1, "yes", {"ok": False})),
        (lambda body, headers: (yield True), 403),
        (raising(ValueError("expected hunter2")), 403),
        (raising(SystemExit(0)), 403),
        (raising(Unavailable()), 503),
    ],
)
def test_only_true_lets_a_request_in(mount, caplog, verify, status):
    assert post(mount(app := hooked(verify=verify)), {"id": 1}) == status
    assert not app.data_dir.exists() and "/in" in caplog.text and "hunter2" not in caplog.text


def test_repeats_are_known_by_their_id_and_never_by_their_body(mount):
    client = mount(app := hooked())
    assert [post(client, {"id": 1}, id_) for id_ in ("a", "a", "b", None)] == [200] * 4
    assert [status_of(app).total(state) for state in ("queued", "duplicate", "failed")] == [2, 1, 1]
    assert "id=lambda" in failures(app)[0].error
    review = Review(prepared_context(app := hooked(id=lambda body, headers: json.loads(body)["id"])))
    assert review.decide("retry", failures(app)) == {"done": 1}
    assert post(mount(app), {"id": 1}, "c") == 200 and status_of(app).total("queued") == 3


def test_a_rejected_body_is_kept_once_and_without_secrets(mount):
    client = mount(app := hooked())
    secrets = dict.fromkeys(["Authorization", "Cookie", "Proxy-Authorization", "X-Api-Key", "X-Hub-Token"], "hunter2")
    assert [post(client, b"\xff", **secrets, Topic="saved") for _ in range(2)] == [200, 200]
    (failure,), stored = failures(app), prepared_context(app).folder.node.read_bytes()
    assert failure.body == "\\xff" and failure.headers["topic"] == "saved"
    assert b"hunter2" not in stored and signature(b"\xff").encode() not in stored


def test_limits(mount, monkeypatch):
    client = mount(app := hooked(max_bytes=2**20))
    assert post(client, gzip.compress(b'{"id": 1}'), **{"Content-Encoding": "gzip"}) == 200 and not failures(app)
    assert post(client, b" " * (32 * 2**20 + 1)) == 413
    assert post(client, gzip.compress(b" " * (32 * 2**20 + 1), 1), **{"Content-Encoding": "gzip"}) == 413
    statuses = [post(client, {"id": n, "email": "x" * 100_000}, f"large {n}") for n in range(15)]
    assert set(statuses) == {200, 429} and status_of(app).total("queued") == 1 + statuses.count(200)
    assert post(client, b"{" * 100_000, "broken") == 429
    monkeypatch.setattr("restante.web.webhooks._HELD_BYTES", 100_000)
    assert [post(client, b" " * size, **{"X-Proof": ""}) for size in (50_000, 10, 10)] == [429, 403, 403]
    assert [client.get(f"/hooks{path}").status_code for path in ("/in", "/", "/api/overview")] == [405, 404, 404]


def test_a_slow_decoder_holds_up_no_other_request(mount):
    entered, released = threading.Event(), threading.Event()

    def decode(body, headers):
        if headers["webhook-id"] == "slow":
            entered.set()
            assert released.wait(30)
        return customer(body, headers)

    client = mount(app := hooked(decode))
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(post, client, {"id": 1}, "slow") for _ in range(5)]
        assert entered.wait(30) and client.get("/own").status_code == post(client, {"id": 2}) == 200
        assert not any(each.done() for each in slow)
        released.set()
    assert {each.result() for each in slow} == {200} and status_of(app).total("queued") == 2 and not failures(app)


def test_a_decoder_that_hangs_fails_its_request_and_a_verifier_refuses_it(mount, stack):
    stack.callback((released := threading.Event()).set)
    assert post(mount(app := hooked(verify=lambda *_: released.wait(), timeout=0.05)), {"id": 1}) == 503
    assert post(mount(app := hooked(lambda *_: released.wait(), timeout=0.5)), {"id": 1}) == 200
    assert "past its timeout" in failures(app)[0].error


@pytest.mark.slow
def test_with_no_data_folder_requests_go_through_the_sql_outbox_in_order(mount, new_db, kind, stack):
    url = new_db(kind).url

    def made(folder):
        app = Topology("shop", data_dir=Path(folder).absolute())
        app.message(key="id")(Customer)
        app.source("erp", database=url).webhook("/in", verify=is_signed)(customer)
        return app, into_list(app, classes=[Customer])

    client, out = mount(app := made("container")[0]), stack.enter_context(Publisher(app, "erp"))
    for version in "abc":
        assert {post(client, {"id": 1, "email": version}, version) for _ in range(2)} == {200}
        out.publish(Customer(1, version.upper()))
    assert post(client, b"{", "broken") == 200 and not app.data_dir.exists()
    app, seen = made("data")
    stack.callback((exchange := DrivenExchange(app, app.data_dir)).close)

    def has_all():
        exchange.now += 1
        exchange.run()
        return len(seen) == 6

    wait_until(has_all)
    assert "".join(message.email for message in seen) == "aAbBcC"
    assert [each.body for each in Review(exchange.context).failures(Selection(["erp"]))] == ["{"]


def test_paths_that_clash_are_refused():
    context = prepared_context(app := hooked())
    routes = web_application(context).routes
    only_read = {"", "static", "metrics"}  # so a webhook can share their paths
    assert {route.path.split("/")[1] for route in routes} == {"in", *only_read, *SERVED_PATHS}
    assert all("POST" not in route.methods for route in routes if route.path.split("/")[1] in only_read)
    for path in ("/", "in", "/in", "/api/x", "/health", "/a/../api", "/{any}", "/a?b", "//a", "/a\n", None):
        with pytest.raises(TopologyError):
            app.sources["erp"].webhook(path, verify=is_signed)(customer)
    with pytest.raises(TopologyError, match="verify="):
        app.sources["erp"].webhook("/other", verify=None)
    with pytest.raises(RestanteError, match="no source with a webhook"):
        Webhooks(app, "web")
    app.source("web").webhook("/in", verify=is_signed)(customer)
    with pytest.raises(TopologyError, match="at both 'erp' and 'web'"):
        validate(app)


@pytest.mark.slow
def test_run_serves_webhooks_beside_a_console_that_stays_shut_and_a_crash_does_not_loop(start):
    file, app = app_file(hooked)
    for _ in range(3):
        run = start("run", file, "--http", 0)
        with httpx.Client(base_url=url_of(run), trust_env=False) as client:
            assert post(client, {"id": 1}, path="/in") == 200
            with pytest.raises(httpx.TransportError):
                post(client, b"crash", "poison", path="/in")
        wait_until(lambda: not status_of(app).as_json()["running"])
    run = start("run", file, "--http", 0)
    with httpx.Client(base_url=url_of(run), trust_env=False) as client:
        assert post(client, b"crash", "poison", path="/in") == 200
        wait_for_count(app, 1)
        looks = ["/openapi.json", "/metrics", *(f"/api/{name}" for name in ("overview", "find", "failures"))]
        actions = ["/sources/erp/Customer", *(f"/api/{name}" for name in ("propose", "decide", "pause", "resume"))]
        assert {client.get(path).status_code for path in looks} == {401}
        assert {post(client, {"id": 2}, path=path) for path in actions} == {401}
    repeats = status_of(app).sources["erp"].classes["Customer"]["duplicate"]  # a crash may add some at the receiver
    assert "3 times" in failures(app)[0].error and repeats == 2
    assert "serves no webhook" not in run.output
