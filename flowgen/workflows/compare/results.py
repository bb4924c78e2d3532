"""Collects a comparison's metrics, formats them as a table, and claims its output files."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from flowgen.caching.costs import COST_TOLERANCE
from flowgen.io.files import FileSet
from flowgen.paths import PathLike, expand
from flowgen.version import __version__
from flowgen.workflows.recording import Recording

SCHEMA = 1
PLAIN = "none"
AVERAGED = ("steps", "pflops", "latency_s", "denoise_s", "psnr", "psnr_moving", "ssim", "lpips")
HEADINGS = (
    "Policy",
    "PFLOPs",
    "Fewer FLOPs",
    "Seconds",
    "Faster",
    "PSNR dB",
    "Worst",
    "Moving",
    "SSIM",
    "LPIPS",
)


def baseline_name(policy: str) -> str:
    """Return the row name of a policy's baseline: the uncached sampler at the same FLOPs."""
    return f"fewer-steps@{policy}"


class ComparisonResults:
    """The metrics of each video, and each row's means over all prompts."""

    def __init__(self, lpips_problem: str | None, warnings: list[str]) -> None:
        self.lpips_problem, self.warnings = lpips_problem, warnings
        self.videos: dict[str, list[dict[str, Any]]] = {}
        self.first: dict[str, dict[str, Any]] = {}  # each row's first report
        self.baselines: dict[str, str] = {}  # the policy that each baseline row belongs to

    def add(
        self, name: str, recording: Recording, fidelity: dict[str, Any], baseline_of: str | None
    ) -> None:
        report = recording.report
        self.first.setdefault(name, report)
        self.baselines |= {name: baseline_of} if baseline_of else {}
        video = {key: report[key] for key in ("prompt", "seed")} | {
            "steps": recording.steps,
            "sampler": report["settings"]["sampler"],
            "pflops": report["pflops"]["executed"],
            "latency_s": recording.seconds,
            "denoise_s": report["latency_s"]["denoise"],
            **fidelity,
            "peak_memory_gb": {
                key: report["peak_memory_gb"][key] for key in ("device", "kv_cache")
            },
            "reuse": report["reuse"],
        }
        self.videos.setdefault(name, []).append(video)

    def latest(self) -> dict[str, Any]:
        """Return each row's metrics for the latest prompt."""
        return {"schema": SCHEMA, "videos": {name: each[-1] for name, each in self.videos.items()}}

    def check_baselines(self) -> Iterator[str]:
        """Yield a warning for each baseline that is no fair match for its policy."""
        for baseline, policy in self.baselines.items():
            ours, theirs = (sum(v["pflops"] for v in self.videos[r]) for r in (policy, baseline))
            if self.videos[PLAIN][0]["steps"] in (v["steps"] for v in self.videos[baseline]):
                yield f"{policy} saves so little that its rival is the uncached video itself."
            elif abs(theirs / ours - 1) > COST_TOLERANCE:
                yield (
                    f"The rival of {policy} has {theirs / ours:.0%} of its FLOPs, since no step "
                    "count comes nearer. Allow for that when you compare them."
                )

    def content(self) -> dict[str, Any]:
        plain = self.first[PLAIN]
        return {
            "schema": SCHEMA,
            "version": __version__,
            "model": plain["model"],
            "prompts": [{key: v[key] for key in ("prompt", "seed")} for v in self.videos[PLAIN]],
            **{key: plain[key] for key in ("settings", "inputs", "hardware")},
            "lpips_problem": self.lpips_problem,
            "warnings": self.warnings,
            "rows": [self._row(name) for name in self.videos],
        }

    def _row(self, name: str) -> dict[str, Any]:
        def mean(key: str, row: str = name) -> Any:
            values = [video[key] for video in self.videos[row] if video[key] is not None]
            return fmean(values) if values else None

        psnr = [video["psnr"] for video in self.videos[name]]
        return {
            "policy": name,
            "same_cost_as": self.baselines.get(name),
            **{key: mean(key) for key in AVERAGED},
            "psnr_spread": stdev(psnr) if len(psnr) > 1 else None,
            "psnr_worst": min(psnr),
            "fewer_flops": mean("pflops", PLAIN) / mean("pflops"),
            "faster": mean("latency_s", PLAIN) / mean("latency_s"),
            **{key: self.first[name]["settings"][key] for key in ("cache", "kv", "speedup")},
            "videos": self.videos[name],
        }


def title(row: dict[str, Any]) -> str:
    return f"none, {row['steps']:.3g} steps" if row["same_cost_as"] else row["policy"]


def table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """Return the headings, then a line of cells for each row. Empty columns are left out."""
    lines = [HEADINGS, *(_cells(row, plain=row is rows[0]) for row in rows)]
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*filled, strict=True)]


def _cells(row: dict[str, Any], plain: bool) -> tuple[str, ...]:
    def shown(key: str, form: str) -> str:
        return "" if plain or row[key] is None else form.format(row[key])

    return (
        title(row),
        f"{row['pflops']:.4g}",
        shown("fewer_flops", "{:.2f}x"),
        f"{row['latency_s']:.1f}",
        shown("faster", "{:.2f}x"),
        shown("psnr", "{:.1f}") + shown("psnr_spread", " ± {:.1f}"),
        shown("psnr_worst", "{:.1f}") if len(row["videos"]) > 1 else "",
        shown("psnr_moving", "{:.1f}"),
        shown("ssim", "{:.4f}"),
        shown("lpips", "{:.4f}"),
    )


class ComparisonFolder(FileSet):
    """The output files of a comparison."""

    def __init__(self, folder: PathLike, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        self.path = expand(folder)
        # Results so far go here. A failure keeps them, and leaves earlier comparisons intact.
        name = f"compare.unfinished-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.jsonl"
        self.unfinished = self.path / name
        with self.claiming():
            self.json, self.video, self.page = (
                self.claim(self.path / f"compare.{kind}") for kind in ("json", "mp4", "html")
            )

    def save_progress(self, results: dict[str, Any]) -> None:
        with self.unfinished.open("a") as file:
            print(json.dumps(results), file=file)
