"""Publishing over HTTP."""

import asyncio
import gzip
import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import anyio
import httpx
import msgpack
import pydantic
import pytest
from starlette.requests import Request

from restante import Topology
from restante.web.replies import Refusal, body_of
from tests.servers import wait_until
from tests.support import app_file, into_list, restante, status_of, url_of, wait_for_count

WIDE = "1234567890123456789012345678.9012345678"


@dataclass
class Payment:
    id: int
    amount: Decimal = Decimal(0)
    extra: Any = None


def paying(max_bytes=2**30):
    app = Topology("pay", data_dir=Path("data").absolute(), max_bytes=max_bytes)
    app.message(key="id", scope="shared")(Payment)
    app.source("erp")
    into_list(app, classes=[Payment], before=lambda payment: print(payment))
    app.route(app.source("web"), app.receivers["warehouse"])
    return app


@pytest.fixture
def serve(start, stack):
    def served(*arguments, factory=paying):
        file, app = app_file(factory, *arguments)
        run = start("run", file, "--http", 0)
        headers = {"Authorization": f"Bearer {restante('token', file, 'erp').strip()}"}
        return (
            app,
            run,
            stack.enter_context(httpx.Client(base_url=url_of(run), headers=headers, trust_env=False)),
        )

    return served


def post(client, body, kind="application/json", path="/sources/erp/Payment", **headers):
    return client.post(path, content=body, headers={"Content-Type": kind, **headers})


def test_each_format_is_taken_singly_and_in_bulk_and_outlives_a_kill(serve):
    app, run, client = serve()
    for kind, body, count in [
        ("application/json; charset=utf-8", '\ufeff {"id": 1}', 1),
        ("application/json", json.dumps([{"id": n} for n in range(10_000)]), 10_000),
        ("application/x-ndjson", '{"id": 2}\r\n\r\n{"id": 3}\r\n', 2),
        ("application/msgpack", msgpack.packb({"id": 4}), 1),
        ("application/msgpack", msgpack.packb([{"id": 5, "amount": "1.5"}, {"id": 6}]), 2),
        ("application/json", "[]", 0),
    ]:
        assert post(client, body, kind).json() == {"accepted": count, "duplicates": []}
    assert client.delete("/sources/erp/Payment/6").json()["accepted"] == 1
    run.kill()
    restante("run", "app.py", "--drain")
    assert status_of(app).total("applied") == 10_007


def test_numbers_stay_exact(serve):
    _, run, client = serve()
    post(client, f'{{"id": {2**53 + 1}, "amount": {WIDE}, "extra": [{WIDE}, {2**70}, 1e-20]}}')
    run.wait_for(repr(Payment(2**53 + 1, Decimal(WIDE), [Decimal(WIDE), 2**70, 1e-20])))


def test_one_duplicate_does_not_spoil_a_batch(serve):
    app, _, client = serve()
    path = "/sources/erp/Payment?id=id"
    post(client, '{"id": 1}', path=path)
    assert post(client, json.dumps([{"id": n} for n in (2, 1, 3, 3)]), path=path).json() == {
        "accepted": 2,
        "duplicates": [1, 3],
    }
    many = json.dumps([{"id": n} for n in [*range(10, 9000), 1]])
    assert post(client, many, path=path).json()["duplicates"] == [8990]
    wait_for_count(app, 8993)
    assert not status_of(app).unsettled


def test_a_request_with_a_key_has_one_effect(serve):
    app, _, client = serve()
    key = {"Idempotency-Key": "k1"}
    assert [post(client, '[{"id": 1}, {"id": 1}]', **key).json()["accepted"] for _ in range(2)] == [2, 0]
    assert post(client, '[{"id": 2}]', **key).status_code == 422
    wait_for_count(app, 2)
    assert not status_of(app).unsettled


