"""Reads packets of format 1, which come from a node that is not upgraded yet, or have waited in the broker."""

from collections.abc import Iterable, Mapping

from restante.runtime.messages.frames import FrameView
from restante.runtime.stages.link.packets import Frames, SentFrame


def frames_of_format_1(
    receiver: str, confirmed: int, attempt: int, old: Iterable[tuple[bytes, int, Mapping[str, int]]]
) -> Frames:
    """In format 1 a frame waits only for classes of its own source, and every message has the writer 0."""
    frames = []
    for data, previous, after in old:
        frame = FrameView(data)
        streams = {(frame.label.source, name): last for name, last in after.items()}
        frames.append(SentFrame(frame.data, previous, streams))
    return Frames(receiver, confirmed, attempt, frames, previous_writer=0, accepted={})
