"""compare.html: one file with no scripts and no links, its videos inside."""

from base64 import b64encode
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

from flowgen.engine.ledger import Ledger
from flowgen.evaluate.plots import COLOURS, WIDTH, Series, chart, step_map, svg
from flowgen.evaluate.table import table, title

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
svg { display: block; width: 100%; max-width: 720px }
figure { margin: 1.2em 0 }
figcaption, .note { opacity: .75 }
"""


class Exhibit(NamedTuple):
    """What the page shows of one prompt."""

    videos: bytes  # MP4
    tokens: bytes | None  # MP4, if any policy chose among tokens
    ledgers: dict[str, Ledger]  # by policy


def render_page(content: dict[str, Any], exhibits: list[Exhibit]) -> bytes:
    heading = f"flowgen compare: {escape(content['model'])}"
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{heading}</title><style>{STYLE}</style><h1>{heading}</h1>"
        f"{''.join(_body(content, exhibits))}</html>\n"
    )
    return page.encode(errors="backslashreplace")


def _body(content: dict[str, Any], exhibits: list[Exhibit]) -> Iterator[str]:
    rows, settings, count = content["rows"], content["settings"], len(content["prompts"])
    policies = [row["policy"] for row in rows[1:] if not row["same_cost_as"]]
    colours = {name: COLOURS[number % len(COLOURS)] for number, name in enumerate(policies)}

    def series(row: dict[str, Any], points: list[tuple[float, float]]) -> Series:
        rival = row["same_cost_as"]
        return Series(title(row), colours[rival or row["policy"]], points, bool(rival))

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
    yield chart(points, "times fewer FLOPs than none", "PSNR, dB", lines=False)

    for index, exhibit in enumerate(exhibits):
        prompt = content["prompts"][index]
        yield f"<h2>{escape(prompt['prompt'])}</h2>{_note('Seed ' + str(prompt['seed']))}"
        yield _video(exhibit.videos, "Every row, side by side.")
        curves = [
            series(r, list(enumerate(r["videos"][index]["per_frame"]["psnr"]))) for r in rows[1:]
        ]
        yield _figure(chart(curves, "frame", "PSNR, dB", lines=True), "Dashed: fewer steps.")
        yield "<h3>Steps computed</h3>"
        yield _note(
            "A line for each chunk, iterations to the right. Dark is computed, pale reused."
        )
        for name, ledger in exhibit.ledgers.items():
            row = min(10, 300 / len(ledger.shares))
            drawn = step_map(ledger, colours[name], WIDTH, row)
            yield _figure(svg(WIDTH, round(row * len(ledger.shares)), name, drawn), name)
        yield "<h3>Tokens computed</h3>"
        if exhibit.tokens:
            yield _video(exhibit.tokens, "How often each token was computed, over the frames.")
        else:
            yield _note("Every step here computed all of a chunk's tokens or none.")
    if count > len(exhibits):
        yield _note(f"Only the first {len(exhibits)} prompts are shown. compare.mp4 has them all.")


def _table(rows: list[dict[str, Any]], marks: list[Series | None]) -> Iterator[str]:
    headings, *lines = table(rows)
    yield f'<div class="scroll"><table><tr>{"".join(f"<th>{h}</th>" for h in headings)}</tr>'
    for line, mark in zip(lines, marks, strict=True):
        fill = "" if mark is None or mark.rival else ";background:currentColor"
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
