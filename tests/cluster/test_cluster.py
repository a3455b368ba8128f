"""The launcher and supervision, with real processes."""

import logging
import os
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from restante import Cluster, Publisher, RestanteError, Retry
from restante.actors.signals import ECHO_SECONDS
from restante.runtime.processes.loading import from_factory
from tests.servers import wait_until
from tests.support import (
    Customer,
    app_file,
    into_list,
    is_gone,
    kill,
    restante,
    shop,
    status_of,
    wait_for_count,
    worker_pids,
)

LOGGERS = ("own", "own.part", "library", "picky", "bare", "restante")


def noting(folder="data"):
    def note(message):
        logging.getLogger("warehouse").info("got customer %s", message.id)
        if message.email == "slow":
            Path("began").touch()
            wait_until(Path("release").exists)
            Path("ended").touch()
        assert message.email != "bad", "postgresql://shop:hunter2@db/shop said no"

    into_list(
        app := shop(data_dir=Path(folder).absolute(), sending=2, routing=2, receiving=2), before=note, retry=Retry(1)
    )
    app.sources["erp"].former(Customer)(lambda key: Customer(key))
    return app


def test_every_stage_is_a_process_and_none_listens_beyond_loopback(start):
    file, app = app_file(noting)
    run = start("run", file)
    pids = worker_pids(app)
    assert {name.partition("/")[0] for name in pids} == {
        "formation",
        "sending",
        "routing",
        "receiving",
        "deferral",
        "processing",
    }
    assert len(set(pids.values())) == 9 and set(pids.values()) < {process.pid for process in run.descendants()}
    addresses = {each.laddr.ip for process in run.descendants() for each in process.net_connections("inet")}
    assert addresses == {"127.0.0.1"}
    assert {stat.S_IMODE(Path("data", part).stat().st_mode) for part in ("", "store", "run")} == {0o700}


def test_logs_and_tracebacks_reach_the_terminal_without_passwords():
    file, app = app_file(noting)
    with Publisher(app, "erp") as out:
        out.publish_many([Customer(1), Customer(2, "bad")])
    output = restante("run", file, "--drain", code=3)
    assert "got customer 1" in output and "Traceback" in output and "shop:***@db" in output
    assert "hunter2" not in output


def test_a_folder_takes_one_cluster_and_folders_run_side_by_side():
    apps = [from_factory(noting, folder) for folder in ("one", "two")]
    with Cluster(apps[0]) as first, Cluster(apps[1]) as second:
        with pytest.raises(RestanteError, match="already running"):
            Cluster(apps[0]).start()
        with Publisher(apps[1], "erp") as out:
            out.register(Customer, 1, 2)
        assert (first.drain().total("applied"), second.drain().total("applied")) == (0, 2)


def in_a_slow_call(start):
    file, app = app_file(noting)
    run, out = start("run", file), Publisher(app, "erp")
    out.publish(Customer(1, "slow"))
    wait_until(Path("began").exists)
    return app, run, run.descendants()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_finishes_the_call_in_flight(start, how):
    app, run, others = in_a_slow_call(start)
    for process in [*others, run.process]:
        process.send_signal(how)
    run.wait_for("Stopping after")
    run.process.send_signal(signal.SIGHUP)
    Path("release").touch()
    assert run.process.wait(30) == 0 and "Traceback" not in run.output
    assert status_of(app).total("applied") == 1 and all(map(is_gone, others))


@pytest.mark.parametrize("signals", [[signal.SIGINT, signal.SIGINT], [signal.SIGKILL]])
def test_no_process_is_left_even_if_a_handler_hangs(start, signals):
    app, run, others = in_a_slow_call(start)
    for how in signals[:-1]:
        run.process.send_signal(how)
        run.wait_for("Stopping after")
    wait_until(lambda: run.process.send_signal(signals[-1]) or run.process.poll() is not None, every=ECHO_SECONDS)
    wait_until(lambda: all(map(is_gone, others)), 10)
    assert not Path("ended").exists() and status_of(app).unsettled == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a process group to a pipe")
def test_no_process_is_left_even_if_none_is_watching_the_launcher(start):
    run = start("run", app_file(noting)[0])
    others = run.descendants()
    for process in others:
        process.suspend()
    wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in others))
    run.process.kill()
    try:
        wait_until(lambda: all(map(is_gone, others)), 10)
    finally:
        for process in others:
            if not is_gone(process):
                kill(process.pid)


def test_whichever_process_is_killed_the_exchange_goes_on(start):
    file, app = app_file(noting)
    run, out = start("run", file), Publisher(app, "erp")
    for at in range(count := len(run.descendants())):
        wait_until(lambda: len([each for each in run.descendants() if not is_gone(each)]) == count)
        workers = list(worker_pids(app).values())
        supervising = sorted(each.pid for each in run.descendants() if each.pid not in workers)
        kill([*workers, *supervising][at])
        out.register(Customer, at)
        wait_for_count(app, at + 1, seconds=20)
    assert count > len(workers) + 2


def test_a_cluster_under_random_kills_and_delays_applies_each_message_once():
    from bench import chaos

    result = chaos.run(Path.cwd(), chaos.Size(payments=20_000, kills=9, delays=3, loops=1, longest=0.3), seed=1)
    assert (result.charged, len(result.costs)) == (20_000, len(set(chaos.KILLS)))


def doomed():
    app = noting()
    if Path("doom").exists() and "actors.root" in psutil.Process().cmdline()[3]:
        os._exit(7)
    return app


def test_a_cluster_that_cannot_start_again_exits_with_the_reason(start):
    file, _ = app_file(doomed)
    run = start("run", file)
    Path("doom").touch()
    kill(run.descendants()[0].pid)
    assert run.process.wait(60) == 1 and "failed to start" in run.output
    assert "It was killed by SIGKILL, whose usual sender is the kernel's out-of-memory killer" in run.output
    assert "the last time a supervising process exited with code 7" in run.output


def test_a_file_that_starts_a_cluster_when_imported_is_refused():
    file, _ = app_file(noting)
    Path(file).write_text(Path(file).read_text() + "import restante\nrestante.Cluster(app).start()\n")
    assert '__name__ == "__main__"' in restante("run", file, code=2)


def with_loggers():
    logging.getLogger("own").addHandler(logging.StreamHandler())
    logging.getLogger("library").addHandler(logging.NullHandler())
    logging.getLogger("picky").addHandler(errors_only := logging.StreamHandler())
    errors_only.setLevel(logging.ERROR)

    def speak(message):
        for name in LOGGERS:
            logging.getLogger(name).warning("<%s>", name)

    into_list(app := shop(), before=speak)
    return app


def test_each_record_is_printed_once_whichever_handlers_the_topology_has():
    file, app = app_file(with_loggers)
    with Publisher(app, "erp") as out:
        out.publish(Customer(1))
    output = restante("run", file, "--drain")
    assert {name: output.count(f"<{name}>") for name in LOGGERS} == dict.fromkeys(LOGGERS, 1)
