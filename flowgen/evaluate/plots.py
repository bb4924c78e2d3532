"""A comparison's charts, as SVG. Text takes the colour of its surroundings."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from flowgen.engine.ledger import Ledger

# Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
WIDTH, HEIGHT, LEFT, BOTTOM = 640, 320, 48, 44


class Series(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]
    rival: bool  # drawn hollow or dashed


def svg(width: int, height: int, description: str, body: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(description)}" font-family="sans-serif" font-size="12" '
        f'fill="currentColor">{body}</svg>'
    )


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def step_map(ledger: Ledger, colour: str, width: int, row: float) -> str:
    """A line for each chunk and a column for each iteration, darker where more was computed."""
    unit, shapes = width / len(ledger.totals), []
    for line, (key, shares) in enumerate(ledger.shares.items()):
        start = ledger.starts[key]
        for share, run in groupby(shares):
            length = len(list(run))
            shapes.append(
                f'<rect x="{start * unit:.2f}" y="{line * row:.2f}" width="{length * unit:.2f}" '
                f'height="{0.85 * row:.2f}" opacity="{0.12 + 0.88 * share:.2f}"/>'
            )
            start += length
    return f'<g fill="{colour}" shape-rendering="crispEdges">{"".join(shapes)}</g>'


def chart(series: Sequence[Series], across: str, upwards: str, lines: bool) -> str:
    """The horizontal axis reaches back to 1, so that nearly equal costs look so."""
    xs, ys = zip(*(point for each in series for point in each.points), strict=True)
    x_ticks, y_ticks = _ticks(min(1, *xs), max(xs)), _ticks(min(ys), max(ys))

    def place(x: float, y: float) -> tuple[float, float]:
        right = (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])
        up = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return LEFT + right * (WIDTH - LEFT - 16), 26 + (1 - up) * (HEIGHT - BOTTOM - 26)

    def shapes() -> Iterator[str]:
        yield text(0, 12, upwards) + text((WIDTH + LEFT) / 2, HEIGHT - 4, across, "middle")
        for tick in y_ticks:
            y = place(0, tick)[1]
            yield f'<path d="M{LEFT} {y:.1f}H{WIDTH - 16}" stroke="currentColor" opacity="0.15"/>'
            yield text(LEFT - 8, y + 4, f"{tick:g}", "end")
        for tick in x_ticks:
            yield text(place(tick, 0)[0], HEIGHT - BOTTOM + 18, f"{tick:g}", "middle")
        for name, colour, points, rival in series:
            placed = [place(*point) for point in points]
            yield f'<g stroke="{colour}" stroke-width="2"><title>{escape(name)}</title>'
            if lines and len(placed) > 1:
                path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
                yield f'<polyline points="{path}" fill="none" stroke-dasharray="{3 * rival}"/></g>'
            else:
                (x, y), fill = placed[0], "transparent" if rival else colour
                yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{5 + 2 * rival}" fill="{fill}"/></g>'

    return svg(WIDTH, HEIGHT, f"{upwards} against {across}", "".join(shapes()))


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    span = high - low or abs(high) or 1
    power = 10 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 7)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
