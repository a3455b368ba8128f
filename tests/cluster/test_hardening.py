"""Each change to Thespian. These fail if a new release moves what is replaced."""

import errno
import pickle
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from restante import Publisher
from tests.cluster.test_cluster import noting
from tests.support import Customer, app_file, restante, wait_for_count, worker_pids

REPLACED = """
import inspect, time
from restante.actors.hardening import IPBase, TCPTransport, multiprocCommon, streamBuffer, systemBase, timing
transport, common = inspect.getsource(TCPTransport), inspect.getsource(multiprocCommon)
assert isinstance(IPBase.IPActorAddress.bindArgs, property) and "bindArgs" in transport
assert "pickle.loads" not in transport and "pickle.dumps" not in transport and "serializer.loads" in transport
assert transport.count("ReceiveBuffer(serializer.loads)") == transport.count("ReceiveBuffer(")
assert TCPTransport.ackMsg and TCPTransport.ackDataErrMsg and "self._acceptNewIncoming()" in transport
assert {"_buf", "_size"} <= vars(streamBuffer.ReceiveBuffer()).keys()
assert "os.setsid()" in common and "os.fork()" in common and "target=startAdmin" in common
assert multiprocCommon.MultiProcReplicator._childExited and multiprocCommon.MultiProcReplicator.childDied
assert "signal.signal(" not in common and "set_signal_handler(" in common and "self._child_procs.append(" in common
assert "self.transmit_retry_period)" in inspect.getsource(TCPTransport.TransmitIntent.retry)
assert multiprocCommon.MAX_ADMIN_STARTUP_DELAY and systemBase.MAX_ADMIN_STATUS_REQ_DELAY
assert systemBase.MAX_CHILD_ACTOR_CREATE_DELAY and systemBase.MAX_TELL_PERIOD
assert timing.currentTime is time.perf_counter  # so a step of the wall clock moves no timer
"""


def test_all_that_is_replaced_is_where_it_was():
    assert version("thespian") == "4.0.1"
    done = subprocess.run([sys.executable, "-c", REPLACED], capture_output=True, text=True)
    assert not done.returncode, done.stderr


ALMOST_DUE = """
from pathlib import Path
from restante.actors.hardening import TCPTransport, harden, timing, transport
harden(Path("thespian.log"))
actor = TCPTransport.TCPTransport(transport.ExternalInterfaceTransportInit(), {}, None, None)
actor.run_time = timing.ExpirationTimer(None)
actor.addWakeup(0.001, "due")
readings, clock = [actor.run_time._time_to_quit - 1e-7], timing.currentTime
TCPTransport.currentTime = lambda: readings.pop() if readings else clock()
print(actor.run(None).message.payload)
"""


def test_a_timer_that_is_all_but_due_when_an_actor_goes_to_sleep_still_wakes_it():
    done = subprocess.run([sys.executable, "-c", ALMOST_DUE], capture_output=True, text=True, timeout=60)
    assert done.stdout == "due\n", done.stderr


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def framed(data):
    return b"%d>%b" % (len(data), data)


@pytest.mark.parametrize("padding", [b"", bytes(32)], ids=["unsigned", "wrongly signed"])
def test_a_packet_that_is_not_signed_is_never_unpickled(start, padding):
    file, app = app_file(noting)
    run = start("run", file)
    pids = worker_pids(app)
    listening = [
        each.laddr for one in run.descendants() for each in one.net_connections("tcp") if each.status == "LISTEN"
    ]
    of_root = [each.laddr for each in run.descendants()[0].net_connections("tcp")]  # read only at the stop
    for address in set(listening):
        for junk in (framed(padding + pickle.dumps(Touch())), b"-5>abc", b"99999999999>", b"x" * 1000):
            with socket.create_connection(address, timeout=10) as stranger:
                stranger.sendall(junk)
                answer = b""
                try:
                    stranger.shutdown(socket.SHUT_WR)
                    answer = answer if address in of_root else stranger.recv(1000)
                except OSError as error:  # it may have been cut off already
                    assert error.errno in (errno.ENOTCONN, errno.ECONNRESET)
                assert answer == b""
    with Publisher(app, "erp") as out:
        out.publish(Customer(1))
    wait_for_count(app, 1)
    assert len(listening) > len(pids) and worker_pids(app) == pids
    assert run.stop() == 0 and not Path("unpickled").exists()


def test_starting_asks_no_name_server_and_writes_no_shared_log():
    file, _ = app_file(noting)
    audit = """
import os, sys
def note(event, arguments):
    is_connect = event in ("socket.connect", "socket.bind", "socket.sendto")
    if is_connect and arguments[1][0] != "127.0.0.1" or event == "open" and "thespian.log" in str(arguments[0]):
        print("SEEN", event, arguments[1] if is_connect else arguments[0], file=sys.stderr)
    if event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] not in (None, "127.0.0.1"):
        print("SEEN", event, arguments[0], file=sys.stderr)
sys.addaudithook(note)
print("AUDITING", file=sys.stderr)
"""
    Path(file).write_text(audit + Path(file).read_text())
    output = restante("run", file, "--drain")
    assert output.count("AUDITING") == 2
    assert [line for line in output.splitlines() if "SEEN" in line and str(Path.cwd()) not in line] == []
