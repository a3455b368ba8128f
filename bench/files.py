"""The orders workload as three CSV files, dropped into a folder or given to `restante publish`."""

import csv
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path

import msgspec

from bench import app, orders
from bench.measure import Go, Result, measure
from bench.orders import Workload
from restante import Cluster, Topology
from restante.cli.files import publish_file
from restante.runtime.processes.loading import from_factory


def build(folder: str, url: str, is_dropped: bool) -> Topology:
    topology = app.build(folder, url, msgspec.structs.astuple(app.Way()), ())
    for cls, table in orders.TABLES.items() if is_dropped else ():
        topology.sources["shop"].files(Path(folder, f"{table}.csv"), cls, settle=0)
    return topology


def _send(go: Go, folder: str, url: str, is_dropped: bool, workload: Workload) -> None:
    paths = {cls: Path(folder, f"{table}.part") for cls, table in orders.TABLES.items()}
    with ExitStack() as stack:
        writers = {cls: csv.writer(stack.enter_context(path.open("w", newline=""))) for cls, path in paths.items()}
        for cls, writer in writers.items():
            writer.writerow(field.name for field in fields(cls))
        for one in workload.objects():
            writers[type(one)].writerow(orders.ROW_OF[type(one)](one))
    topology = build(folder, url, is_dropped)
    go()
    for cls, path in paths.items():
        if is_dropped:
            path.rename(path.with_suffix(".csv"))
        else:
            publish_file(topology, "shop", cls.__name__, path)


def run(workload: Workload, url: str, folder: Path, *, is_dropped: bool) -> Result:
    arguments = (str(folder), url, is_dropped)
    with Cluster(from_factory(build, *arguments)), closing(orders.connect(url)) as db:
        return measure(workload.size, lambda: orders.landed(db), _send, *arguments, workload)
