"""Holds a benchmark's options and output files, checked before any weights are made or loaded."""

import secrets
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from flowgen.config.options import Options
from flowgen.config.parts import PART_KEYS
from flowgen.config.validation import flag
from flowgen.engine.outputs import DEFAULT_FOLDER
from flowgen.errors import InputError
from flowgen.io.files import FileSet
from flowgen.paths import PathLike
from flowgen.pipeline import Pipeline
from flowgen.workflows.bench.abilities import peer_problem, random_weights_of
from flowgen.workflows.experiment import Experiment

MAX_REPEATS = 100
PROMPT = "a red circle moves left over grass"
# Random weights come with a mini model's tokenizer, which gives one token a word. A hundred is
# our estimate for SkyReels' default negative prompt under the real one.
RANDOM_PROMPT, RANDOM_NEGATIVE = "red " * 40, "blue " * 100


@dataclass(frozen=True, kw_only=True)
class BenchJob:
    """The options of `flowgen bench`."""

    policies: Sequence[str]
    prompt: str | None
    repeats: int
    random_weights: bool
    scale: bool
    weights_dir: PathLike | None
    peer: bool | None  # whether to time diffusers too; None does if it can make the same video
    tuned_peer: bool | None = None  # whether to time it compiled too; None does on a GPU
    mp4: bool
    profile: bool
    options: Options

    @property
    def weights(self) -> str:
        return "scale" if self.scale else "random" if self.random_weights else "real"

    def check(self, pipeline: Pipeline) -> Experiment:
        if not 1 <= self.repeats <= MAX_REPEATS:
            raise InputError(f"--repeats cannot be {self.repeats}: give 1 to {MAX_REPEATS}.")
        if self.weights == "real" and self.weights_dir is not None:
            raise InputError(
                "--weights-dir keeps the weights that --random-weights or --scale makes. For "
                "weights of your own, use --checkpoint."
            )
        parts = pipeline.weights_for(self.options).parts
        given = [flag(key) for key in PART_KEYS if getattr(parts, key)]
        if self.weights != "real" and (given or not isinstance(pipeline.family.source, str)):
            own = given[0] if given else pipeline.family.name
            raise InputError(f"{own} has its own weights. Leave out --random-weights and --scale.")
        experiment = self.experiment(pipeline)
        if self.tuned_peer and self.peer is False:
            raise InputError("--tuned-peer times diffusers, which --no-peer leaves out. Give one.")
        if (self.peer or self.tuned_peer) and (
            reason := peer_problem(experiment.request.spec, experiment.reference)
        ):
            raise InputError(f"diffusers cannot make this video: {reason}. Leave out --peer.")
        return experiment

    def experiment(self, pipeline: Pipeline) -> Experiment:
        options, prompt = self.options.copy(), PROMPT
        if self.weights != "real":
            prompt = RANDOM_PROMPT
            if options.get("negative") is None and pipeline.family.defaults["negative"]:
                options["negative"] = RANDOM_NEGATIVE
        if self.scale and options.get("width") is None:
            options["width"] = random_weights_of(pipeline.family).scale_frame[0]
        if self.scale and options.get("height") is None:
            options["height"] = random_weights_of(pipeline.family).scale_frame[1]
        return Experiment(
            pipeline, [prompt if self.prompt is None else self.prompt], self.policies, options
        )


class BenchFolder(FileSet):
    """The report, and a scratch folder beside it, since the system's one is often in memory."""

    scratch: Path | None = None

    def __init__(self, report: PathLike | None, model: str, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        with self.claiming():
            self.report = self.claim(report or DEFAULT_FOLDER / f"bench-{model}-{stamp}.json")
            self.scratch = Path(mkdtemp(".partial", "bench.", self.report.target.parent))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
