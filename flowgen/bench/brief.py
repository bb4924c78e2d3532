"""What a benchmark will run, checked before any weights are made or loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowgen.errors import InputError
from flowgen.evaluate.plan import Plan
from flowgen.host import Host
from flowgen.paths import PathLike
from flowgen.settings.resolve import Options

MAX_REPEATS = 100
PROMPT = "a red circle moves left over grass"
# Random weights come with a mini model's tokenizer, which gives one token a word. A hundred is
# our estimate for SkyReels' default negative prompt under the real one.
RANDOM_PROMPT, RANDOM_NEGATIVE = "red " * 40, "blue " * 100


@dataclass(frozen=True, kw_only=True)
class Brief:
    policies: Sequence[str]
    prompt: str | None
    repeats: int
    random_weights: bool
    scale: bool
    weights_dir: PathLike | None
    peer: bool | None  # None runs it where it can make the same video
    mp4: bool
    profile: bool
    options: Options

    @property
    def weights(self) -> str:
        return "scale" if self.scale else "random" if self.random_weights else "real"

    def check(self, host: Host) -> Plan:
        if not 1 <= self.repeats <= MAX_REPEATS:
            raise InputError(f"--repeats cannot be {self.repeats}: give 1 to {MAX_REPEATS}.")
        if self.weights == "real" and self.weights_dir is not None:
            raise InputError(
                "--weights-dir keeps the weights that --random-weights or --scale makes. For "
                "weights of your own, use --checkpoint."
            )
        if self.weights != "real" and (host.checkpoint or not isinstance(host.card.source, str)):
            own = "--checkpoint" if host.checkpoint else host.card.name
            raise InputError(f"{own} has its own weights. Leave out --random-weights and --scale.")
        plan = self.plan(host)
        if self.peer and (reason := host.card.check_peer(plan.reference)):
            raise InputError(f"diffusers cannot make this video: {reason}. Leave out --peer.")
        return plan

    def plan(self, host: Host) -> Plan:
        options, prompt = self.options.copy(), PROMPT
        if self.weights != "real":
            prompt = RANDOM_PROMPT
            if options.get("negative") is None and host.card.defaults["negative"]:
                options["negative"] = RANDOM_NEGATIVE
        if self.scale and options.get("width") is None:
            options["width"] = host.card.scale_frame[0]
        if self.scale and options.get("height") is None:
            options["height"] = host.card.scale_frame[1]
        return Plan(host, [prompt if self.prompt is None else self.prompt], self.policies, options)
