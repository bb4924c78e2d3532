"""Checks a calibration's options before any weights load, and builds and writes its preset."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from flowgen.config.options import Options
from flowgen.config.presets import SCHEMA, to_yaml
from flowgen.config.resolve import fixed_cost, flatten
from flowgen.engine.sharing import settings_without_paths
from flowgen.errors import InputError
from flowgen.io.files import FileSet
from flowgen.paths import PathLike, expand, file_name
from flowgen.pipeline import Pipeline
from flowgen.version import __version__
from flowgen.workflows.calibrate.search import Search, Trial
from flowgen.workflows.experiment import Experiment, Prompts

MAX_PROMPTS, MAX_CHARACTERS = 256, 200_000  # the preset holds them, and must stay readable
# The default prompts cover a face, fast motion, a moving camera, and fine texture.
PROMPTS = (
    "A close-up of an old fisherman who laughs and turns his head, in soft window light",
    "A brown dog runs along a beach and leaps after a ball, spray flying from its paws",
    "The camera glides down a busy city street at night, past neon signs and wet asphalt",
    "Wind moves through a field of tall wheat under slowly drifting clouds",
)
TOY_PROMPTS = (
    "a red circle moves left over grass",
    "a blue square moves up over sand",
    "a yellow triangle moves right over water",
    "a white circle moves down over stone",
)
# The gain is measured on these, unless the user gives prompts for that.
HELD_OUT = (
    "A cyclist rides through a puddle in an autumn park, and leaves scatter behind her",
    "A chef flips vegetables in a flaming wok, seen from the side in a steamy kitchen",
)
TOY_HELD_OUT = ("a green square moves right over stone", "a purple triangle moves down over sand")
PLAN_TRIALS = 8  # that `auto` gets for each prompt, unless --runs says otherwise
MAX_RUNS = 100_000

TUNED_FOR = ("steps", "guidance", "sampler.shift", "sampler.causal_block_size")


class CalibrationJob:
    """What to calibrate. As in a comparison, the policy gets the reference's `sampler.` values."""

    def __init__(
        self,
        pipeline: Pipeline,
        prompts: Prompts | None,
        options: Options,
        held_out: Prompts | None = None,
        runs: int | None = None,
    ) -> None:
        toy = pipeline.family.name.endswith("-mini")
        if prompts is None:
            prompts = TOY_PROMPTS if toy else PROMPTS
        shared = options.copy()
        policy = shared.pop("policy", None) or "auto"
        cache = shared.pop("cache", None) or {}
        overrides = {f"cache.{key}": value for key, value in cache.items()}
        overrides |= shared.get("overrides") or {}
        if "cache.threshold" in overrides:
            raise InputError("A calibration fits cache.threshold. Give its cost with --speedup.")
        # What the user set is not fitted.
        self.fixed = {*overrides, *(f"kv.{key}" for key in shared.get("kv") or {})}
        self.fixed |= {"kv.budget"} if shared.get("kv_budget") is not None else set()
        # A preset's own budget shapes the history, so the uncached run must know of it too.
        spec = pipeline.weights_for(options).spec
        own = spec.resolve("a", shared | {"policy": policy, "overrides": overrides})[0]
        shared["kv_budget"] = own.kv.budget
        if own.cache.method == "none" and own.kv.budget is None:
            raise InputError("none has nothing to fit without --kv-budget. Name another --policy.")
        if own.cache.reuses and not own.cache.takes_speedup:
            raise InputError(
                f"{policy} {fixed_cost(own.cache)}, which leaves nothing to fit at a given cost. "
                "Use --policy auto, or `flowgen compare --sweep`."
            )
        shared["overrides"] = overrides
        self.experiment = Experiment(pipeline, prompts, [policy], shared)
        prompts = self.experiment.prompts
        if len(prompts) > MAX_PROMPTS or sum(map(len, prompts)) > MAX_CHARACTERS:
            raise InputError(
                f"Give at most {MAX_PROMPTS} prompts, with {MAX_CHARACTERS:,} characters in all: "
                "each is made about ten times. Four to eight unlike ones are enough."
            )
        (self.start,) = self.experiment.policies.values()

        self.files = self.experiment.files
        if held_out is None:
            self.held_out = [p for p in (TOY_HELD_OUT if toy else HELD_OUT) if p not in prompts]
        elif held_out:
            check = Experiment(pipeline, held_out, [policy], shared)
            self.held_out, self.files = list(check.prompts), self.files + check.files
        else:
            self.held_out = []
        if len(self.held_out) > MAX_PROMPTS or set(self.held_out) & set(prompts):
            raise InputError(
                f"--held-out takes up to {MAX_PROMPTS} prompts that are not searched on."
            )
        self.trial_runs = self._trial_runs(runs)

    def _trial_runs(self, runs: int | None) -> int | None:
        """Return how many of the user's `runs` are left for the search itself."""
        if runs is None:
            return None
        prompts, start = len(self.experiment.prompts), self.start
        measured = start.cache.reuses and start.speedup is None  # to learn the preset's own speedup
        others = prompts * (1 + measured) + 3 * len(self.held_out)
        least = others + 2 * prompts
        if not isinstance(runs, int) or not least <= runs <= MAX_RUNS:
            raise InputError(
                f"--runs cannot be {runs!r}: with {prompts} prompts and {len(self.held_out)} held "
                f"out, trying one change takes {least}. Give from that to {MAX_RUNS:,}, or fewer "
                "prompts."
            )
        return runs - others


