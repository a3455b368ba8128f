"""What operators are told of a store that is damaged, or whose records contradict each other."""

import os
import random
import shutil
from pathlib import Path

import anyio
import httpx
import pytest

from restante import Reject, RestanteError
from restante.actors import wiring
from restante.actors.driven import DrivenExchange
from restante.cli import check_run, status_view, why_view
from restante.cli.errors_view import Errors
from restante.runtime.operations import audit
from restante.runtime.operations.failures import Selection
from restante.runtime.store import local_pool, node, opening
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import LmdbFile
from restante.runtime.store.local_pool import ARRIVALS, FRAMES, LEDGER, META
from tests.support import Customer, Invoice, Line, app_file, into_list, restante, shop, status_of, web_application

TOKEN = "a token for the console"


def refusing(message):
    if message == Customer(2):
        raise Reject("no")


def two_receivers():
    app = shop()
    for name in ("one", "two"):
        into_list(app, name, before=refusing)
    return app


@pytest.fixture
def context(monkeypatch):
    """With messages that are applied, failed, behind and waiting, and others in the local pool and the outbox."""
    monkeypatch.setenv("RESTANTE_CONSOLE_TOKEN", TOKEN)
    exchange = DrivenExchange(app := app_file(two_receivers)[1], app.data_dir)
    out = exchange.publishers["erp"]
    out.publish_many([Customer(1), Customer(2), Customer(2, "later"), Invoice(1, 2), Invoice(2, 9)])
    exchange.run()
    out.publish(Line(1, 1))
    for worker in exchange.heartbeats:
        if not worker.owner:
            exchange.step(worker)
    out.publish(Line(2, 1))
    with exchange.context.pool("one").write() as txn:
        Journal(txn, exchange.context.layout.plan(app.receivers["one"])).checkpoint(txn)
    exchange.close()
    context = wiring.context_of(app)
    assert not audit.damage(context)
    yield close(context)
    close(context)


def close(context):
    for file in list(LmdbFile._shared.values()):
        file.close()
    return context


def console(context):
    async def ask():
        transport = httpx.ASGITransport(web_application(context))
        async with httpx.AsyncClient(transport=transport, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
            paths = ("api/overview", "api/failures", "api/find?name=Invoice&key=1", "api/actions", "metrics", "ready")
            return "".join([(await client.get(f"http://localhost/{path}")).text for path in paths])

    return anyio.run(ask)


def answers(context, capsys):
    """All that the commands and the console say. Anything but a RestanteError would be a traceback."""
    commands = [
        lambda: status_view.show(context, "app.py", as_json=False, check=True, max_age=None),
        lambda: why_view.show_causes(context, "app.py", ["one", "two"], exact=True, as_json=False),
        lambda: why_view.show_object(context, "app.py", ["one"], "Line", "1", as_json=False),
        lambda: Errors(context, Selection(context.app.endpoint_names()), as_json=False).show(100),
        lambda: print(console(context)),
        lambda: check_run._try_backlog(context.app),
    ]
    said = []
    for command in commands:
        try:
            command()
        except RestanteError as error:
            print(error)
        said.append(capsys.readouterr().out)
    return said


def clear(txn, table):
    txn.raw.drop(txn.dbs[table], delete=False)


def garble(txn, table):
    for key, record in list(txn.raw.cursor(txn.dbs[table])):
        txn.raw.put(key, record[:-1] + bytes([record[-1] ^ 1]), db=txn.dbs[table])


def miscount(txn, change):
    summary = META.get(txn, "summary")
    ready, *others = summary["counts"]["Customer"]
    META.put(txn, "summary", {**summary, "counts": {**summary["counts"], "Customer": (ready + change, *others)}})


@pytest.mark.parametrize(
    ("harm", "what", "status_sees_it"),
    [
        (garble, META.name, True),
        (garble, LEDGER["heads"].name, True),
        (garble, ARRIVALS.name, True),
        (clear, ARRIVALS.name, True),
        (miscount, -1, True),
        (miscount, 1, False),
        (clear, LEDGER["heads"].name, False),
        (clear, LEDGER["later"].name, False),
        (clear, LEDGER["frames"].name, False),
        (clear, FRAMES.name, False),
    ],
)
def test_a_harmed_pool_is_named_and_the_other_is_still_shown(context, capsys, harm, what, status_sees_it):
    with context.pool("one").write() as txn:
        harm(txn, what)
    status, *_, check = answers(context, capsys)
    named = f"{context.pool('one').path} is damaged"
    assert named in check and "restore the data folder" in check
    assert "two: Customer 2 has failed" in status and (named in status or not status_sees_it)


def test_a_damaged_payload_in_a_ledger_is_named(context, capsys):
    with context.pool("one").write() as txn:
        garble(txn, FRAMES.name)
    assert f"from 'erp' in {context.pool('one').path.name} is damaged" in answers(context, capsys)[-1]


def test_a_missing_frame_is_named_with_its_stream(context, capsys):
    with context.node.write() as txn:
        clear(txn, node.FRAMES.name)
    assert "1 Line from 'erp' in node.lmdb is damaged or missing" in answers(context, capsys)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 3 * 4096])
def test_a_file_that_was_cut_short_is_named(context, size):
    os.truncate(context.folder.pool("one"), size)
    named = f"{context.folder.pool('one').name} is damaged"
    assert named in restante("status", "app.py", "--check", code=3)
    assert named in restante("run", "app.py", "--drain", code=1)


@pytest.mark.slow
def test_a_read_that_leaves_the_file_is_named(context):
    Path("cut.py").write_text(
        "import mmap\n"
        "with open('page', 'w+b') as file:\n"
        "    file.truncate(4096)\n"
        "    page = mmap.mmap(file.fileno(), 4096)\n"
        "    file.truncate(0)\n"
        "    page[0]\n"
    )
    assert "is damaged" in restante("status", "cut.py", code=1)


def test_a_file_whose_last_pages_are_free_may_end_early(tmp_path):
    file = opening.open_report_store(tmp_path / "reports")
    for batch in range(4):
        with file.write() as txn:
            local_pool.REPORTS.put(txn, batch, "report")
    with file.write() as txn:
        for crash_report in (bytes(2**20), None):
            local_pool.CRASH_REPORTS.put(txn, 1, crash_report)
    assert file.path.stat().st_size < file._handle.env.info()["last_pgno"] * 4096
    file.close()
    with file.read() as txn:
        assert local_pool.REPORTS.count(txn) == 4


@pytest.mark.slow
def test_the_way_out_without_a_backup_works(context):
    os.truncate(context.folder.pool("one"), 3 * 4096)
    context.folder.pool("one").rename("damaged")
    assert "resume" in restante("run", "app.py", "--drain", code=1)
    restante("resume", "app.py", "--accept")
    restante("run", "app.py", "--drain", code=3)
    assert not status_of(context.app).problems


@pytest.mark.slow
def test_no_lost_page_ends_in_a_traceback(context, capsys):
    luck = random.Random(0)
    shutil.copytree("data/store", "sound")
    for path in (context.folder.node, context.folder.pool("one")):
        sound = Path("sound", path.name).read_bytes()
        for start in luck.sample(range(0, len(sound), 4096), 12):
            path.write_bytes(sound[:start] + bytes(4096) + sound[start + 4096 :])
            said = answers(context, capsys)
            assert "damaged" in said[-1] or not any("damaged" in text for text in said), said
            close(context)
        path.write_bytes(sound)
