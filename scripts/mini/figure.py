"""Draw the docs' picture of the caches and of compression, from runs of magi-mini.

python -m scripts.mini.figure docs/caching.svg
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from flowgen.evaluate.plots import COLOURS, step_map, svg, text
from scripts.mini.demo import PROMPT
from scripts.mini.sampling import Mini

CAPTIONS = {
    "teacache-fast": "TeaCache: all active chunks compute together, or none does",
    "flowcache-fast": "FlowCache: each chunk decides for itself",
    "motioncache-fast": "MotionCache: later on, each token does; mid tones are some of a chunk's",
}
MARGIN, WIDTH, SLOT = 16, 680, 62


def steps(mini: Mini) -> Iterator[str]:
    yield text(MARGIN, 22, "A line for each chunk, iterations to the right. Dark is computed.")
    for number, (policy, caption) in enumerate(CAPTIONS.items()):
        top = 50 + 86 * number
        ledger = mini.clip(PROMPT, {"policy": policy, "frames": 144})[1].ledger
        drawn = step_map(ledger, COLOURS[number], WIDTH - 2 * MARGIN, 9)
        yield text(MARGIN, top, caption)
        yield f'<g transform="translate({MARGIN} {top + 8})">{drawn}</g>'


def store(top: int, caption: str, history: list[str]) -> Iterator[str]:
    yield text(MARGIN, top, caption)
    for slot, name in enumerate([*history, "6", "7", "8", "9"]):
        left, colour = MARGIN + SLOT * slot, "#c8c8c8" if slot < len(history) else COLOURS[5]
        yield f'<rect x="{left}" y="{top + 8}" width="{SLOT - 3}" height="26" fill="{colour}"/>'
        yield text(left + SLOT / 2 - 1, top + 25, name, "middle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        *steps(Mini("magi-mini")),
        *store(
            322, "The KV store at chunk 9: finished chunks in grey, active in blue", [*"012345"]
        ),
        *store(
            380, "With --kv-budget 1: each head keeps its best keys of the finished", ["0 to 5"]
        ),
    ]
    picture = svg(WIDTH, 430, "Steps computed by each cache, and the KV store", "".join(parts))
    parser.parse_args().output.write_text(picture + "\n")


if __name__ == "__main__":
    main()
