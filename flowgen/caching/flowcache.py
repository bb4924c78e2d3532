"""FlowCache (arXiv 2602.10825) decides for each chunk whether to compute or to reuse."""

from collections import defaultdict
from typing import ClassVar, Literal

from pydantic import Field

from flowgen.caching.costs import Iteration
from flowgen.caching.policy import Accumulator, Decisions, Policy, ReuseSettings, Signals
from flowgen.config.schema import FINISHED_KV


class FlowCacheSettings(ReuseSettings):
    per_chunk: ClassVar[bool] = True

    method: str = "flowcache"
    finished_kv: Literal["exact", "clean", "last_step"] = Field(
        default="last_step", description=FINISHED_KV
    )
    force_last: bool = Field(default=True, description="Always compute each chunk's last step")
    force_end: bool = Field(default=False, description="Always compute a window's last iteration")

    def forces_chunk(self, iteration: Iteration, chunk: int) -> bool:
        ends = self.force_end and iteration.index == iteration.count - 1
        return ends or self.forces(iteration.steps[chunk], iteration.last_step)

    def takes_token_steps(self, steps: int) -> bool:
        return False

    def start(self) -> Policy:
        return FlowCache(self)


class FlowCache(Policy):
    saved = ("accumulators",)

    def __init__(self, settings: FlowCacheSettings) -> None:
        self.settings = settings
        self.accumulators: dict[int, Accumulator] = defaultdict(lambda: Accumulator(settings))

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        computes = {
            chunk: self.accumulators[chunk].computes(
                self.settings.forces_chunk(iteration, chunk), iteration, signals, chunk
            )
            for chunk in iteration.steps
        }
        return {(chunk, branch): computes[chunk] for chunk, branch in iteration.pairs()}

    def trace(self, chunk: int) -> dict[str, float]:
        return self.accumulators[chunk].compared
