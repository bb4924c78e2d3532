"""The preset that a calibration writes, with what it was fitted on."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from flowgen.calibrate.brief import Brief
from flowgen.calibrate.search import Search, Trial
from flowgen.errors import InputError
from flowgen.host import Host
from flowgen.media.files import FileSet
from flowgen.paths import PathLike
from flowgen.settings.follow import flatten
from flowgen.settings.presets import SCHEMA, to_yaml
from flowgen.version import __version__

TUNED_FOR = ("steps", "guidance", "sampler.shift", "sampler.causal_block_size")


class PresetFile(FileSet):
    """Until the search ends, the best preset so far stands beside it as `unfinished`."""

    def __init__(self, path: PathLike, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        if Path(path).suffix.lower() not in (".yaml", ".yml"):
            raise InputError(f"--output must name a .yaml file, such as mine.yaml, not {path}.")
        with self.claiming():
            self.preset = self.claim(path)
        self.unfinished = self.preset.target.with_suffix(".unfinished.yaml")

    def keep(self, preset: dict[str, Any]) -> None:
        with FileSet(()) as files:
            files.claim(self.unfinished).write(to_yaml(preset).encode())
            files.publish()

    def finish(self, preset: dict[str, Any]) -> None:
        self.preset.write(to_yaml(preset).encode())
        self.publish()
        self.unfinished.unlink(missing_ok=True)


def build_preset(host: Host, brief: Brief, search: Search) -> dict[str, Any]:
    assert search.best is not None
    best, plan, start = search.best, brief.plan, brief.start
    settings, base = best.settings, start.policy
    thresholds = [outcome.threshold for outcome in best.outcomes if outcome.threshold]
    if thresholds:  # for a run without a speedup
        settings = settings.changed("cache.threshold", float(f"{median(thresholds):.3g}"))
    shrinks = settings.kv.budget or settings.kv.bits
    sections = settings.model_dump(include={"cache", "kv"} if shrinks else {"cache"})
    values, before = flatten(settings), flatten(start)

    def source(key: str) -> str:
        if key in brief.fixed:
            return "Set for the calibration"
        if key == "cache.threshold" and thresholds:
            return "Fitted by flowgen calibrate, and unused while the preset has a speedup"
        return f"As in {base}" if values[key] == before[key] else "Fitted by flowgen calibrate"

    prompts = (plan.for_prompt(start, index) for index in range(len(plan.prompts)))
    return {
        "schema": SCHEMA,
        "description": f"{settings.cache.method}, calibrated on {host.card.name}",
        "speedup": settings.speedup,
        **sections,
        "tuned_for": {"parameters": host.card.parameters}
        | {key: values[key] for key in TUNED_FOR if key in values},
        "sources": {
            name: source(f"{section}.{name}")
            for section, names in sections.items()
            for name in names
            if name != "method"
        },
        "fitted_on": {
            "version": __version__,
            "checkpoint": str(host.checkpoint or host.card.source),
            "prompts": [{"prompt": each.prompt, "seed": each.seed} for each in prompts],
            "settings": plan.reference.model_dump(
                exclude={"prompt", "seed", "policy", "cache", "kv"}
            ),
            "psnr": round(best.psnr, 2),
            "trials": list(map(_described, search.trials)),
        },
    }


def _described(trial: Trial) -> dict[str, Any]:
    return {
        "change": trial.change,
        "psnr": [round(outcome.psnr, 2) for outcome in trial.outcomes],
        "fewer_flops": round(trial.speedup, 2) if trial.outcomes else None,
        "kept": trial.kept,
    }
