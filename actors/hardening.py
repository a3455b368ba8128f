"""Every change that Restante makes to Thespian 4.0.1, whose defaults are unsafe. Import Thespian only through here.

As it comes, Thespian listens on every interface, unpickles whatever reaches its ports, buffers junk without bound, asks
DNS about the machine, daemonises, takes over signals and logging, and logs to a shared temporary file.
`tests/test_hardening.py` fails if a release moves any of what is replaced below.
"""

import hmac
import logging
import os
import pickle
import secrets
import signal
import socket
from pathlib import Path
from typing import Any
from unittest import mock

LOOPBACK = "127.0.0.1"
MAX_PACKET = 2**20  # actors exchange only short notes
_MAC_BYTES = 32

os.environ["THESPIAN_BASE_IPADDR"] = LOOPBACK  # or it finds its address by connecting to a public DNS server
with mock.patch("socket.getfqdn", lambda: LOOPBACK), mock.patch("socket.gethostname", lambda: LOOPBACK):
    from thespian import actors as thespian
    from thespian.system import multiprocCommon
    from thespian.system.transport import IPBase, TCPTransport, streamBuffer

__all__ = ["harden", "reclaim_process", "start_system", "thespian"]


class _Authenticated:
    """Stands in for the pickle module. The key is drawn for each run and reaches the actors only by fork."""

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


class _BoundedBuffer(streamBuffer.ReceiveBuffer):  # type: ignore[misc]
    """Thespian closes a connection when this raises."""

    def addMore(self, data: bytes) -> None:
        super().addMore(data)
        if len(self._buf) > 20 if self._size is None else not _MAC_BYTES < self._size <= MAX_PACKET:
            raise ValueError("a packet has no valid length")


def _accept_within_limit(accept: Any) -> Any:
    def accept_one(transport: Any) -> None:
        # A connection is anonymous until its first signed packet. Strangers must not use up memory or descriptors.
        strangers = [fd for fd, each in transport._incomingSockets.items() if each.fromAddress.addressDetails is None]
        for fd in strangers[:-256]:
            transport._incomingSockets.pop(fd).close()
        accept(transport)

    return accept_one


def _start_admin_in_place(start_admin: Any) -> Any:
    """Keeps the admin a child of the keeper and in its process group, where one signal ends everything."""

    def start(*arguments: Any) -> None:
        setsid, fork = os.setsid, os.fork

        def stay() -> int:
            os.setsid, os.fork = setsid, fork
            return 0

        os.setsid, os.fork = lambda: None, stay
        start_admin(*arguments)

    return start


_logging = logging.root, logging.Logger.manager
_hardened = False


def harden(log_file: Path) -> None:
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
    TCPTransport.ReceiveBuffer = _BoundedBuffer
    TCPTransport.TCPTransport._acceptNewIncoming = _accept_within_limit(TCPTransport.TCPTransport._acceptNewIncoming)
    multiprocCommon.startAdmin = _start_admin_in_place(multiprocCommon.startAdmin)
    # On one child's exit this forgets every other that has died since, and nobody ever hears of those.
    multiprocCommon.MultiProcReplicator._childExited = lambda parent, address: None


def start_system() -> Any:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    logging.disable(logging.INFO)  # it announces itself
    return thespian.ActorSystem("multiprocTCPBase", {"Admin Port": port}, transientUnique=True)


def reclaim_process() -> None:
    """In a new actor: gives back the program's own logging, and the signals that must end a process."""
    root, manager = _logging
    logging.root = logging.Logger.root = root
    logging.Logger.manager = manager
    logging.disable(logging.NOTSET)
    for fatal in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGALRM):
        signal.signal(fatal, signal.SIG_DFL)
    # A service manager signals every process. The launcher alone decides when they stop, and in what order.
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop, lambda number, frame: None)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
