"""TeaCache decides for the whole window at once whether to compute or to reuse."""

from collections import defaultdict

from pydantic import Field

from flowgen.caching.costs import Iteration
from flowgen.caching.policy import Accumulator, Decisions, Policy, ReuseSettings, Signals


class TeaCacheSettings(ReuseSettings):
    method: str = "teacache"
    rewarm: bool = Field(
        default=False, description="Repeat the warm-up halfway through a window, as SkyReels does"
    )

    def takes_token_steps(self, steps: int) -> bool:
        return False

    def start(self) -> Policy:
        return TeaCache(self)


class TeaCache(Policy):
    saved = ("accumulators",)

    def __init__(self, settings: TeaCacheSettings) -> None:
        self.settings = settings
        self.accumulators: dict[int, Accumulator] = defaultdict(lambda: Accumulator(settings))

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        computes = [
            self.accumulators[branch].computes(
                self._forces(iteration, branch), iteration, signals, None
            )
            for branch in range(iteration.branches)
        ]
        return {(chunk, branch): computes[branch] for chunk, branch in iteration.pairs()}

    def trace(self, chunk: int) -> dict[str, float]:
        return self.accumulators[0].compared

    def _forces(self, iteration: Iteration, branch: int) -> bool:
        # SkyReels counts two calls an iteration and wraps the count at the number of iterations.
        # The second warm-up that results is part of its published cost.
        call = (2 * iteration.index + branch) % iteration.count
        rewarms = self.settings.rewarm and call < 2 * self.settings.warmup_steps
        return rewarms or self.settings.forces(iteration.index, iteration.count - 1)
