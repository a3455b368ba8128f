"""Packets of format 1, from a node that is not upgraded yet or from the broker's store."""

from collections.abc import Sequence
from typing import Any

from restante.runtime.messages.frames import FrameView

_FRAMES = 0


def from_format_1(content: Sequence[Any]) -> Sequence[Any]:
    """Frames waited only for their own source, all had writer 0, and nothing was said of other streams."""
    if content[0] != _FRAMES:
        return content
    *header, old = content
    frames = []
    for data, previous, after in old:
        frame = FrameView(data)
        frames.append((frame.data, previous, {(frame.label.source, name): last for name, last in after.items()}))
    return *header, frames, 0, {}
