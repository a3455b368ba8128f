"""`restante sync` into PostgreSQL, beside plain COPY into the same constrained tables."""

import time
from contextlib import closing
from pathlib import Path

from bench import orders
from tests.support import restante


def fill(folder: Path, workload: orders.Workload) -> str:
    orders.create(url := f"sqlite:///{folder}/source.db")
    with closing(orders.connect(url)) as db:
        db.execute("BEGIN")
        for cls, count in workload.counts().items():
            rows = (orders.ROW_OF[cls](workload.make(cls, number)) for number in range(count))
            db.executemany(orders.upsert(orders.TABLES[cls]), rows)
        db.execute("COMMIT")
    return url


def plain_copy(source_url: str, url: str) -> float:
    """The rows are text in memory before the clock starts, so this is the server's own time."""
    with closing(orders.connect(source_url)) as source, closing(orders.connect(url)) as target:
        texts = {
            table: "".join("\t".join(map(str, row)) + "\n" for row in source.execute(f"SELECT * FROM {table}")).encode()
            for table in orders.TABLES.values()
        }
        began = time.perf_counter()
        for table, text in texts.items():
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                copy.write(text)
        return time.perf_counter() - began


def sync(source_url: str, url: str, folder: Path) -> float:
    """The whole command, its start included."""
    began = time.perf_counter()
    restante("sync", source_url, url, "--data", folder / "sync")
    return time.perf_counter() - began
