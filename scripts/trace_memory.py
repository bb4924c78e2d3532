"""Check the memory forecast against the real code, at full size, on tensors without data.

    python -m scripts.trace_memory

The checkpoints are sparse files. Memory does not depend on the number of steps, so there are only
four, and the caches' phases are shortened to fit. The exit status is 1 if a forecast misses by
over 10%, or a run does not fit its limit.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from flowgen.config.options import Options
from flowgen.engine.generate import generate
from flowgen.engine.memory import MemoryPlan, MemoryPlanner, stated_limits
from flowgen.engine.run import Run
from flowgen.io.state_files import flatten
from flowgen.listener import Listener
from flowgen.models.base import MODELS, ModelSpec
from flowgen.models.magi import synthetic as magi
from flowgen.models.wan import synthetic as wan
from flowgen.workflows.bench.abilities import random_weights_of
from flowgen.workflows.bench.job import RANDOM_NEGATIVE, RANDOM_PROMPT
from scripts.tracer import META, Tracer

TOLERANCE = 0.1
MAKERS: dict[str, Any] = {"skyreels": wan, "magi": magi}
FAST: Options = {"policy": "motioncache-fast"}
MINUTE: Options = {"policy": "none", "frames": 957}
SCENARIOS: list[tuple[str, Options]] = [
    ("skyreels", FAST | {"frames": 1457, "max_memory": 24}),
    ("skyreels", FAST | {"frames": 1457, "max_memory": 12}),
    ("magi", FAST | {"frames": 1440, "max_memory": 24}),
    ("skyreels", FAST | {"frames": 257}),
    ("skyreels", FAST | {"frames": 257, "max_memory": 6}),
    ("skyreels", FAST | {"frames": 257, "max_memory": 12, "kv_bits": 4}),
    ("magi", FAST | {"frames": 240}),
    ("magi", FAST | {"frames": 240, "max_memory": 12}),
    ("magi", {"policy": "flowcache-fast", "frames": 240, "max_memory": 24, "kv_bits": 8}),
    ("longlive", MINUTE | {"max_memory": 8.59, "prompt_at": {30: "blue " * 40}}),
    ("longlive", MINUTE | {"frames": 161, "kv_budget": 1, "sampler": {"positions": "relative"}}),
    ("causal-forcing", {"policy": "none"}),
]


class Trace(NamedTuple):
    plan: MemoryPlan
    stages: dict[str, int]  # the peak of each
    snapshot: int


class Watch(Listener):
    """Also stands in for the journal, to weigh what it would save."""

    state = None

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.current, self.snapshot = tracer, "load", 0
        self.stages: dict[str, int] = {}

    def stage(self, name: str) -> None:
        self.stages[self.current] = max(self.stages.get(self.current, 0), self.tracer.peak)
        self.current, self.tracer.peak = name, self.tracer.bytes

    def save(self, latents: torch.Tensor, state: Any, large: bool) -> None:
        flatten(state, tensors := list[torch.Tensor]())
        self.snapshot = max(self.snapshot, large * sum(tensor.nbytes for tensor in tensors))

    def save_in_background(self, latents: torch.Tensor, state: Any) -> None:
        pass

    def check(self) -> None:
        pass


def hollow_spec(model: str, folder: Path, size: Any = None) -> ModelSpec[Any]:
    if size is None:
        random_weights_of(MODELS[model]).write_random(folder, False, META, torch.bfloat16)
    else:
        MAKERS[model].write_random(folder, size, META, torch.bfloat16)
    return MODELS[model].with_weights(folder)


def trace(spec: ModelSpec[Any], options: Options) -> Trace:
    brief: dict[str, Any] = {"sampler.ar_step": 1} if spec.name == "skyreels" else {}
    if "cache" in (policy := str(options["policy"])):
        brief |= {"cache.warmup_steps": 1, "cache.polynomial": [1.0]}
    if "motion" in policy:
        brief["cache.phase1_steps"] = 0
    chosen: Options = {
        "steps": 4,
        **options,
        "overrides": {**brief, **(options.get("overrides") or {})},
    }
    if spec.name == "skyreels":
        chosen["negative"] = RANDOM_NEGATIVE
    settings = spec.resolve(RANDOM_PROMPT, chosen)[0]
    planner = MemoryPlanner(spec, 2, False)
    plan = planner.choose(settings, stated_limits(settings, META))
    if plan.overlaps:  # a trace has one stream, so the two stages are checked each by itself
        plan = next(each for each in planner.plans(settings) if not each.overlaps)

    # Tokens without values cannot be checked for repeats.
    with Tracer() as tracer, patch("flowgen.engine.signals._problem", return_value=None):
        watch: Any = Watch(tracer)
        run = Run(META, torch.bfloat16, spec.head_dim, listener=watch, memory_plan=plan)
        run.saver = watch
        model = spec.load(META, torch.bfloat16, plan.savings.offload_weights)
        with model.text_encoder.bypass_cache():  # which builds it while the stage is still `load`
            frames = sum(len(segment.frames) for segment in generate(model, settings, run))
        watch.stage("")
    assert frames == settings.frames
    del watch.stages["load"]  # where networks are built on the meta device in earnest
    return Trace(plan, watch.stages, watch.snapshot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="of the scenarios, from 0")
    missed = False
    for row in parser.parse_args().rows or range(len(SCENARIOS)):
        model, options = SCENARIOS[row]
        with TemporaryDirectory() as folder:
            plan, stages, snapshot = trace(hollow_spec(model, Path(folder)), options)
        peak = max(stages.values())
        print(model, options, plan.savings, sep="\n  ")
        pairs = {name: (size, stages[name]) for name, size in plan.stages.items()}
        pairs |= {"peak": (plan.device, peak), "snapshot": (plan.snapshot, snapshot)}
        for name, (forecast, traced) in pairs.items():
            print(f"  {name}: forecast {forecast / 1e9:.2f} GB, traced {traced / 1e9:.2f} GB")
        print(f"  host: forecast {plan.host / 1e9:.1f} GB", flush=True)
        limit = options.get("max_memory") or float("inf")
        missed |= abs(plan.device / peak - 1) > TOLERANCE or peak > 1e9 * limit
    sys.exit(missed)


if __name__ == "__main__":
    main()
