"""The text that a spreadsheet shows for a number."""

import re
from dataclasses import dataclass
from decimal import Decimal

_TOKEN = re.compile(r'"[^"]*"|\\.|.', re.DOTALL)
# In a layout, L stands for literal text.
_LAYOUT = re.compile(r"(?P<whole>L*[#0][#0L]*)(?:\.(?P<fraction>0*#*)L*)?")


@dataclass(slots=True)
class Formatted:
    """A number whose cell has a format."""

    value: int | float
    format: str

    def plain(self) -> int | float | str:
        """For a field that is no text. Leading zeros stay, since they may be part of a date."""
        is_padded = type(self.value) is int and not self.format.strip("0")
        return str(self.value).zfill(len(self.format)) if is_padded else self.value

    def __str__(self) -> str:
        return str(self.plain())

    def shown(self) -> str | None:
        """None if the format hides digits, depends on the reader's country, or is not understood."""
        number = Decimal(f"{abs(self.value):.15g}" if isinstance(self.value, float) else abs(self.value))
        tokens = _TOKEN.findall(self.format)
        if ";" in tokens:  # the later sections are for negative numbers and zero, unless a condition says otherwise
            if self.value <= 0 or {"<", ">", "="}.intersection(tokens):
                return None
            tokens = tokens[: tokens.index(";")]
        layout = "".join("L" if len(token) > 1 or token in "-+() $" else token.replace("L", "?") for token in tokens)
        if number < 1000 and (at := layout.find("#,##0")) >= 0:  # no mark between thousands is shown
            del tokens[at + 1]
            layout = layout.replace("#,##0", "###0", 1)
        if not (match := _LAYOUT.fullmatch(layout)) or not number.is_finite() or (self.value < 0 and "L" in layout):
            return None
        whole, _, fraction = f"{number:f}".partition(".")
        places, digits = match["fraction"] or "", list(whole.lstrip("0"))
        fraction = fraction.ljust(places.count("0"), "0")
        if len(fraction) > len(places) or ("." in layout and not fraction):
            return None
        parts = [token[1:-1] if token[0] == '"' else token[-1] for token in tokens]
        if fraction:
            parts[match.start("fraction") : match.end("fraction")] = [fraction]
        slots = [at for at, sign in enumerate(match["whole"]) if sign != "L"]
        for at in reversed(slots):
            parts[at] = digits.pop() if digits else parts[at].strip("#")
        parts[slots[0]] = "".join(digits) + parts[slots[0]]
        return "-" * (self.value < 0) + "".join(parts) or None
