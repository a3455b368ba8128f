"""Schedules and cancels over HTTP, from Restante's own publisher and from any other program."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from restante.runtime.store import opening, schedule
from restante.runtime.store.folder import Folder
from tests.cluster import test_remote_publisher
from tests.cluster.test_remote_publisher import TOKEN, remote
from tests.support import Customer
from tests.unit.test_async_publisher import forming

_token, proxy, serve = test_remote_publisher._token, test_remote_publisher.proxy, test_remote_publisher.serve
THEN = datetime(2100, 1, 1, tzinfo=UTC)


def scheduled(app):
    with opening.open_node(Folder(app.data_dir)).read() as txn:
        return [(each.key, each.is_delete, each.due == THEN.timestamp()) for each in schedule.page(txn)]


def test_a_cancel_that_is_sent_again_gets_its_first_answer_and_cancels_nothing_more(serve, proxy, monkeypatch):
    url = serve(app := forming()[0])
    with remote(forming()[0], url) as out, remote(forming()[0], proxy(url, "lose the answer")) as unlucky:
        out.publish_many([Customer(1), Customer(1), Customer(2)], at=THEN)
        out.delete(Customer, 3, after=timedelta(days=1))
        attempt = unlucky._remote._attempt

        def attempt_and_schedule(*arguments):
            outcome = attempt(*arguments)
            out.publish(Customer(1), at=THEN, id="anew")
            return outcome

        monkeypatch.setattr(unlucky._remote, "_attempt", attempt_and_schedule)
        assert unlucky.cancel(Customer, 1) == 2
    assert scheduled(app) == [(3, True, False), (2, False, True), (1, False, True)]


@pytest.fixture
def api(serve, stack):
    url, headers = serve(app := forming()[0]), {"Authorization": f"Bearer {TOKEN}"}
    return app, stack.enter_context(httpx.Client(base_url=f"{url}/sources/erp", headers=headers, trust_env=False))


def test_a_request_schedules_and_cancels(api):
    (app, client), at, once = api, {"at": THEN.isoformat()}, {"Idempotency-Key": "k"}
    assert client.post("/Customer", params=at, json=[{"id": 1}, {"id": 2}]).json() == {"accepted": 2, "duplicates": []}
    assert client.delete("/Customer/3?after=1800.5", headers={"Idempotency-Key": "d"}).status_code == 200
    assert client.delete("/Customer/3?after=5", headers={"Idempotency-Key": "d"}).status_code == 422
    assert client.post("/Customer/cancel/1", headers=once).json() == {"cancelled": 1}
    client.post("/Customer", params=at, json={"id": 1})
    assert client.post("/Customer/cancel/1", headers=once).json() == {"cancelled": None}
    assert client.post("/Customer/cancel/x").status_code in (400, 422)
    assert scheduled(app) == [(3, True, False), (2, False, True), (1, False, True)]


def test_a_time_that_is_not_understood_is_refused(api):
    app, client = api
    for query, text in {
        "?at=2100-01-01T00:00:00": "no time zone",
        "?at=2100-01-01T00:00:00+01:00": "write + as %2B",
        "?after=soon": "give seconds",
        "?after=nan": "give seconds",
        "?after=1&at=2100-01-01T00:00:00Z": "only one",
        "?after=1&after=2": "twice",
        "?aftr=5": "'after'",
        "/cancel/1?after=5": "A cancel takes none",
    }.items():
        refusal = client.post(f"/Customer{query}", json={"id": 1})
        assert refusal.status_code == 400 and text in refusal.json()["error"], query
    assert not scheduled(app)
