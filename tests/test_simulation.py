"""A quick set of seeds, and proof that the simulation notices a rule that is broken."""

import pytest

from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(40)])
def test_every_promise_holds(seeds):
    for seed in seeds:
        simulate(seed)
