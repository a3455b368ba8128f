"""Tables and the chart, as the manual has them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from bench.measure import Result

DOCS = Path(__file__).parents[1] / "docs"
COSTS = ["CPU µs", "Memory MB", "Disk bytes", "fsyncs"]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return (
            "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, int | float) else str(cell) for cell in cells) + " |"
        )

    return "\n".join([line(header), line(["---", *["--:"] * (len(header) - 1)]), *map(line, rows)])


def rate(result: Result) -> float:
    return float(f"{result.rate:.3g}")


def costs(result: Result) -> list[object]:
    synced = "-" if result.fsyncs is None else f"{result.fsyncs / result.messages:.2g}"
    each = [result.cpu_seconds * 1e6 / result.messages, result.peak_bytes / 1e6, result.written_bytes / result.messages]
    return [*each, synced]


def write(section: str, text: str) -> None:
    page = DOCS / "performance.md"
    between = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text()))


def chart(rates: Mapping[str, Sequence[float]], title: str) -> str:
    """For each contender, a bar in order and one shuffled."""
    scale, parts = 400 / max(map(max, rates.values())), []
    for row, (name, own) in enumerate(rates.items()):
        top = 56 + 44 * row
        parts.append(f'<text x="250" y="{top + 20}" text-anchor="end">{escape(name.replace("`", ""))}</text>')
        for at, (value, colour) in enumerate(zip(own, ("#2457c5", "#e08a1e"))):
            parts.append(f'<rect x="260" y="{top + 17 * at}" width="{value * scale:.1f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{265 + value * scale:.1f}" y="{top + 12 + 17 * at}">{value:,.0f}</text>')
    legend = '<tspan fill="#2457c5" dx="12">■ in order</tspan><tspan fill="#e08a1e" dx="12">■ shuffled</tspan>'
    size = f'width="730" height="{60 + 44 * len(rates)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1b2230">\n'
        f'<rect {size} fill="#fff"/>\n<text x="16" y="30" font-weight="bold">{escape(title)}{legend}</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
