"""What an operator is told of a dropped file that is held."""

from restante.connectors.folders.rotation import is_packed
from restante.connectors.folders.versions import Hold
from restante.connectors.folders.watching import Found
from restante.runtime.faults.text import safe

WAS_CUT = (
    "The file grew after it had been read, in the middle of this row, so a part of the row was taken for the whole. "
    "Check the target for that, and retry to publish the whole row. Give files() marker= or a longer settle=."
)
MAY_BE_CUT = (
    "{name} is not read: its last line has no line end, so its writer may have stopped in the middle of a row. "
    "If it is whole, add a line end. If such files are always whole, give files() settle= or marker=."
)
LATE = (
    "{name} is not read: its turn came before that of {latest}, which has been read, so it could overwrite newer "
    "values. Remove it, or take out the rows that are out of date. Once it shows here as it should be, touch it to "
    "have it read as the newest. If the order of files does not matter, give files() late='read'."
)


def rotated(name: str, other: str) -> str:
    cause, first = ("is packed", "unpack it, ") if is_packed(other) else ("no pattern matches", "")
    return (
        f"{name} is held: it seems to have been rotated to {other}, which {cause}, and whose rows have not all been "
        f"read. To read those, {first}give files() a pattern that matches both, and for a log repeats='skip'. "
        "Or move that away."
    )


def repeated(file: Found, hold: Hold) -> str:
    if hold.has_grown:
        cause = f"it may be {hold.same_as} renamed, since it begins with the rows that were read from that"
    elif hold.same_as == safe(file.name):
        cause = "it has gone back to content that it had earlier, and other content was read in between"
    else:
        cause = f"it equals {hold.same_as}, and other files were read after that one"
    return f"{file.name} is not read: {cause}. Remove it, or give files() repeats='read' or repeats='skip'."
