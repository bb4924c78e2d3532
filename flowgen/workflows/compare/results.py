"""Averages each row's figures over the prompts, with intervals from paired differences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from flowgen.caching.costs import COST_TOLERANCE
from flowgen.config.schema import Settings
from flowgen.workflows.compare.plan import Row, rival_name
from flowgen.workflows.compare.scores import Scores

Figures = dict[str, Any]  # of one video

AVERAGED = ("steps", "pflops", "latency_s", "denoise_s", "psnr", "psnr_moving", "ssim", "lpips")
CONFIDENCE = 0.95
SHORTEST = 2.0  # seconds. The scatter of a shorter run's time can be a third of it or more


class ComparisonResults:
    """Every row's videos, in the same order of prompts."""

    def __init__(self, rows: dict[str, Row], settings: dict[str, Settings], scores: Scores) -> None:
        self.rows, self.settings = rows, settings  # by name. A rival has its policy's row
        self.scores = scores
        self.videos: dict[str, list[Figures]] = {name: [] for name in rows}

    def table_rows(self) -> list[dict[str, Any]]:
        return [self._row(name, row) for name, row in self.rows.items() if self.videos[name]]

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each rival that is no fair match, and for times of little worth."""
        for name, row in self.rows.items():
            if name == row.name or not self.videos[name]:
                continue
            ours, theirs = (sum(v["pflops"] for v in self.videos[r]) for r in (row.name, name))
            if self._rival_is_reference(row):
                yield (
                    f"The rival of {row.name} is the uncached video itself, since no lower step "
                    "count is nearer in cost."
                )
            elif abs(theirs / ours - 1) > COST_TOLERANCE:
                yield (
                    f"The rival of {row.name} has {theirs / ours:.0%} of its FLOPs, since no step "
                    "count comes nearer. Allow for that when you compare them."
                )
        yield from self.scores.warnings()
        for name, row in self.rows.items():
            floors = (video.get("floor") for video in self.videos[row.reference])
            measured = zip(self.videos[name], floors, strict=True)
            gaps = [video["psnr"] - floor["psnr"] for video, floor in measured if floor]
            if row.policy and name == row.name and gaps and fmean(gaps) > 0:
                yield f"{name} lies above the floor, so its PSNR says only that it is that close."
        for problem in dict.fromkeys(self._time_problem(*pair) for pair in self.rows.items()):
            if problem:
                yield f"A speedup in time that is marked with ~ is not to be trusted: {problem}."

    def _rival_is_reference(self, row: Row) -> bool:
        pairs = zip(self.videos[rival_name(row.name)], self.videos[row.reference], strict=True)
        return any(rival["steps"] == plain["steps"] for rival, plain in pairs)

    def _floor(self, name: str, key: str) -> float | None:
        return _mean((video.get("floor") or {}).get(key) for video in self.videos[name])

    def _time_problem(self, name: str, row: Row) -> str | None:
        own, plain = self.videos[name], self.videos[row.reference]
        if any(a["device_name"] != b["device_name"] for a, b in zip(own, plain, strict=True)):
            return "the row and its reference were timed on different devices"
        if own and min(fmean(v["latency_s"] for v in each) for each in (own, plain)) < SHORTEST:
            return f"its runs are too short to time, at under {SHORTEST:g} s. Use `flowgen bench`"
        return None

    def _row(self, name: str, row: Row) -> dict[str, Any]:
        videos, plain = self.videos[name], self.videos[row.reference]
        is_policy, psnr = bool(row.policy and name == row.name), [v["psnr"] for v in videos]
        found: dict[str, Any] = {
            "policy": name,
            "same_cost_as": None if name == row.name else row.name,
            "preset": row.policy,
            "sweep": row.sweep,
            "reference": row.reference,
            **{key: _mean(video[key] for video in videos) for key in AVERAGED},
            "psnr_spread": stdev(psnr) if len(psnr) > 1 else None,
            "psnr_worst": min(psnr),
            "peak_device_gb": _mean(video["peak_memory_gb"]["device"] for video in videos),
            "kv_cache_gb": fmean(video["peak_memory_gb"]["kv_cache"] for video in videos),
            "floor_psnr": self._floor(name, "psnr"),
            "floor_ssim": self._floor(name, "ssim"),
            **self.scores.of(name),
            "time_problem": self._time_problem(name, row),
        }
        for key in ("psnr", "ssim", "lpips"):
            found[f"{key}_interval"] = _interval(videos, found[key], [v[key] for v in videos])
        for field, key in (("fewer_flops", "pflops"), ("faster", "latency_s")):
            # The delta method for the logarithm of a ratio of means, from each prompt's own pair.
            whole = fmean(video[key] for video in plain)
            found[field] = ratio = whole / found[key]
            pairs = zip(plain, videos, strict=True)
            errors = [a[key] / whole - b[key] / found[key] for a, b in pairs]
            ends = _interval(videos, math.log(ratio), errors)
            found[f"{field}_interval"] = ends and [math.exp(min(end, 700)) for end in ends]
        rival, first = self.videos.get(rival_name(name)), self._first_policy(row)
        if rival and self._rival_is_reference(row):
            rival = None  # whose PSNR only stands for infinity
        for field, key, other in (
            ("psnr_over_rival", "psnr", rival),
            ("ssim_over_rival", "ssim", rival),
            ("psnr_over_first", "psnr", None if first == name else self.videos.get(first)),
        ):
            others = other if other and is_policy else ()
            gains = [a[key] - b[key] for a, b in zip(videos, others, strict=False)]
            found[field] = _mean(gains)
            found[f"{field}_interval"] = _interval(videos, found[field], gains)
        settings = self.settings[name if is_policy else row.reference]
        return found | settings.model_dump(include={"cache", "kv", "speedup"}) | {"videos": videos}

    def _first_policy(self, row: Row) -> str:
        """Return the row of the first policy that was named, at the same swept values."""
        policies = [each for name, each in self.rows.items() if each.policy and name == each.name]
        alike = [
            each.name
            for each in policies
            if (each.policy, each.reference) == (policies[0].policy, row.reference)
            and all(row.sweep.get(key, value) == value for key, value in each.sweep.items())
        ]
        return alike[0] if len(alike) == 1 else ""


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _interval(
    videos: list[Figures], centre: float | None, values: Sequence[float | None]
) -> list[float] | None:
    """Return Student's interval around a mean. A prompt's samples count as one value."""
    from scipy.special import stdtrit

    by_prompt = defaultdict(list)
    for video, value in zip(videos, values, strict=False):
        if value is not None:
            by_prompt[video["prompt"]].append(value)
    means = list(map(fmean, by_prompt.values()))
    if centre is None or len(means) < 2:
        return None
    half = (
        float(stdtrit(len(means) - 1, (1 + CONFIDENCE) / 2)) * stdev(means) / math.sqrt(len(means))
    )
    return [centre - half, centre + half]
