"""Puts the differences between two databases into the exchange."""

from collections.abc import Iterator
from itertools import islice

from restante.runtime.keys import digest
from restante.runtime.publisher import Publisher
from restante.syncing import mirror
from restante.syncing.comparison import EXTRA, Comparison
from restante.topology.app import Topology
from restante.topology.lineage import Lineage


def send_differences(app: Topology, comparison: Comparison) -> None:
    """Only keys are registered. Each row is then read as it is by that time, so a repair undoes no newer change."""
    tables = app.sources[mirror.SOURCE].tables
    with Publisher(app, mirror.SOURCE) as out:
        for name in sorted(tables, key=Lineage(app).depth):
            mapping, differences = tables[name], comparison.differences(name)
            if mapping.is_bag:
                out.publish_many(_copies(app, name, comparison))
                continue
            while page := list(islice(differences, 4096)):
                out.register(name, *(values[0] if len(values) == 1 else tuple(values) for _, values in page))


def _copies(app: Topology, name: str, comparison: Comparison) -> Iterator[object]:
    """A table with no key has no former, so its rows are published with the count that each should have."""
    mapping = app.sources[mirror.SOURCE].tables[name]
    for kind, (*fields, copies) in comparison.differences(name):
        stored = fields[: len(mapping.stored)]
        if kind == EXTRA:
            fields, copies = [*stored, *[None] * len(mapping.derived)], 0
        yield mapping.message_class.cls(*fields, digest(stored), copies, False)
