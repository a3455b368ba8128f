"""Tries the stored messages against today's classes, so that a deployment that cannot read them is caught before."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from restante.runtime.frames import PUT, UNDECIDED, FrameView
from restante.runtime.operations.reading import view
from restante.runtime.reading import read_messages
from restante.runtime.rules.lifecycle import MID, NOTE, POSITION_BITS
from restante.runtime.site import Site
from restante.runtime.store import local_pool, node
from restante.runtime.text import error_line
from restante.topology.errors import DamagedRecord, RestanteError

_MOST_KINDS = 20


def unreadable(site: Site) -> tuple[int, Counter[str]]:
    """How many messages were tried, and how many of them each error stops."""
    tried, errors = 0, Counter[str]()
    for frame, positions in _stored(site):
        if frame.label.name in site.app.classes:
            puts = [at for at in positions if frame.ops[at] in (PUT, UNDECIDED)]
            tried += len(puts)
            for error in read_messages(site.codecs[frame.label.name], frame, puts, as_objects=True):
                if isinstance(error, Exception):
                    text = (
                        str(error) if isinstance(error, RestanteError) else f"{frame.label.name}: {error_line(error)}"
                    )
                    errors[text if text in errors or len(errors) < _MOST_KINDS else "Other errors."] += 1
    return tried, errors


def _stored(site: Site) -> Iterator[tuple[FrameView, Sequence[int]]]:
    """A damaged frame is left to `status`."""
    with site.node.read() as txn:
        for data in node.FRAMES.values(txn):
            with suppress(DamagedRecord):
                yield (frame := FrameView(data)), range(frame.count)
    for receiver in site.app.receivers:
        with site.pool(receiver).read() as txn:
            for lane in local_pool.ARRIVALS.totals(txn):
                for entry in local_pool.ARRIVALS.entries(txn, lane):
                    with suppress(DamagedRecord):
                        yield (frame := FrameView(local_pool.FRAMES.get(txn, entry.number))), range(frame.count)
        with view(site, receiver) as seen:
            turns = defaultdict(list)
            for _, head in seen.ledger.heads.items():
                if edited := (head[NOTE] or {}).get("edited"):
                    yield FrameView(edited), [0]
                for mid in [*[head[MID]] * (not edited), *(mid for mid, _ in seen.ledger.behind(head))]:
                    turns[mid >> POSITION_BITS].append(mid)
            for turn, mids in turns.items():
                with suppress(DamagedRecord):
                    pooled = seen.pooled(turn)
                    yield pooled.view, list(map(pooled.position, mids))
