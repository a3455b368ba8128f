"""No messaging at all: `executemany` in one process, with a 64 MB cache and 4,096 rows a transaction."""

from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

from bench import orders
from bench.measure import Go, Result, measure


def _insert(go: Go, url: str, workload: orders.Workload) -> None:
    db, objects = orders.connect(url), workload.prepared()
    db.execute("PRAGMA cache_size = -65536")
    go()
    for cls, group in groupby(objects, type):
        while rows := list(map(orders.ROW_OF[cls], islice(group, 4096))):
            db.execute("BEGIN")
            db.executemany(orders.upsert(orders.TABLES[cls]), rows)
            db.execute("COMMIT")


def run(workload: orders.Workload, url: str, folder: Path) -> Result:
    with closing(orders.connect(url)) as db:
        return measure(workload.size, lambda: orders.landed(db), _insert, url, workload)
