"""The rule for a late file: one whose turn came before that of a file that has been read."""

from restante.runtime.messages.structs import Record


class Turn(Record, frozen=True):
    """A file's place in the order of reading."""

    name: str
    modified_ns: int
    changed_ns: int


class PassedOver(Record, frozen=True):
    """A file that was refused or held, or had bad rows. It keeps its turn: a correction does not make rows newer."""

    turn: Turn
    held_digest: str = ""  # these two are as they were when it was last held for being late
    held_ns: int = 0
    was_read: bool = False  # only its bad rows were passed over

    def is_touched(self, digest: str, modified_ns: int) -> bool:
        return digest == self.held_digest and modified_ns != self.held_ns


def is_late(turn: Turn, latest: Turn | None, *, has_waited: bool) -> bool:
    """`has_waited` says that the file may have been there when `latest` was read. Only then do names break a tie."""
    if latest is None:
        return False
    if turn.modified_ns == latest.modified_ns:
        return has_waited and turn.name < latest.name
    # A file that is dated in the future must not make all that come after it late.
    return turn.modified_ns < latest.modified_ns and min(turn.modified_ns, turn.changed_ns) <= latest.changed_ns
