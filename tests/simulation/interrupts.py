"""The two ways in which the simulation breaks into the product's code."""

try:
    from restante.runtime.faults.calling import Abort
except ImportError:  # the simulation is proved on the first release, whose faults it must find
    Abort = BaseException


class Violation(Abort):
    """Not an Exception, or the product would take it for a handler's failure."""


class Killed(Abort):
    pass


def require(holds, promise, text, *values):
    if not holds:
        raise Violation(f"promise {promise}: {text.format(*values)}")
