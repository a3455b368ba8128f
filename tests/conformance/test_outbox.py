"""A topology with a SQL outbox, and what only a database with several writers asks of that outbox."""

from contextlib import closing

import pytest

from restante import DELETED
from restante.runtime.scheduling.pool import FORMATION, Worker
from tests.support import Customer, into_list, shop

FORMER = Worker(FORMATION, "erp", 0)


def with_outbox(url):
    app = shop()
    del app.sources["erp"]
    app.source("erp", database=url).former(Customer)(lambda key: Customer(key, "formed") if key else DELETED)
    return app, into_list(app)


def only_app(url):
    return with_outbox(url)[0]


@pytest.mark.slow
def test_a_late_commit_is_neither_skipped_nor_cleaned_away(harness, new_db):
    app, seen = with_outbox((db := new_db("postgres")).url)
    exchange = harness(app)
    out, driven = exchange.publisher(), exchange._exchange
    out.publish(Customer(0), db=db.connection)
    with closing(db.connect()) as late, closing(db.connect()) as undone:
        for connection, key in ((late, 1), (db.connection, 2), (undone, 3)):
            connection.execute("BEGIN")
            out.publish(Customer(key), db=connection)
        db.connection.commit()
        undone.rollback()
        driven.step(FORMER)  # it has read 0 and 2, and not yet removed them
        late.commit()
    driven.step(FORMER)
    driven.restart(FORMER)
    exchange.advance(86400 / 100)
    assert sorted(message.id for message in seen) == [0, 1, 2]
