"""An operator sees and edits a stored message as today's class means it."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from restante import Delivery, Reject, Topology
from tests.support import app_file, restante


@dataclass
class Fee:
    id: int
    amount: int
    note: str


def fees(revision, has_upgrade=True):
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="id", revision=revision)(Fee)
    if revision > 1 and has_upgrade:
        app.upgrade(Fee, 1)(lambda fields: fields | {"amount": 100 * fields["amount"]})
    app.route(app.source("erp"), books := app.receiver("books", delivery=Delivery.AT_LEAST_ONCE, workers=1))

    @books.handler(Fee)
    def book(fee, ctx):
        if fee.note == "bad":
            raise Reject("no")
        print(fee)

    return app


@pytest.mark.slow
def test_an_edit_starts_from_the_upgraded_fields():
    file, _ = app_file(fees, 1)
    restante("publish", file, "erp", "Fee", "-", input='{"id": 1, "amount": 5, "note": "bad"}')
    restante("run", file, "--drain", code=3)
    edit = ("edit", "Fee", 1, "--set", "note=good")
    file, _ = app_file(fees, 2, False)
    assert restante("errors", file, "show", "--json")["errors"][0]["payload"]["amount"] == 5
    assert "cannot be upgraded" in restante("errors", file, *edit, code=2)
    file, _ = app_file(fees, 2)
    assert restante("errors", file, "show", "--json")["errors"][0]["payload"]["amount"] == 500
    restante("errors", file, *edit)
    assert "Fee(id=1, amount=500, note='good')" in restante("run", file, "--drain")
