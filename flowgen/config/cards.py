"""The published figures of common GPUs, with which `--card` forecasts a run on another machine."""

import re
from typing import NamedTuple

from flowgen.errors import InputError, did_you_mean


class Card(NamedTuple):
    tflops: float  # NVIDIA's peak for dense bfloat16 products with float32 sums
    bandwidth: float  # of its memory, in GB/s
    memory: float  # GB
    sustained: float  # our estimate of the share of the peak that large products reach


CARDS = {
    "h200": Card(989, 4800, 141, 0.65),
    "h100": Card(989, 3350, 80, 0.65),  # the SXM model
    "a100": Card(312, 2039, 80, 0.75),
    "l40s": Card(362, 864, 48, 0.6),
    "l4": Card(121, 300, 24, 0.5),
    "a10": Card(125, 600, 24, 0.55),
    "a6000": Card(155, 768, 48, 0.75),
    "rtx5090": Card(209, 1792, 32, 0.95),
    "rtx4090": Card(165, 1008, 24, 0.95),
    "rtx4080": Card(97, 717, 16, 0.95),
    "rtx3090": Card(71, 936, 24, 0.95),
    "rtx3060": Card(25, 360, 12, 0.95),
}


def card_name(typed: str) -> str:
    """Return the name in `CARDS` of a card as people write it, such as "RTX 4090" or "4090"."""
    name = re.sub(r"[\W_]|nvidia|geforce", "", str(typed).lower())
    for candidate in (name, f"rtx{name}", name.removeprefix("rtx")):
        if candidate in CARDS:
            return candidate
    raise InputError(
        f"There is no --card {typed}.{did_you_mean(name, CARDS)} Use {', '.join(CARDS)}."
    )
