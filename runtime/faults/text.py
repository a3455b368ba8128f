"""Makes text from users, drivers and handlers safe to store and to show."""

import re
import traceback

from restante.runtime.faults.calling import leaves

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(\bpassword=)[^\s&'\"]+", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Hides passwords in URLs, and escapes the control characters that a terminal would obey."""
    hidden = _PASSWORD.sub(lambda match: (match[1] or match[2]) + "***", text)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], hidden)


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def error_line(error: BaseException) -> str:
    """`Type: text`, short enough to store for every message of a large batch. A group shows its members."""
    line = "; ".join(dict.fromkeys(map(_named, leaves(error))))
    return _clipped(safe(_clipped(line, 4000)), 1000)


def _named(error: BaseException) -> str:
    described = traceback.TracebackException(type(error), error, None, compact=True)
    described.__notes__ = None  # they would come last, and the traceback has them
    *_, line = described.format_exception_only()
    return re.sub(r"^restante[\w.]*\.", "", line.strip())


def error_trace(error: BaseException) -> str:
    return _clipped(safe(_clipped("".join(traceback.format_exception(error)), 32000)), 8000)


def amount(count: int, *, is_exact: bool = True) -> str:
    """An estimate has two digits, so that it does not pass for a count."""
    return f"{count:,}" if is_exact else f"about {float(f'{count:.2g}'):,.0f}"


def counted(count: int, noun: str, *, is_exact: bool = True) -> str:
    return f"{amount(count, is_exact=is_exact)} {noun}{'' if count == 1 else 's'}"
