"""What capture and the outbox cost an application: its commits a second, with Restante reading beside it."""

import multiprocessing
import random
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg

from restante import Publisher, Topology
from restante.connectors.sql.outbox.connections import Connection
from restante.connectors.sql.outbox.writer import OutboxRow
from restante.connectors.sql.postgres.outbox_writer import PostgresOutboxWriter
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.drafts import Drafter
from restante.runtime.publishing import sql_outbox
from restante.topology.databases import parse_database
from tests.servers import program, wait_until
from tests.support import Db, Run, app_file, status_of

WRITERS, FLUSH_MS = 16, 5
_ACCOUNTS = 10_000
_ENTRIES = "CREATE TABLE entries (id bigint PRIMARY KEY, account int, cents int);"
_SCHEMA = f"""{_ENTRIES} CREATE TABLE accounts (id int PRIMARY KEY, balance int);
    INSERT INTO accounts SELECT generate_series(1, {_ACCOUNTS}), 0"""


@dataclass
class Entry:
    id: int
    account: int
    cents: int


def ledger(source: str, target: str, data: str) -> Topology:
    app = Topology("ledger", data_dir=Path(data))
    app.message(key="id")(Entry)
    receiver = app.receiver("copy", database=target)
    receiver.table(Entry, "entries")
    app.route(app.source("bank", database=source), receiver)
    return app


def _write(number: int, url: str, outbox: tuple[str, str, str] | None, begin: float, end: float) -> int:
    """Returns how many transactions it committed between those times."""
    luck, count, made = random.Random(number), 0, 0
    with psycopg.connect(url) as db, ExitStack() as stack:
        out = stack.enter_context(Publisher(ledger(*outbox), "bank")) if outbox else None
        while (now := time.time()) < end:
            entry = Entry((made := made + 1) * WRITERS + number, luck.randint(1, _ACCOUNTS), luck.randrange(1000))
            db.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", (entry.cents, entry.account))
            db.execute("INSERT INTO entries VALUES (%s, %s, %s)", (entry.id, entry.account, entry.cents))
            if out:
                out.publish(entry, db=db)
            db.commit()
            count += now >= begin
    return count


class _Recorder(Connection):
    """Notes the statements of a call with `db=`, with their parameters written out."""

    statements: list[str]

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.statements.append(psycopg.ClientCursor(self._db).mogrify(sql, parameters or None))
        super().run(sql, parameters)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.statements.append(sql)
        return super().rows(sql, parameters)


def _publishing(source: Db, app: Topology) -> list[str]:
    """What `publish` sends to the server, for pgbench. Each row gets a message id of its own."""
    body = sql_outbox.encode(Drafter(Codecs(app), "bank").drafts([Entry(0, 1, 1)], None), [])
    writer = PostgresOutboxWriter(parse_database(source.url), sql_outbox.reader_name(app.name, "bank"))
    db = _Recorder(source.connection, "format", psycopg.Cursor)
    for _ in range(2):  # the first makes the table
        db.statements = []
        assert writer.insert(db, OutboxRow(sql_outbox.new_nonce(), writer.reader, body))
    written = f"'\\x{body.hex()}'::bytea"
    anew = f"overlay({written} PLACING int8send(:id::bigint) FROM {len(body) - 12})"
    assert written in db.statements[-1]
    return [statement.replace(written, anew) for statement in db.statements]


def _pgbench(url: str, folder: Path, extra: list[str], seconds: float) -> float:
    (script := folder / "script.sql").write_text(
        f"\\set account random(1, {_ACCOUNTS})\n\\set id random(1, {2**62})\nBEGIN;\n"
        "UPDATE accounts SET balance = balance + 1 WHERE id = :account;\n"
        "INSERT INTO entries VALUES (:id, :account, 1);\n" + "".join(f"{each};\n" for each in [*extra, "COMMIT"])
    )
    command = [
        program("pgbench"),
        "-n",
        f"--client={WRITERS}",
        f"--time={round(seconds) or 1}",
        f"--file={script}",
        url,
    ]
    return float(subprocess.check_output(command, text=True).partition("tps = ")[2].split()[0])


def _python(url: str, outbox: tuple[str, str, str] | None, seconds: float) -> float:
    with multiprocessing.get_context("fork").Pool(WRITERS) as pool:
        begin = time.time() + 2
        return (
            sum(pool.starmap(_write, [(at, url, outbox, begin, begin + seconds) for at in range(WRITERS)], 1)) / seconds
        )


def commit_rate(url: str, folder: Path, way: str, seconds: float, *, in_python: bool) -> float:
    """`way` is bare, outbox, or a kind of capture."""
    with ExitStack() as stack:
        source, target = (stack.enter_context(closing(Db(each))) for each in (url, f"sqlite:///{folder}/copy.db"))
        source.script(_SCHEMA)
        outbox, extra = (url, target.url, str(folder / "data")) if way == "outbox" else None, []
        if outbox:
            target.script(_ENTRIES)
            file, app = app_file(ledger, *outbox, name=str(folder / "app.py"))
            extra = _publishing(source, app)
            stack.enter_context(Run("run", file))
        elif way != "bare":
            options = "--create", "--follow", "--capture", way, "--data", folder / "data"
            stack.enter_context(Run("sync", url, target.url, *options))
            wait_until(lambda: target.count("accounts") == _ACCOUNTS)
        rate = _python(url, outbox, seconds) if in_python else _pgbench(url, folder, extra, seconds)
        if outbox:
            wait_until(lambda: status_of(app).total("applied", "superseded") == source.count("entries") + 1, every=0.2)
        elif way != "bare":
            wait_until(lambda: target.count("entries") == source.count("entries"), every=0.2)
    return rate
