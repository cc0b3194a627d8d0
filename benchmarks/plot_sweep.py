"""Draws the results of `sweep.py` as docs/sweep.svg, with no plotting library."""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

PICTURE = Path(__file__).parent.parent / "docs" / "sweep.svg"
STYLES = {
    "CuPy": 'stroke="#009e73" stroke-width="1.5" stroke-dasharray="2 3"',
    "PyTorch": 'stroke="#d55e00" stroke-width="1.5" stroke-dasharray="6 3"',
    "nkcore": 'stroke="#0072b2" stroke-width="2"',
}
COLUMNS, CELL_WIDTH, CELL_HEIGHT = 3, 310, 250
LEFT, TOP, WIDTH, HEIGHT = 52, 30, 236, 190  # the axes, inside a cell

Lines = dict[str, list[tuple[int, float]]]


def size_name(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * power} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def panel(title: str, lines: Lines) -> Iterator[str]:
    sizes = [size for size, _ in lines["nkcore"]]
    decades = [math.log10(rate / 1e9) for points in lines.values() for _, rate in points]
    low, high = math.floor(min(decades)), math.ceil(max(decades))

    def x(size: int) -> float:
        return LEFT + WIDTH * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y(decade: float) -> float:
        return TOP + HEIGHT * (high - decade) / (high - low)

    yield f'<g font-weight="bold" font-size="13">{text(LEFT, TOP - 10, title)}</g>'
    for decade in range(low, high + 1):
        yield f'<path d="M{LEFT} {y(decade):.1f}h{WIDTH}" stroke="#ddd"/>'
        yield text(LEFT - 5, y(decade) + 4, f"{10**decade:,g}", "end")
    for size in sizes[::3]:
        yield f'<path d="M{x(size):.1f} {TOP}v{HEIGHT}" stroke="#ddd"/>'
        yield text(x(size), TOP + HEIGHT + 16, size_name(size), "middle")
    for library, style in STYLES.items():
        path = " ".join(f"{x(n):.1f},{y(math.log10(rate / 1e9)):.1f}" for n, rate in lines[library])
        yield f'<polyline points="{path}" fill="none" {style}/>'


def legend(model: str) -> Iterator[str]:
    yield text(LEFT, TOP + 10, model)
    yield text(LEFT, TOP + 28, "GB/s moved, against the size of an operand")
    for row, (library, style) in enumerate(reversed(STYLES.items())):
        yield f'<path d="M{LEFT} {TOP + 56 + 20 * row}h36" {style}/>'
        yield text(LEFT + 44, TOP + 60 + 20 * row, library)


def draw(results: Path) -> str:
    run = json.loads(results.read_text())
    cells = [*(panel(*item) for item in run["bytes_per_second"].items()), legend(run["model"])]
    width, height = COLUMNS * CELL_WIDTH, math.ceil(len(cells) / COLUMNS) * CELL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, cell in enumerate(cells):
        row, column = divmod(number, COLUMNS)
        parts += [
            f'<g transform="translate({column * CELL_WIDTH} {row * CELL_HEIGHT})">',
            *cell,
            "</g>",
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw(Path(sys.argv[1])))
