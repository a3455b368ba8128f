"""A parent is deleted at its source before the receiver could fetch it."""

import pytest

from restante import (
    DELETED,
    Deletion,
    Topology,
)
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.operations.root_causes import root_causes
from restante.testing import Harness
from tests.support import TABLES, Customer, Invoice, Line, into_list, shop_schema


def late_handlers(new_db, is_from_tables):
    """Customer 3 was there before the receiver."""
    source = new_db("sqlite", shop_schema())
    app = Topology("shop")
    for cls, parents in ((Customer, {}), (Invoice, {"customer_id": Customer}), (Line, {"invoice_id": Invoice})):
        app.message(key="id", parents=parents)(cls)
    erp = app.source("erp", database=source.url)
    for cls, table in TABLES.items() if is_from_tables else ():
        erp.table(cls, table)
    if not is_from_tables:
        erp.former(Customer)(lambda key: DELETED if key == 3 else Customer(key))
    seen = into_list(app)
    return app, seen, source


@pytest.mark.parametrize("is_deleted_at_once", [False, True])
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_rows_later_state_supersedes_one_whose_parent_has_gone(new_db, caplog, is_moved, is_deleted_at_once):
    app, seen, source = late_handlers(new_db, is_from_tables=True)
    source.script("INSERT INTO customers VALUES (4, 'b')")
    with Harness(app, raises=False) as harness:
        harness.publish(Invoice(1, 3), Line(1, 1))
        later = [Invoice(1, 4)] if is_moved else [Deletion(Line, 1), Deletion(Invoice, 1)]
        if not is_deleted_at_once:
            harness.drain()
        harness.publish(*later, Deletion(Customer, 3))
        harness.drain()
        assert harness.counts().keys() == {"applied", "superseded"}
    expected = [Invoice(1, 4), Line(1, 1)] if is_moved else [(Line, 1), (Invoice, 1)]
    assert all(each in seen for each in expected) and Invoice(1, 3) not in seen
    if not is_moved:  # a move may have to wait for its new parent first
        assert ("failed at" in caplog.text) != is_deleted_at_once


def test_a_published_version_whose_parent_has_gone_waits_to_be_discarded(new_db):
    app, seen, _ = late_handlers(new_db, is_from_tables=False)
    with Harness(app, raises=False) as harness:
        harness.publish(Invoice(1, 3), Invoice(1, 4), Deletion(Customer, 3))
        harness.drain()
        causes = root_causes(harness._context, ["warehouse"]).largest
        assert all("deleted before this receiver had it" in cause.text for cause in causes)
        assert {cause.remedy for cause in causes} == {"restante errors APP discard --at warehouse Invoice 1"}
        Review(harness._context).discard(Selection(["warehouse"], "Invoice"))
        harness.drain()
        assert harness.counts() == {"applied": 3, "discarded": 1}
    assert Invoice(1, 4) in seen and (Customer, 3) in seen
