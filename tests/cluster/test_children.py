"""The processes that handlers start, and signals to a program that uses Cluster."""

import multiprocessing
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from restante import Cluster, Publisher
from restante.runtime.processes.loading import from_factory
from tests.cluster.test_cluster import noting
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

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows whose a process is")


def terminating():
    def use_children(message):
        forking = multiprocessing.get_context("fork")
        with forking.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        (child := forking.Process(target=time.sleep, args=(600,))).start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
            (program := subprocess.Popen(["sleep", "600"])).send_signal(number)
            assert program.wait() == -number

    into_list(app := shop(), before=use_children)
    return app


def test_a_handlers_children_can_be_terminated():
    file, app = app_file(terminating)
    with Publisher(app, "erp") as out:
        out.publish(Customer(1))
    assert "Applied 1 message" in restante("run", file, "--drain")


def leaving_a_daemon(timeout):
    """The first call starts a process that leaves its parent, session and environment, and then hangs."""

    def call(message):
        if Path("daemon").exists():
            with Path("seen").open("a") as seen:
                seen.write("gone\n" if not (found := daemon()) or is_gone(found) else "running\n")
            return
        script = "sleep 600 & echo $! > draft; mv draft daemon"
        subprocess.run(["sh", "-c", script], env={}, start_new_session=True, check=True)
        wait_until(Path("release").exists, 600)

    into_list(app := shop(), before=call, timeout=timeout)
    return app


def daemon():
    try:
        return psutil.Process(int(Path("daemon").read_text()))
    except psutil.NoSuchProcess:
        return None


def with_a_daemon(start, timeout=300):
    file, app = app_file(leaving_a_daemon, timeout)
    run = start("run", file)
    with Publisher(app, "erp") as out:
        out.publish(Customer(1))
    wait_until(Path("daemon").exists)
    return app, run


@linux_only
@pytest.mark.parametrize("end", ["timeout", "worker", "root", "everyone"])
def test_the_next_worker_runs_only_when_the_last_ones_children_are_gone(start, end):
    app, run = with_a_daemon(start, 2 if end == "timeout" else 300)
    if end == "worker":
        kill(worker_pids(app)["processing/warehouse/0"])
    elif end == "root":
        run.descendants()[0].kill()
    elif end == "everyone":  # stopped first, so that none can tidy up
        ours = [each for each in run.descendants() if each != daemon()]  # it is one until its parent has ended
        everyone = [psutil.Process(run.process.pid), *ours]
        for act in [*(each.suspend for each in everyone), *(each.kill for each in reversed(everyone))]:
            with suppress(psutil.NoSuchProcess):  # the daemon's parent ends by itself
                act()
        assert not is_gone(daemon())
        run.restart()
    wait_for_count(app, 1)
    assert Path("seen").read_text() == "gone\n"


@linux_only
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_handlers_children_end_with_the_cluster(start, how):
    _, run = with_a_daemon(start)
    left = daemon()
    Path("release").touch()
    run.stop(how)
    wait_until(lambda: is_gone(left), 20)


def test_a_fork_of_the_program_does_not_keep_the_folder_locked(stack):
    forking, app = multiprocessing.get_context("fork"), from_factory(noting)
    with Cluster(app):
        (child := forking.Process(target=time.sleep, args=(600,))).start()
        stack.callback(child.kill)
    with Cluster(app) as second:
        assert second.is_up and child.is_alive()


PROGRAM = """
import multiprocessing, pathlib, time
from restante import Cluster
if __name__ == "__main__":
    cluster = Cluster(app)
    cluster.start()
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
    child.terminate()
    child.join()
    pathlib.Path("ready").touch()
    cluster.wait()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_program_with_a_cluster_dies_by_a_signal_only_after_the_call_in_flight(stack, how):
    file, app = app_file(noting)
    Path(file).write_text(Path(file).read_text() + PROGRAM)
    program = stack.enter_context(subprocess.Popen([sys.executable, file]))
    stack.callback(program.kill)
    wait_until(Path("ready").exists)
    with Publisher(app, "erp") as out:
        out.publish(Customer(1, "slow"))
    wait_until(Path("began").exists)
    others = psutil.Process(program.pid).children(recursive=True)
    for process in [*others, program]:
        process.send_signal(how)
    wait_until(lambda: not worker_pids(app)["sending/0"] or program.poll() is not None)
    Path("release").touch()
    assert program.wait(60) == -how
    assert status_of(app).total("applied") == 1 and all(map(is_gone, others))
