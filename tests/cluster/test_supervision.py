"""One process for each worker, whatever is slow or dies; and what counts as a hang."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from restante import Publisher
from restante.actors.activity import Activity, HangDetector, activity_of
from restante.runtime.processes.heartbeat import PATIENCE, Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import SUPERVISOR
from restante.runtime.store.folder import Folder
from tests.births import ROLES, Births
from tests.servers import wait_until
from tests.support import Customer, app_file, into_list, is_gone, kill, shop, wait_for_count, worker_pids

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
SOONER_THAN_ANY_PATIENCE = 25


def attended():
    Births(".").attend()
    into_list(app := shop())
    return app


def goes_on(app, count=1):
    with Publisher(app, "erp") as out:
        out.publish(Customer(count))
    wait_for_count(app, count, seconds=SOONER_THAN_ANY_PATIENCE)


def test_a_slow_worker_is_waited_for_and_not_started_twice(start):
    (births := Births(".")).delay_next("worker", 7)
    file, app = app_file(attended)
    start("run", file)
    goes_on(app)
    assert births.born()["worker"] == len(worker_pids(app)) and set(births.starts().values()) == {1}


@pytest.mark.parametrize("role", ROLES[1:])
def test_a_process_that_dies_at_birth_is_missed_at_once(start, role):
    (births := Births(".")).kill_next(role)
    file, app = app_file(attended)
    run = start("run", file, until=None)
    goes_on(app)
    assert len(births.kill_times()) == 1 and "Traceback" not in run.output


def test_a_dead_supervisor_is_missed_though_nobody_has_waited_for_it(start):
    file, app = app_file(attended)
    start("run", file)
    supervisor = psutil.Process(Heartbeat(Folder(app.data_dir).heartbeat(SUPERVISOR)).pid)
    (admin := supervisor.parent()).suspend()
    wait_until(lambda: admin.status() == psutil.STATUS_STOPPED)
    supervisor.kill()
    wait_until(lambda: is_gone(admin), SOONER_THAN_ANY_PATIENCE)
    goes_on(app)


HOLDER = """
import os, pathlib, sys
from restante.runtime.store.folder import Folder
from restante.runtime.scheduling.pool import Worker
Folder(pathlib.Path("data")).wait_for_lock(Worker("deferral", "warehouse", 0))
if not os.fork():
    print("held", flush=True)
sys.stdin.read()
"""


@linux_only
def test_a_worker_waits_for_whoever_holds_its_lock_but_not_for_the_holders_forks(start):
    file, app = app_file(attended)
    folder, deferral = Folder(app.data_dir).prepare(), Layout(app).deferral("warehouse")
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        (fork,) = psutil.Process(holder.pid).children()
        run, inode = start("run", file, until=None), f":{folder.worker_lock(deferral).stat().st_ino} "
        wait_until(lambda: any("->" in line and inode in line for line in Path("/proc/locks").read_text().splitlines()))
        assert str(deferral) not in Births(".").starts()
        kill(holder.pid)
        run.wait_for("is running")
        goes_on(app)
        assert not is_gone(fork)


def test_a_worker_that_is_silent_and_asleep_is_replaced(start):
    file, app = app_file(attended)
    run = start("run", file)
    heartbeat = Heartbeat(Folder(app.data_dir).heartbeat(Layout(app).deferral("warehouse")))
    (worker := psutil.Process(heartbeat.pid)).suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    heartbeat.beat(0)
    run.wait_for("hangs; ending it")
    goes_on(app)
    assert is_gone(worker)


def test_an_overdue_process_that_waits_for_a_core_is_spared_until_it_has_had_its_time():
    detector = HangDetector(cpu_seconds=5)
    assert not any(detector.is_hang(Activity(look % 3 > 0, True, 5 + look / 100)) for look in range(1000))
    assert detector.is_hang(Activity(True, True, 6 + PATIENCE))


@linux_only
def test_activity_tells_the_running_from_the_stopped_and_the_dead():
    own = activity_of(os.getpid())
    assert own.is_runnable and own.is_alive and own.cpu_seconds == pytest.approx(time.process_time(), abs=0.5)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        child.send_signal(signal.SIGSTOP)
        wait_until(lambda: not activity_of(child.pid).is_runnable)
        assert activity_of(child.pid).is_alive
        child.kill()
        wait_until(lambda: not activity_of(child.pid).is_alive)


def beat_for_ever(heartbeat):
    heartbeat.claim()
    while True:
        heartbeat.beat()


def test_a_heartbeat_that_is_being_written_is_never_overdue(stack):
    heartbeat = Heartbeat(Path("heartbeat"))
    (writer := multiprocessing.get_context("fork").Process(target=beat_for_ever, args=(heartbeat,))).start()
    stack.callback(writer.kill)
    wait_until(lambda: heartbeat.pid)
    assert not any(heartbeat.is_overdue for _ in range(100_000))
