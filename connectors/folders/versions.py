"""The rule for a file that has been dropped: whether it is new, and from which row on."""

from typing import NamedTuple

from restante.runtime.messages.structs import Record


class Version(Record, frozen=True):
    """The content that was last read under a name."""

    stamp: tuple[int, ...]
    size: int
    digest: str
    rows: int


class Named(Record, frozen=True):
    """What was last read from an inode."""

    name: str
    version: Version


class Content(NamedTuple):
    """What a file holds now."""

    size: int
    digest: str
    extends: bool = False  # it begins with all of its last version
    continues_a_line: bool = False  # and that version ended in the middle of a line


class Read(NamedTuple):
    start: int = 0  # the rows before this one have been read
    is_first_cut: bool = False  # a part of the row at `start` has been read as if it were the whole


class Skip(NamedTuple):
    same_as: str


class Hold(NamedTuple):
    same_as: str
    has_grown: bool = False


def decide(
    name: str, content: Content, last: Version | None, twin: str | None, newest: str, repeats: str | None
) -> Read | Skip | Hold:
    """`twin` names a file that had this content, and `newest` is the digest of the file that was read last."""
    if last and last.digest == content.digest:
        return Skip(name)
    if twin and repeats != "read":
        # With other files in between, it may be sent twice by mistake, or mean that things are again as they were.
        return Skip(twin) if repeats == "skip" or content.digest == newest else Hold(twin)
    return _rest(content, last) if last and content.extends and last.rows else Read()


def decide_renamed(content: Content, former: Named, repeats: str | None) -> Read | Hold:
    """For content that extends what its inode had under another name. It may be a rotated log, or a new file."""
    if repeats is None:
        return Hold(former.name, has_grown=True)
    return _rest(content, former.version) if repeats == "skip" else Read()


def _rest(content: Content, last: Version) -> Read:
    return Read(last.rows - content.continues_a_line, content.continues_a_line)
