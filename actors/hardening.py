"""Every change that Restante makes to Thespian 4.0.1, whose defaults are unsafe. Import Thespian only through here.

As it comes, Thespian listens on every interface, unpickles whatever reaches its ports, buffers junk without bound, asks
DNS about the machine, daemonises, takes over signals and logging, and logs to a shared temporary file. It loses a
timer now and then, and gives up on a slow start.
`tests/cluster/test_hardening.py` fails if a release moves any of what is replaced below.
"""

import hmac
import logging
import os
import pickle
import secrets
import signal
import socket
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from restante.actors import fork_state

LOOPBACK = "127.0.0.1"
MAX_PACKET = 2**20  # actors exchange only short control messages
_MAC_BYTES = 32
_RESEND_PAUSE = timedelta(milliseconds=50)  # Thespian multiplies it by the number of the attempt
_FOR_EVER = timedelta(days=1)

os.environ["THESPIAN_BASE_IPADDR"] = LOOPBACK  # or it finds its address by connecting to a public DNS server
with mock.patch("socket.getfqdn", lambda: LOOPBACK), mock.patch("socket.gethostname", lambda: LOOPBACK):
    from thespian import actors as thespian
    from thespian.system import multiprocCommon, systemBase, timing, transport
    from thespian.system.transport import IPBase, TCPTransport, streamBuffer

__all__ = ["Actor", "forget_dead_children", "harden", "newest_child", "reclaim_process", "start_system", "thespian"]

if TYPE_CHECKING:

    class Actor:
        """Thespian has no type annotations. These are the methods of its Actor that Restante calls."""

        def createActor(self, cls: type["Actor"]) -> Any: ...
        def send(self, address: Any, message: object) -> None: ...
        def wakeupAfter(self, delay: timedelta, payload: object = None) -> None: ...

else:
    Actor = thespian.Actor


class _Authenticated:
    """Stands in for the pickle module, and signs packets. The key is new for each run and is passed only by fork."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def dumps(self, value: Any) -> bytes:
        data = pickle.dumps(value)
        return hmac.digest(self._key, data, "sha256") + data

    def loads(self, packet: bytes) -> Any:
        mac, data = packet[:_MAC_BYTES], packet[_MAC_BYTES:]
        if not hmac.compare_digest(mac, hmac.digest(self._key, data, "sha256")):
            raise ValueError("a packet was not signed by this cluster")
        return pickle.loads(data)


def _add_within_limit(add: Any) -> Any:
    """Bounds what a connection can make an actor buffer. Thespian closes the connection when this raises."""

    def add_more(buffer: Any, data: bytes) -> None:
        add(buffer, data)
        if len(buffer._buf) > 20 if buffer._size is None else not _MAC_BYTES < buffer._size <= MAX_PACKET:
            raise ValueError("a packet has no valid length")

    return add_more


def _accept_within_limit(accept: Any) -> Any:
    def accept_one(listener: Any) -> None:
        # A connection is anonymous until its first signed packet. Strangers must not use up memory or descriptors.
        strangers = [fd for fd, each in listener._incomingSockets.items() if each.fromAddress.addressDetails is None]
        for fd in strangers[:-256]:
            listener._incomingSockets.pop(fd).close()
        accept(listener)

    return accept_one


def _without_daemonising(start_admin: Any) -> Any:
    """Keeps the admin from daemonising. It stays in the root process's group, where one signal ends everything."""

    def start(*arguments: Any) -> None:
        setsid, fork = os.setsid, os.fork

        def stay() -> int:
            os.setsid, os.fork = setsid, fork
            return 0

        os.setsid, os.fork = lambda: None, stay
        fork_state.end_cluster_when_a_child_dies(fork_state.current.status_pipe)
        start_admin(*arguments)

    return start


def _rounded_up(remaining: Any) -> Any:
    """Keeps a timer that is almost due from being lost.

    Less than half a microsecond rounds to zero. The transport takes zero for no timer at all, and sleeps until
    something else wakes it.
    """

    def at_least_a_tick(timer: Any, forever: Any = None) -> Any:
        left = remaining(timer, forever)
        return timedelta.resolution if left == timedelta(0) and not timer.expired() else left

    return at_least_a_tick


_logging = logging.root, logging.Logger.manager
_hardened = False


def harden(log_file: Path) -> None:
    """Applies the changes. The root process calls this before it starts the actor system."""
    global _hardened
    os.environ["THESPLOG_FILE"] = str(log_file)
    if _hardened:
        return
    _hardened = True
    IPBase.IPActorAddress.bindArgs = property(lambda address: ((LOOPBACK, address.sockname[1]),))
    TCPTransport.serializer = serializer = _Authenticated()
    # These two were pickled at import, without a signature.
    TCPTransport.ackMsg = streamBuffer.toSendBuffer(streamBuffer.ackPacket, serializer.dumps)
    TCPTransport.ackDataErrMsg = b""  # a stranger gets no signed packet back
    streamBuffer.ReceiveBuffer.addMore = _add_within_limit(streamBuffer.ReceiveBuffer.addMore)
    TCPTransport.TCPTransport._acceptNewIncoming = _accept_within_limit(TCPTransport.TCPTransport._acceptNewIncoming)
    multiprocCommon.startAdmin = _without_daemonising(multiprocCommon.startAdmin)
    multiprocCommon.set_signal_handler = lambda number, handler: None
    timing.ExpirationTimerView.remaining = _rounded_up(timing.ExpirationTimerView.remaining)
    transport.TransmitIntent.transmit_retry_period = property(lambda intent: _RESEND_PAUSE, lambda intent, pause: None)
    # Only the launcher decides when a start has taken too long.
    multiprocCommon.MAX_ADMIN_STARTUP_DELAY = systemBase.MAX_ADMIN_STATUS_REQ_DELAY = _FOR_EVER
    systemBase.MAX_CHILD_ACTOR_CREATE_DELAY = systemBase.MAX_TELL_PERIOD = _FOR_EVER
    # When one child exits, this method also drops every other dead child, whose death is then never reported.
    multiprocCommon.MultiProcReplicator._childExited = lambda parent, address: None


def start_system() -> Any:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    logging.disable(logging.INFO)  # Thespian logs its own start at this level
    return thespian.ActorSystem("multiprocTCPBase", {"Admin Port": port}, transientUnique=True)


def newest_child(parent: Any, address: Any) -> BaseProcess:
    """The process that `createActor` has just forked. Thespian hides a failed fork."""
    children = getattr(parent._myRef, "_child_procs", [])
    if not children or children[-1].childNum != address.addressDetails.addressInstanceNum:
        raise OSError("A worker's process could not be forked; run/thespian.log in the data folder says why.")
    process: BaseProcess = children[-1].childProc
    return process


def forget_dead_children(parent: Any) -> None:
    """Does what Thespian's own handler of SIGCHLD would."""
    parent._myRef.childDied()


def reclaim_process() -> None:
    """In a new actor: gives back the program's own logging, and the signals that its ancestors had taken."""
    root, manager = _logging
    logging.root = logging.Logger.root = root
    logging.Logger.manager = manager
    logging.disable(logging.NOTSET)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
