"""What many tests need: databases, the command line, and a small shop."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from restante import Topology
from restante.runtime.operations.status import StatusReader
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.store.folder import Folder
from tests.servers import wait_until

ROOT = Path(__file__).parents[1]
RESTANTE = str(Path(sys.executable).with_name("restante"))


class Db:
    def __init__(self, url):
        self.url = url
        self.is_sqlite = url.startswith("sqlite")
        self.path = Path(url.removeprefix("sqlite:///")) if self.is_sqlite else None
        self.connection = self.connect()

    def connect(self):
        if not self.is_sqlite:
            import psycopg

            return psycopg.connect(self.url, autocommit=True, options="-c TimeZone=UTC", prepare_threshold=None)
        connection = sqlite3.connect(self.path, isolation_level=None, timeout=60, check_same_thread=False)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    def script(self, sql):
        if sql:
            self.connection.executescript(sql) if self.is_sqlite else self.connection.execute(sql)

    def marked(self, sql):
        return sql if self.is_sqlite else sql.replace("?", "%s")

    def __call__(self, sql, *parameters):
        cursor = self.connection.execute(*(self.marked(sql), parameters) if parameters else [sql])
        return cursor.fetchall() if cursor.description else []

    def column(self, sql):
        return [row[0] for row in self(sql)]

    def count(self, table):
        return self(f"SELECT count(*) FROM {table}")[0][0]

    def close(self):
        self.connection.close()


@dataclass
class Customer:
    id: int
    email: str | None = None


@dataclass
class Invoice:
    id: int
    customer_id: int | None
    total: int = 0


@dataclass
class Line:
    id: int
    invoice_id: int


TABLES = {Customer: "customers", Invoice: "invoices", Line: "lines"}


def shop_schema(action="NO ACTION"):
    return f"""
        CREATE TABLE customers (id bigint PRIMARY KEY, email text UNIQUE);
        CREATE TABLE invoices (
            id bigint PRIMARY KEY, customer_id bigint REFERENCES customers ON DELETE {action}, total int
        );
        CREATE TABLE lines (id bigint PRIMARY KEY, invoice_id bigint NOT NULL REFERENCES invoices ON DELETE {action});
    """


def shop(priorities=(5, 5, 5), latest_wins=False, **options):
    """The three classes and the source "erp"."""
    app = Topology("shop", **{"data_dir": Path("data").absolute(), **options})
    for cls, parents, priority in zip(TABLES, ({}, {"customer_id": Customer}, {"invoice_id": Invoice}), priorities):
        app.message(key="id", parents=parents, priority=priority, latest_wins=latest_wins)(cls)
    app.source("erp")
    return app


def into_tables(app, url, name="warehouse", where=None, **options):
    receiver = app.receiver(name, database=url, **options)
    for cls, table in TABLES.items():
        receiver.table(cls, table)
    app.route(app.sources["erp"], receiver, where=where)
    return app


def table_shop(url, workers=None):
    return into_tables(shop(), url, workers=workers)


def into_list(app, name="warehouse", classes=tuple(TABLES), before=lambda message: None, **options):
    """Returns the list that gets each message, and (class, key) for each delete."""
    from restante import Delivery

    seen, receiver = [], app.receiver(name, **{"delivery": Delivery.AT_LEAST_ONCE, "workers": 1, **options})
    for cls in classes:
        receiver.handler(cls)(lambda message, ctx: seen.append(before(message) or message))
        receiver.handler(cls, on="delete")(lambda key, ctx, cls=cls: seen.append((cls, key)))
    app.route(app.sources["erp"], receiver)
    return seen


def shared_customers():
    """Two sources, erp and web, with one space of keys; and the list that gets their messages."""
    app = Topology("shop")
    app.message(key="id", scope="shared")(Customer)
    app.source("erp")
    seen = into_list(app, classes=[Customer])
    app.route(app.source("web"), app.receivers["warehouse"])
    return app, seen


def app_file(factory, *arguments, name="app.py"):
    """A file that declares the factory's topology, and that topology."""
    text = f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom {factory.__module__} import {factory.__name__}\n"
    Path(name).write_text(f"{text}app = {factory.__name__}(*{arguments!r})\n")
    return name, factory(*arguments)


def restante(*arguments, code=0, input=None, env=None):
    """All that the command printed. It must end with that code, and never with a traceback of its own."""
    command = [RESTANTE, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, input=input or "", env=environment)
    output = done.stdout + done.stderr * ("--json" not in arguments or done.returncode != code)
    assert done.returncode == code, output
    assert code != 2 or "Traceback" not in output
    return json.loads(output) if "--json" in arguments else output


def web_application(context):
    """What `run --http` serves, for a test that calls it in its own process."""
    from restante.web.console.api import Console
    from restante.web.server import application
    from restante.web.tokens import Tokens

    return application(context, tokens := Tokens(context), Console(context, tokens, "app.py"))


def url_of(run):
    return re.findall(r"Console: (\S+)/", run.output)[-1]  # with port 0, a first copy has had another


def status_of(app):
    return StatusReader(app).inspect()


def wait_for_count(app, count, state="applied", seconds=60):
    reader = StatusReader(app)
    wait_until(lambda: reader.read().total(state) >= count, seconds)


def worker_pids(app):
    folder = Folder(app.data_dir)
    return {str(worker): Heartbeat(folder.heartbeat(worker)).pid for worker in Layout(app).workers}


def kill(pid):
    with suppress(ProcessLookupError):
        if pid:
            os.kill(pid, signal.SIGKILL)


def is_gone(process):
    """A process that ends loses its memory, then its pipes and locks, and only then shows as a zombie. The first of
    these counts, since it runs no code after that. Its command line is in that memory."""
    try:
        return not process.is_running() or not process.cmdline()
    except psutil.NoSuchProcess:
        return True


class Run:
    """`restante ...` in the background."""

    def __init__(self, *arguments, env=None, prefix=(), until=("is running", "Following")):
        self._command = [*prefix, RESTANTE, *map(str, arguments)]
        self._env = {**os.environ, **(env or {})}
        self._until = until
        self.start()

    def start(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, env=self._env)
        if self._until:
            wait_until(lambda: self.process.poll() is not None or any(text in self.output for text in self._until))
            assert self.process.poll() is None, self.output

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**22, 0).decode()

    def wait_for(self, text):
        wait_until(lambda: text in self.output)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def kill(self):
        others = self.descendants()
        self.process.kill()
        self.process.wait()
        wait_until(lambda: all(map(is_gone, others)))

    def restart(self):
        self.kill()
        self._log.close()
        self.start()

    def kill_one(self, random):
        """Any process but the launcher. That gives up if kills hit many starts in a row, and is then started again."""
        if self.process.poll() is not None and "The cluster failed to start" in self.output:
            self.restart()
        elif others := self.descendants():
            kill(random.choice(others).pid)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def followed_spec(pair, workers, creates=False):
    """What `sync --follow` would run, for a test that drives the cluster itself."""
    with pair.surveying(follows=True, workers=workers) as survey:
        pair.check(survey, creates=creates)
        return pair.plan(survey, creates=creates).spec
