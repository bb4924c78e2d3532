"""Renders compare.html, one file with no scripts or links that embeds its videos and charts."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from io import StringIO
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flowgen.caching.costs import RunStats
from flowgen.workflows.compare.results import table, title

# Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
WIDTH = 7.5  # inches
INK = "#010203"  # for text and axes, which then take the colour of the page's text
THEME: Any = {"svg.fonttype": "none", "svg.hashsalt": "flowgen", "text.parse_math": False}
THEME |= dict.fromkeys(
    ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"),
    INK,
)
THEME |= {"axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.15}

STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 2.2em }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3em .8em; text-align: right; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left }
.mark { display: inline-block; width: .7em; height: .7em; margin-right: .5em; border: 2px solid;
        border-radius: 50% }
video { display: block; max-width: 100% }
svg { display: block; width: 100%; height: auto; max-width: 720px }
figure { margin: 1.2em 0 }
figcaption, .note { opacity: .75 }
"""


class Series(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]
    baseline: bool  # a fewer-steps baseline, drawn hollow or dashed


def to_svg(height: float, draw: Callable[[Axes], None]) -> str:
    """Return an `<svg>` element of one chart, which suits a light page and a dark one."""
    with style.context(["default", THEME]):
        figure = Figure((WIDTH, height), layout="constrained")
        draw(figure.subplots())
        unstamped = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file := StringIO(), format="svg", transparent=True, metadata=unstamped)
    return "<svg" + file.getvalue().partition("<svg")[2].replace(INK, "currentColor")


def draw_steps(stats: RunStats, colour: str, axes: Axes) -> None:
    """Draw a row for each chunk and a column for each iteration, dark where it was computed."""
    for line, (key, shares) in enumerate(stats.shares.items()):
        runs = [(share, len(list(run))) for share, run in groupby(shares)]
        starts = accumulate((length for _, length in runs), initial=stats.starts[key])
        bars = [(start, length) for start, (_, length) in zip(starts, runs, strict=False)]
        colours = [(colour, 0.12 + 0.88 * share) for share, _ in runs]
        axes.broken_barh(bars, (line - 0.42, 0.85), facecolors=colours, linewidth=0)
    axes.set(xlim=(0, len(stats.totals)), ylim=(len(stats.shares) - 0.5, -0.5))
    axes.set(xlabel="iteration", ylabel="chunk")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def chart(series: Sequence[Series], x_label: str, y_label: str) -> str:
    """Plot a curve for each series, or a mark where it has one point."""

    def draw(axes: Axes) -> None:
        for _, colour, points, baseline in series:
            mark: Any = {"marker": "o", "markersize": 8 + 3 * baseline} if len(points) == 1 else {}
            line, fill = ("--", "none") if baseline else ("-", "full")
            x, y = zip(*points, strict=True)
            axes.plot(x, y, color=colour, linestyle=line, fillstyle=fill, **mark)
        axes.grid(axis="y")
        # The axis reaches back to 1, so that nearly equal costs look so.
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(min(1, axes.get_xlim()[0]), None))

    return to_svg(3.6, draw)


class PromptResults(NamedTuple):
    """What the page shows of one prompt."""

    videos: bytes  # MP4
    tokens: bytes | None  # MP4, if any policy chose among tokens
    stats_by_policy: dict[str, RunStats]


def render_page(content: dict[str, Any], shown: list[PromptResults]) -> bytes:
    heading = f"flowgen compare: {escape(content['model'])}"
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{heading}</title><style>{STYLE}</style><h1>{heading}</h1>"
        f"{''.join(_body(content, shown))}</html>\n"
    )
    return page.encode(errors="backslashreplace")


def _body(content: dict[str, Any], shown: list[PromptResults]) -> Iterator[str]:
    rows, settings, count = content["rows"], content["settings"], len(content["prompts"])
    policies = [row["policy"] for row in rows[1:] if not row["same_cost_as"]]
    colours = {name: COLOURS[number % len(COLOURS)] for number, name in enumerate(policies)}

    def series(row: dict[str, Any], points: list[tuple[float, float]]) -> Series:
        baseline = row["same_cost_as"]
        return Series(title(row), colours[baseline or row["policy"]], points, bool(baseline))

    yield _note(
        f"{count} prompt{'s' * (count > 1)}; {settings['frames']} frames at {settings['width']}x"
        f"{settings['height']}, {settings['steps']} steps; {content['hardware']['device_name']}, "
        f"{settings['dtype']}. Fidelity is against the uncached video from the same noise, before "
        "encoding. Under each policy, with a hollow mark, is the plain sampler with as many steps "
        "as that policy's FLOPs would buy."
    )
    yield from _table(rows, [None, *(series(row, []) for row in rows[1:])])
    if content["lpips_problem"]:
        yield _note(f"LPIPS was not measured: {content['lpips_problem']}.")
    yield from (_note(f"Warning: {warning}") for warning in content["warnings"])
    yield "<h2>Fidelity against cost</h2>"
    points = [series(row, [(row["fewer_flops"], row["psnr"])]) for row in rows[1:]]
    yield chart(points, "times fewer FLOPs than none", "PSNR, dB")

    for index, results in enumerate(shown):
        prompt = content["prompts"][index]
        yield f"<h2>{escape(prompt['prompt'])}</h2>{_note('Seed ' + str(prompt['seed']))}"
        yield _video(results.videos, "Every row, side by side.")
        curves = [
            series(r, list(enumerate(r["videos"][index]["per_frame"]["psnr"]))) for r in rows[1:]
        ]
        yield _figure(chart(curves, "frame", "PSNR, dB"), "Dashed: fewer steps.")
        yield "<h3>Steps computed</h3>"
        yield _note(
            "A line for each chunk, iterations to the right. Dark is computed, pale reused."
        )
        for name, stats in results.stats_by_policy.items():
            height = 0.7 + min(0.13 * len(stats.shares), 3.5)
            yield _figure(to_svg(height, partial(draw_steps, stats, colours[name])), name)
        yield "<h3>Tokens computed</h3>"
        if results.tokens:
            yield _video(results.tokens, "How often each token was computed, over the frames.")
        else:
            yield _note("Every step here computed all of a chunk's tokens or none.")
    if count > len(shown):
        yield _note(f"Only the first {len(shown)} prompts are shown. compare.mp4 has them all.")


def _table(rows: list[dict[str, Any]], marks: list[Series | None]) -> Iterator[str]:
    headings, *lines = table(rows)
    yield f'<div class="scroll"><table><tr>{"".join(f"<th>{h}</th>" for h in headings)}</tr>'
    for line, mark in zip(lines, marks, strict=True):
        fill = "" if mark is None or mark.baseline else ";background:currentColor"
        style = f"color:{mark.colour if mark else 'transparent'}{fill}"
        cells = "</td><td>".join(map(escape, line))
        yield f'<tr><td><span class="mark" style="{style}"></span>{cells}</td></tr>'
    yield "</table></div>"


def _note(words: str) -> str:
    return f'<p class="note">{escape(words)}</p>'


def _figure(content: str, caption: str) -> str:
    return f"<figure>{content}<figcaption>{escape(caption)}</figcaption></figure>"


def _video(mp4: bytes, caption: str) -> str:
    source = f"data:video/mp4;base64,{b64encode(mp4).decode()}"
    return _figure(f'<video src="{source}" controls loop muted playsinline></video>', caption)