def test_a_refusal_names_its_cause_and_publishes_nothing(serve):
    app, _, client = serve()
    good = [{"id": n} for n in range(5000)]
    for body, field in [({"id": "x"}, "id"), ({"id": 1, "amuont": 1}, "amuont"), ({}, "id"), (7, None)]:
        for refusal in (
            post(client, json.dumps([*good, body])),
            post(client, msgpack.packb([*good, body]), "application/msgpack"),
        ):
            assert (refusal.status_code, refusal.json()["item"], refusal.json()["field"]) == (422, 5000, field)
    for code, refusal in [
        (400, post(client, '[{"id": 1},')),
        (400, post(client, "[]", path="/sources/erp/Payment?id=di")),
        (400, client.delete("/sources/erp/Payment/x")),
        (401, post(client, '{"id": 1}', path="/sources/web/Payment")),
        (404, post(client, "{}", path="/sources/erp/Paymnet")),
        (413, post(client, json.dumps({"id": 1, "extra": "x" * 2**24}))),
        (413, post(client, iter([b" " * 2**20] * 33))),
        (415, post(client, "id=1", "text/plain")),
        (422, post(client, b'{"id": 1, "extra": "\xc5"}')),
        (422, post(client, '{"id": 1, "extra": ' + "[" * 100_000)),
        (422, post(client, "")),
    ]:
        assert refusal.status_code == code and refusal.json()["error"]
    assert status_of(app).total("queued", "applied") == 0


def test_a_repeated_field_is_refused_in_each_format(serve):
    app, _, client = serve()
    for kind, body, field in [
        ("application/json", '[{"id": 1}, {"id": 1, "amount": 5, "id": 2}]', "id"),
        ("application/x-ndjson", '{"id": 1}\n{"id": 2, "extra": [{"a": 1, "a": 2}]}', "extra"),
        ("application/msgpack", b"\x92\x81\xa2id\x01\x82\xa2id\x01\xa2id\x02", "id"),
    ]:
        refusal = post(client, body, kind)
        assert (refusal.status_code, refusal.json()["item"], refusal.json()["field"]) == (422, 1, field)
        assert "given twice" in refusal.json()["error"]
    assert status_of(app).total("queued", "applied") == 0


def test_a_compressed_body_is_taken_within_the_limit_or_refused_by_name(serve):
    client, body = serve()[2], gzip.compress(b'[{"id": 1}, {"id": 2}]')
    assert post(client, body, **{"Content-Encoding": "gzip"}).json()["accepted"] == 2
    for code, content, encoding, says in [
        (413, gzip.compress(b" " * 2**20) * 33, "gzip", "decompressed"),
        (400, body[:-3], "gzip", "gzip"),
        (400, b"[]", "gzip", "gzip"),
        (415, body, "identity", "Content-Encoding: gzip"),
        (415, body, "br", "'br'"),
    ]:
        refusal = post(client, content, **{"Content-Encoding": encoding})
        assert refusal.status_code == code and says in refusal.json()["error"]


def test_a_full_store_answers_429(serve):
    app, _, client = serve(2**20)
    restante("pause", "app.py")
    body = json.dumps([{"id": 1, "extra": "x" * 100_000}])
    answers = []
    wait_until(lambda: answers.append(post(client, body)) or answers[-1].status_code != 200)
    assert (answers[-1].status_code, answers[-1].headers["Retry-After"]) == (429, "1")
    wait_until(lambda: status_of(app).total("queued") == len(answers) - 1)


def test_the_openapi_document_has_the_classes_of_the_tokens_source(serve):
    document = serve()[2].get("/openapi.json").json()
    assert list(document["paths"]) == [f"/sources/erp/Payment{rest}" for rest in ("", "/{key}", "/cancel/{key}")]
    schema = document["components"]["schemas"]["Payment"]
    assert (list(schema["properties"]), schema["required"]) == (["id", "amount", "extra"], ["id"])


