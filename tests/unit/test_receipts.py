"""A restore is noticed by whichever worker comes first, also by one that has never committed."""

import shutil
from pathlib import Path

import pytest

from restante.actors.driven import DrivenExchange
from restante.runtime.operations.status import StatusReader
from restante.runtime.stages.base import StepResult
from tests.support import Customer, shop_schema, table_shop

STORE = Path("data/store")


def run_without(worker, app, *ids):
    """Returns the problems that `status` shows afterwards."""
    exchange = DrivenExchange(app, STORE.parent.absolute())
    try:
        exchange.publishers["erp"].publish_many(map(Customer, ids))
        exchange.run(
            lambda each: StepResult() if str(each) == f"processing/warehouse/{worker}" else exchange.step(each)
        )
        return " ".join(StatusReader(exchange.context.app).read().problems)
    finally:
        exchange.close()


@pytest.mark.parametrize(("restored", "reason"), [("folder", "does not know"), ("target", "fewer commits")])
def test_a_worker_halts_for_what_another_workers_receipt_shows(new_db, kind, restored, reason):
    db = new_db(kind, shop_schema())
    app = table_shop(db.url, workers=2)
    assert not run_without(1, app, 0)
    shutil.copytree(STORE, "backup")
    assert not run_without(1, app, 1)
    if restored == "folder":
        shutil.rmtree(STORE)
        shutil.copytree("backup", STORE)
    else:
        db("UPDATE restante_receipts SET serial = serial - 1")
    assert reason in run_without(0, app, 2, 3)
    assert db.count("customers") == 2
