"""No messaging at all: `executemany` in one process, a transaction for each 1,000 rows."""

from contextlib import closing
from itertools import groupby
from pathlib import Path

from bench import orders
from bench.measure import Go, Result, measure


def _insert(go: Go, url: str, workload: orders.Workload) -> None:
    db = orders.connect(url)
    tables = {cls: list(map(orders.ROW_OF[cls], group)) for cls, group in groupby(workload.objects(), type)}
    go()
    for cls, rows in tables.items():
        for start in range(0, len(rows), 1000):
            db.execute("BEGIN")
            db.executemany(orders.upsert(orders.TABLES[cls]), rows[start : start + 1000])
            db.execute("COMMIT")


def run(workload: orders.Workload, url: str, folder: Path) -> Result:
    with closing(orders.connect(url)) as db:
        return measure(workload.size, lambda: orders.landed(db), _insert, url, workload)