class PresetFile(FileSet):
    """The output preset. During the search, the best one so far is saved at `unfinished`."""

    def __init__(self, path: PathLike, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        if expand(path).suffix.lower() not in (".yaml", ".yml"):
            raise InputError(f"--output must name a .yaml file, such as mine.yaml, not {path}.")
        with self.claiming():
            self.preset = self.claim(path)
            self.unfinished = self.preset.target.with_suffix(".unfinished.yaml")
            self.inputs.protect(self.unfinished, "Rename it, or use another --output.")

    def save_progress(self, preset: dict[str, Any]) -> None:
        with FileSet(()) as files:
            files.claim(self.unfinished).write(to_yaml(preset).encode())
            files.publish()

    def finish(self, preset: dict[str, Any]) -> None:
        self.preset.write(to_yaml(preset).encode())
        self.publish()
        self.unfinished.unlink(missing_ok=True)


def build_preset(
    job: CalibrationJob, search: Search, check: dict[str, Any] | None = None
) -> dict[str, Any]:
    assert search.best is not None
    best, experiment, start = search.best, job.experiment, job.start
    settings, base = best.settings, file_name(start.policy)
    thresholds = [outcome.threshold for outcome in best.outcomes if outcome.threshold]
    if thresholds:  # for a run without a speedup
        settings = settings.changed("cache.threshold", float(f"{median(thresholds):.3g}"))
    shrinks = settings.kv.budget or settings.kv.bits
    sections = settings.model_dump(include={"cache", "kv"} if shrinks else {"cache"})
    values, before = flatten(settings), flatten(start)

    def source(key: str) -> str:
        if key in job.fixed:
            return "Set for the calibration"
        if key == "cache.threshold" and thresholds:
            return "Fitted by flowgen calibrate, and unused while the preset has a speedup"
        return f"As in {base}" if values[key] == before[key] else "Fitted by flowgen calibrate"

    spec = experiment.request.spec
    origin = experiment.request.weights.parts.checkpoint or spec.source
    left_out = {"prompt", "seed", "policy", "cache", "kv"}
    prompts = (experiment.for_prompt(start, index) for index in range(len(experiment.prompts)))
    return {
        "schema": SCHEMA,
        "description": f"{settings.cache.method}, calibrated on {spec.name}",
        "speedup": settings.speedup,
        **sections,
        "tuned_for": {"parameters": spec.parameters}
        | {key: values[key] for key in TUNED_FOR if key in values},
        "sources": {
            name: source(f"{section}.{name}")
            for section, names in sections.items()
            for name in names
            if name != "method"
        },
        "fitted_on": {
            "version": __version__,
            "checkpoint": origin if isinstance(origin, str) else origin.name,
            "prompts": [{"prompt": each.prompt, "seed": each.seed} for each in prompts],
            "settings": settings_without_paths(experiment.reference.model_dump(exclude=left_out)),
            "psnr": round(best.psnr, 2),
            "trials": list(map(_described, search.trials)),
            **(check or {}),
        },
    }


def _described(trial: Trial) -> dict[str, Any]:
    return {
        "change": trial.change,
        "psnr": [round(outcome.psnr, 2) for outcome in trial.outcomes],
        "fewer_flops": round(trial.speedup, 2) if trial.outcomes else None,
        "kept": trial.kept,
    }
