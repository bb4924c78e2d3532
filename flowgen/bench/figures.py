"""A benchmark's measurements, and the rows that are made of them. docs/bench.md defines both."""

from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

from flowgen.report import PETA

PLAIN, PEER = "none", "diffusers"
TERA = 1e12


class Lap(NamedTuple):
    """One timed run. Of the peer, only the sampling time and the memory are known."""

    seconds: Mapping[str, float]  # by stage
    peak_memory_gb: Mapping[str, float | None]
    flops: int | None = None
    compression: float = 0  # seconds
    token_passes: int = 0
    report: Mapping[str, Any] | None = None


def spread(values: Iterable[float]) -> dict[str, Any]:
    runs = list(values)
    return {"median": median(runs), "min": min(runs), "max": max(runs), "runs": runs}


def rows(laps: Mapping[str, list[Lap]], rate: float) -> list[dict[str, Any]]:
    """Ratios are of medians. `rate` is in FLOP/s."""
    sampling = {name: median(lap.seconds["denoise"] for lap in own) for name, own in laps.items()}
    plain_flops = laps[PLAIN][0].flops or 0

    def row(name: str, own: list[Lap]) -> dict[str, Any]:
        last, seconds = own[-1], sampling[name]
        flops, faster = last.flops, sampling[PLAIN] / seconds
        compression = median(lap.compression / lap.seconds["denoise"] for lap in own)
        peaks = {key: [lap.peak_memory_gb[key] for lap in own] for key in last.peak_memory_gb}
        return {
            "policy": name,
            "latency_s": {key: spread(lap.seconds[key] for lap in own) for key in last.seconds},
            "pflops": flops and flops / PETA,
            "tflops_per_s": flops and flops / seconds / TERA,
            "of_matrix_rate": flops and flops / seconds / rate,
            "fewer_flops": flops and plain_flops / flops,
            "faster": faster,
            "faster_over_fewer": flops and faster * flops / plain_flops,
            "faster_than_peer": sampling[PEER] / seconds if PEER in sampling else None,
            "compression_share": compression or None,
            "token_passes": last.token_passes,
            "peak_memory_gb": {k: max(filter(None, v), default=None) for k, v in peaks.items()},
            **{key: last.report and last.report[key] for key in ("hardware", "settings")},
        }

    return [row(name, own) for name, own in laps.items()]
