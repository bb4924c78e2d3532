"""The plain sampler: every chunk is computed on every step."""

from flowgen.cache.policy import Decisions, Iteration, Policy, PolicySettings, Probe


class NoCacheSettings(PolicySettings):
    method: str = "none"

    def start(self) -> Policy:
        return NoCache()


class NoCache:
    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        return dict.fromkeys(iteration.pairs(), True)
