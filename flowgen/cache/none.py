"""The plain sampler: every chunk is computed on every step."""

from flowgen.cache.policy import Decisions, Iteration, Policy, PolicySettings, Probe
from flowgen.resume.stateful import Stateful


class NoCacheSettings(PolicySettings):
    method: str = "none"

    def start(self) -> Policy:
        return NoCache()


class NoCache(Stateful):
    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        return dict.fromkeys(iteration.pairs(), True)
