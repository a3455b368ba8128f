"""Backlogs of awkward shapes, each into `table()` unless it needs a handler."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import make_dataclass
from pathlib import Path

from bench import orders
from bench.measure import Go, Result, measure
from restante import Cluster, Publisher, Topology
from restante.runtime.processes.loading import from_factory

CHAIN, HOT, FAN, CLASSES, RECEIVERS = SHAPES = (
    "A chain, leaf first",
    "One hot key, a handler call for each",
    "One parent, after all its children",
    "100 classes, each the child of the last, shuffled",
    "40 receivers",
)
NOTE = "n" * 170


def _tables(shape: str) -> list[str]:
    return [f"t{at}" for at in range({CLASSES: 100, FAN: 2}.get(shape, 1))]


def _urls(folder: str, shape: str) -> list[str]:
    return [f"sqlite:///{folder}/target{at}.db" for at in range(40 if shape == RECEIVERS else 1)]


def build(folder: str, shape: str) -> Topology:
    app, tables = Topology("shape", data_dir=Path(folder, "data")), _tables(shape)
    for table, parent in zip(tables, [tables[0] if shape == CHAIN else None, *tables]):
        cls = make_dataclass(table, [("id", str), ("up", str | None), ("note", str)], slots=True)
        app.message(key="id", parents=parent and {"up": parent})(cls)
    source = app.source("source")
    for at, url in enumerate(_urls(folder, shape)):
        app.route(source, receiver := app.receiver(f"r{at}", database=url))
        for name, declared in app.classes.items():
            if shape == HOT:
                receiver.handler(declared.cls)(
                    lambda one, ctx: ctx.db.execute("INSERT INTO t0 VALUES (?, NULL, '')", [one.up])
                )
            else:
                receiver.table(declared.cls, name)
    return app


def _rows(shape: str, size: int) -> Iterator[tuple[str, str, str | None]]:
    if shape == CHAIN:
        return (("t0", f"k{n:07d}", f"k{n - 1:07d}" if n else None) for n in reversed(range(size)))
    if shape == FAN:
        return (("t1", f"k{n:07d}", "k0000000") if n else ("t0", "k0000000", None) for n in reversed(range(size)))
    if shape == CLASSES:
        scattered = (n * 7919 % size for n in range(size))
        return ((f"t{n % 100}", key := f"k{n // 100:07d}", key if n % 100 else None) for n in scattered)
    return (("t0", "hot", f"k{n:07d}") if shape == HOT else ("t0", f"k{n:07d}", None) for n in range(size))


def _publish(go: Go, folder: str, shape: str, size: int) -> None:
    app = build(folder, shape)
    objects = [app.classes[name].cls(key, up, NOTE) for name, key, up in _rows(shape, size)]
    with Publisher(app, "source") as out:
        go()
        out.publish_many(objects)


def run(shape: str, size: int, folder: Path) -> Result:
    """For 40 receivers, the rate counts each copy."""
    tables, urls = _tables(shape), _urls(str(folder), shape)
    parents = [tables[0] if shape == CHAIN else None, *tables]
    schema = "".join(
        f"CREATE TABLE {name} (id TEXT PRIMARY KEY, up TEXT {f'REFERENCES {up}' if up else ''}, note TEXT);"
        f"CREATE INDEX {name}_up ON {name} (up);"
        for name, up in zip(tables, parents)
    )
    for url in urls:
        orders.create(url, schema)
    dbs = list(map(orders.connect, urls))

    def landed() -> int:
        return sum(orders.landed(db, tables) for db in dbs)

    with Cluster(from_factory(build, str(folder), shape)):
        result = measure(size * len(urls), landed, _publish, str(folder), shape, size)
    wanted = [(name, up, None) if shape == HOT else (name, key, up) for name, key, up in _rows(shape, size)]
    for db in dbs:
        with closing(db):
            found = [(name, *row) for name in tables for row in db.execute(f"SELECT id, up FROM {name} ORDER BY rowid")]
        if (found if shape == HOT else sorted(found)) != (wanted if shape == HOT else sorted(wanted)):
            raise AssertionError(f"{shape}: the target differs from what was sent.")
    return result
