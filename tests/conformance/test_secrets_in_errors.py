"""An error that quotes a message does not show its secrets."""

import pydantic
import pytest

from restante import Retry, Topology

TOKEN = "sk_live_it's" + "0123456789" * 9


class Account(pydantic.BaseModel):
    id: int
    token: pydantic.SecretStr
    keys: list[pydantic.SecretBytes] = []


def with_account(url):
    (app := Topology("shop")).message(key="id")(Account)
    app.route(app.source("erp"), receiver := app.receiver("crm", database=url, retry=Retry(2)))
    return app, receiver


@pytest.mark.parametrize("column", ["varchar(16)", "int", "text, name text NOT NULL"])
def test_a_table_that_refuses_a_row(harness, new_db, caplog, column):
    db = new_db("postgres", f"CREATE TABLE accounts (id int PRIMARY KEY, keys bytea[], token {column})")
    app, receiver = with_account(db.url)
    receiver.table(Account, "accounts")
    (exchange := harness(app, raises=False)).publish(Account(id=1, token=TOKEN, keys=[b"hunter2"]))
    exchange.advance(3600)
    (failure,) = exchange.failures()
    assert "**********" in failure.error
    assert not any(part in repr(failure) + caplog.text for part in ("sk_live", "456789", b"hunter2".hex()))


def test_a_handler_that_raises(harness, new_db, caplog):
    app, receiver = with_account(new_db().url)
    receiver.handler(Account)(lambda account, ctx: int(account.token.get_secret_value()))
    (exchange := harness(app, raises=False)).publish(Account(id=1, token="pin!"))
    exchange.advance(3600)
    (failure,) = exchange.failures()
    assert failure.error.endswith("with base 10: '**********'") and "pin!" not in repr(failure) + caplog.text


def test_a_password_in_a_urls_query_and_bytes_inside_json(harness, new_db):
    class Link(pydantic.BaseModel):
        id: int
        dsn: pydantic.PostgresDsn
        keys: list[pydantic.SecretBytes]

    db = new_db("postgres", "CREATE TABLE links (id int PRIMARY KEY CHECK (id > 1), dsn text, keys jsonb)")
    (app := Topology("shop")).message(key="id")(Link)
    app.route(app.source("erp"), receiver := app.receiver("crm", database=db.url))
    receiver.table(Link, "links")
    exchange = harness(app, raises=False)
    exchange.publish(Link(id=1, dsn="postgresql://me@host/db?sslmode=require&password=swordfish", keys=[b"hunter2"]))
    exchange.drain()
    (failure,) = exchange.failures()
    assert "Failing row" in failure.error and "swordfish" not in repr(failure) and "aHVudGVy" not in repr(failure)
