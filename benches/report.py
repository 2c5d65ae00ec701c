"""Puts tables and plots into docs/performance.md and benches/results.md."""

import math
import os
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGES = [DOCS / "performance.md", DOCS.parent / "benches" / "results.md"]
UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
# Distinct to colour-blind readers too.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
WIDTH, HEIGHT = 760, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 550, 40, 305


def size_label(size: int) -> str:
    prefix = next(prefix for prefix, unit in UNITS.items() if size % unit == 0)
    return f"{size // UNITS[prefix]} {prefix}{'iB' if prefix else 'B'}"


def table(rows: list[list[str]]) -> str:
    """Markdown that also reads well on a terminal. The first row is the heading."""
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    rule = ["-" * (width - 1) + ":" for width in widths]
    lines = ([cell.rjust(width) for cell, width in zip(row, widths)] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [next(lines), rule, *lines])


def hardware() -> str:
    """For example "2 cores of AMD EPYC, Linux 6.1"."""
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    system = os.uname()
    kernel = ".".join(system.release.split(".")[:2])
    processor = model[1] if model else system.machine
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {kernel}"


def write_block(name: str, markdown: str) -> None:
    """Replaces the text between `<!-- NAME -->` and `<!-- /NAME -->`, in the page that has them."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    for page in PAGES:
        before, _, rest = page.read_text(encoding="utf-8").partition(opening)
        _, found, after = rest.partition(closing)
        if found:
            plots = os.path.relpath(DOCS / "plots", page.parent)
            text = markdown.strip().replace("](plots/", f"]({plots}/")
            page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}", encoding="utf-8")
            return
    pages = " or ".join(map(str, PAGES))
    raise LookupError(f"there is no place for {name}; add {opening} and {closing} to {pages}")


def plot(name: str, title: str, series: dict[str, dict[int, float]]) -> str:
    """Draws speed-ups by size in bytes as docs/plots/NAME.svg, and gives the page's link to it."""
    sizes = sorted({size for points in series.values() for size in points})
    ratios = [ratio for points in series.values() for ratio in points.values()]
    lowest = math.floor(math.log2(min(1, *ratios)))
    highest = math.ceil(math.log2(max(2, *ratios)))

    def x(size: int) -> float:
        span = math.log2(sizes[-1] / sizes[0]) or 1
        return round(LEFT + (RIGHT - LEFT) * math.log2(size / sizes[0]) / span, 1)

    def y(ratio: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log2(ratio) - lowest) / (highest - lowest), 1)

    def text(at_x: float, at_y: float, anchor: str, words: str, fill: str = "#222") -> str:
        place = f'x="{at_x}" y="{at_y}" text-anchor="{anchor}"'
        return f'<text {place} fill="{fill}">{escape(words)}</text>'

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>']
    shapes.append(text(LEFT, TOP - 18, "start", title))
    for ratio in (2.0**power for power in range(lowest, highest + 1)):
        stroke = "#222" if ratio == 1 else "#ddd"
        shapes.append(f'<path d="M{LEFT} {y(ratio)}H{RIGHT}" stroke="{stroke}"/>')
        shapes.append(text(LEFT - 10, y(ratio) + 4, "end", f"{ratio:g}x"))
    labelled = -math.inf
    for size in sizes:
        if x(size) - labelled > 52:
            labelled = x(size)
            shapes.append(text(labelled, BOTTOM + 22, "middle", size_label(size)))
    for index, (label, points) in enumerate(series.items()):
        colour = COLOURS[index % len(COLOURS)]
        corners = [(x(size), y(ratio)) for size, ratio in sorted(points.items())]
        line = " ".join(f"{across},{down}" for across, down in corners)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [f'<circle cx="{a}" cy="{d}" r="3" fill="{colour}"/>' for a, d in corners]
        shapes.append(text(RIGHT + 20, TOP + 12 + 22 * index, "start", label, colour))

    frame = (
        f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-family="sans-serif" font-size="13"'
    )
    picture = [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"]
    (DOCS / "plots").mkdir(exist_ok=True)
    (DOCS / "plots" / f"{name}.svg").write_text("\n".join(picture), encoding="utf-8")
    return f"![{title}](plots/{name}.svg)"
