"""Notices that a target was restored from a backup while no message is on its way, whose receipt would show it."""

import threading
from contextlib import closing, suppress
from dataclasses import replace

from restante.runtime.applying.receipts import Audit, Mismatch
from restante.runtime.rules import commands
from restante.runtime.site import Site
from restante.runtime.store import local_pool
from restante.runtime.target import Fault, Target
from restante.topology.endpoints import Receiver
from restante.topology.errors import RestanteError, Unavailable
from restante.topology.policies import Delivery

_LOOK_SECONDS = 5.0


def look(site: Site) -> None:
    """Halts each receiver whose target has another past than its ledger."""
    for receiver in filter(_keeps_receipts, site.app.receivers.values()):
        with closing(site.open_target(receiver, site)) as target:
            _audit(site, receiver.name, target)


def keep_looking(site: Site, started: threading.Event, ended: threading.Event) -> None:
    """With a thread for each target, since one that hangs must not hide another's restore."""

    def watch(site: Site, receiver: Receiver) -> None:
        with closing(site.open_target(receiver, site)) as target:
            while not ended.wait(_LOOK_SECONDS):
                with suppress(RestanteError):  # `status` names a store's trouble by itself
                    if started.is_set():
                        _audit(site, receiver.name, target)

    for receiver in filter(_keeps_receipts, site.app.receivers.values()):
        own = replace(site, files={}), receiver
        threading.Thread(target=watch, args=own, name="restante receipts", daemon=True).start()


def _keeps_receipts(receiver: Receiver) -> bool:
    policies = [receiver.policy, *(handler.policy for handler in receiver.handlers.values())]
    return bool(receiver.database) and any(each.delivery is Delivery.EFFECTIVELY_ONCE for each in policies)


def _audit(site: Site, receiver: str, target: Target) -> None:
    with site.pool(receiver).read() as txn:
        summary = local_pool.read_summary(txn)
    if summary.halt or not summary.serials:
        return
    try:
        target.begin_reading()
        Audit(site, receiver).run(target, summary)
    except Mismatch as mismatch:
        with site.pool(receiver).write() as txn:
            local_pool.post_command(txn, (commands.HALT, str(mismatch)))
        site.folder.ring(site.layout.deferral(receiver))
    except Exception as error:
        if target.fault(error) is Fault.OTHER and not isinstance(error, Unavailable):  # workers report the others
            raise
    finally:
        target.rollback()
