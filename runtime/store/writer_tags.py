"""The random tag that a process puts on the messages that it accepts: their writer.

Under one tag, numbers only ever rise. So a writer and a number name one message, even after a store that was restored
from a backup has given the number out again.
"""

import os
import secrets
from typing import NamedTuple


class _Writer(NamedTuple):
    process: int  # a forked child must not go on with its parent's tag
    tag: int
    last: int  # the last number that was given out under the tag


_writers: dict[int, _Writer] = {}  # by the store's epoch; the store's write lock guards it


def tag_for(epoch: int, numbers: range) -> int:
    """This process's tag. It draws another if the numbers have gone back."""
    writer = _writers.get(epoch)
    goes_on = writer and writer.process == os.getpid() and writer.last < numbers[0]
    tag = writer.tag if writer and goes_on else 1 + secrets.randbelow(2**32 - 1)
    _writers[epoch] = _Writer(os.getpid(), tag, numbers[-1])
    return tag
