"""A quick set of seeds, and proof that the simulation notices a rule that is broken."""

import pytest

from restante.runtime.applying.receipts import Receipts
from restante.runtime.rules import deletes, mailbox, readiness
from restante.runtime.rules.streams import Fit
from restante.runtime.stages import receiving
from tests.simulation.world import simulate

RARE = (418, 662, 1896, 2647, 3845)  # skipped versions that meet a delete or a crash


@pytest.mark.parametrize("seeds", [range(100), range(100, 200), RARE])
def test_every_promise_holds(seeds):
    assert all(map(simulate, seeds))


def _forgetful(lock=Receipts.lock):
    return lambda receipts: lock(receipts) and {}


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (readiness, "is_met", lambda ledger, parent, mid: True, "promise 2"),
        (deletes, "referrers_of", lambda ledger, obj, mid: 0, "promise 2"),
        (receiving, "fit", lambda cursor, previous, first: Fit.NEXT, "promise 1"),
        (Receipts, "lock", _forgetful(), "promise [45]"),
        (readiness, "promote", lambda ledger, parents, priority: None, "promise 6"),
        (mailbox, "FAIR_TURN", 1, "promise 6"),
    ],
    ids=["children first", "early deletes", "repeats kept", "receipts ignored", "no inheritance", "no priority"],
)
def test_a_broken_rule_is_caught(monkeypatch, owner, name, broken, promise):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=rf"seed \d+ .*{promise}"):
        for seed in range(300):
            simulate(seed)
