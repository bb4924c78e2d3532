"""FlowCache (arXiv 2602.10825): one decision for each chunk."""

from collections import defaultdict
from typing import ClassVar, Literal

from flowgen.cache.policy import Accumulator, Decisions, Iteration, Policy, Probe, ReuseSettings


class FlowCacheSettings(ReuseSettings):
    per_chunk: ClassVar[bool] = True

    method: str = "flowcache"
    finished_kv: Literal["exact", "clean", "last_step"] = "last_step"
    force_last: bool = True

    def start(self) -> Policy:
        return FlowCache(self)


class FlowCache:
    def __init__(self, settings: FlowCacheSettings) -> None:
        self.settings = settings
        self.accumulators: dict[int, Accumulator] = defaultdict(lambda: Accumulator(settings))

    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        computes = {
            chunk: self.accumulators[chunk].computes(
                self.settings.forces(step, iteration.last_step), probe, chunk
            )
            for chunk, step in iteration.steps.items()
        }
        return {(chunk, branch): computes[chunk] for chunk, branch in iteration.pairs()}