def test_traceparent_is_honoured(collector, serve):
    app, run, client = serve()
    post(client, '{"id": 1}', traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01", tracestate="rojo=1,congo=t6")
    wait_for_count(app, 1)
    run.stop()
    assert {(span.trace_id.hex(), span.trace_state) for _, span in collector.spans()} == {
        ("ab" * 16, "rojo=1,congo=t6")
    }


def test_a_body_that_stands_still_is_given_up(monkeypatch):
    monkeypatch.setattr("restante.web.replies._PATIENCE", 0.05)
    request = Request({"type": "http", "headers": []}, anyio.sleep_forever)
    with pytest.raises(Refusal, match="stood still"):
        asyncio.run(body_of(request))


@dataclass
class Charge:
    id: int
    at: datetime


def charging():
    app = Topology("pay", data_dir=Path("data").absolute())
    app.message(key="id", version="at")(Charge)
    app.source("erp")
    into_list(app, classes=[Charge])
    return app


def test_the_version_of_a_delete_outlives_a_kill(start, stack):
    file, app = app_file(charging)
    run = start("run", file, "--http", 0)
    headers = {"Authorization": f"Bearer {restante('token', file, 'erp').strip()}", "Idempotency-Key": "one"}
    client = stack.enter_context(httpx.Client(base_url=url_of(run), headers=headers, trust_env=False))
    for query, status, words in [
        ("", 422, "needs a version"),
        ("?version=soon", 400, "soon"),
        ("?version=2026-03-04T10:00:00", 422, "time zone"),
        ("?version=2026-03-04T12:00:00+02:00", 400, "%2B"),
        ("?version=2026-03-04T12:00:00%2B02:00", 200, "accepted"),
        ("?version=2026-03-04T11:00:00Z", 422, "Idempotency-Key"),
    ]:
        answer = client.delete(f"/sources/erp/Charge/7{query}")
        assert (answer.status_code, words in answer.text) == (status, True), answer.text
    described = client.get("/openapi.json").json()["paths"]["/sources/erp/Charge/{key}"]["delete"]
    assert [each["name"] for each in described["parameters"] if each["required"]] == ["key", "version"]
    wait_for_count(app, 1)
    run.restart()
    restante("publish", file, "erp", "Charge", "-", input='{"id": 7, "at": "2026-03-04T09:59:59.999999Z"}')
    wait_for_count(app, 1, "superseded")
    assert "has been deleted (a message whose at is before 2026-03-04T10:00:00+00:00" in restante(
        "why", file, "Charge", 7
    )


class Refund(pydantic.BaseModel):
    id: int = pydantic.Field(alias="refundId")
    cents: Annotated[int, pydantic.Field(gt=0), pydantic.AfterValidator(lambda euros: euros * 100)]


def refunding():
    app = Topology("pay", data_dir=Path("data").absolute())
    app.message(key="id")(Refund)
    app.source("erp")
    into_list(app, classes=[Refund], before=lambda refund: print(repr(refund), flush=True))
    return app


def test_a_pydantic_model_is_described_and_validated_once(serve):
    app, run, client = serve(factory=refunding)
    schema = client.get("/openapi.json").json()["components"]["schemas"]["Refund"]
    assert schema["required"] == ["refundId", "cents"] and schema["properties"]["cents"]["exclusiveMinimum"] == 0
    refused = client.post("/sources/erp/Refund", json=[{"refundId": 1, "cents": 1}, {"refundId": 2, "cents": 0}])
    assert (refused.status_code, refused.json()["item"], refused.json()["field"]) == (422, 1, "cents")
    taken = client.post("/sources/erp/Refund?id=refundId", json=[{"refundId": 1, "cents": 2}] * 2)
    assert taken.json() == {"accepted": 1, "duplicates": [1]}
    wait_for_count(app, 1)
    wait_until(lambda: "Refund(id=1, cents=200)" in run.output)


@dataclass
class Article:
    sku: str

    def __post_init__(self):
        self.sku = self.sku.upper()


def with_articles():
    app = Topology("pay", data_dir=Path("data").absolute())
    app.message(key="sku")(Article)
    app.source("erp")
    into_list(app, classes=[Article])
    return app


def test_a_delete_of_a_key_that_its_class_has_rewritten_is_refused(serve):
    _, _, client = serve(factory=with_articles)
    assert post(client, msgpack.packb({"sku": "ab"}), "application/msgpack", "/sources/erp/Article").is_success
    refused = client.delete("/sources/erp/Article/ab")
    assert refused.status_code == 422 and "another key of 'ab'" in refused.text
    assert client.delete("/sources/erp/Article/AB").is_success
