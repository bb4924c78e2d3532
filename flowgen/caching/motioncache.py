"""MotionCache (arXiv 2605.01725): decisions for each chunk at first, then for each token."""

from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from flowgen.caching.costs import Iteration
from flowgen.caching.flowcache import FlowCacheSettings
from flowgen.caching.policy import Accumulator, Decisions, Policy, Selection, Signals

if TYPE_CHECKING:
    from torch import Tensor


class MotionCacheSettings(FlowCacheSettings):
    method: str = "motioncache"
    force_last: bool = False
    alpha: float = Field(default=0.6, ge=0, le=1)  # the weight of a token that stands still
    # The chunk phase lasts this many computes after the warm-up or, if set, this many steps.
    phase1_computes: int = Field(default=6, ge=0)
    phase1_steps: int | None = Field(default=None, ge=0)
    motion_source: Literal["hidden", "latent"] = "hidden"
    vote: bool = True
    # `majority` takes a position in all frames if most are due, and else in none. `widen` takes it
    # in all frames if over two thirds are due, and else where it is due.
    vote_rule: Literal["majority", "widen"] = "majority"
    # Below this share of a chunk, compute nothing.
    min_share: float = Field(default=0.4, ge=0, le=1)

    def start(self) -> Policy:
        return MotionCache(self)

    @property
    def motion_map(self) -> str | None:
        return self.motion_source if self.reuses else None


class MotionCache(Policy):
    saved = ("accumulators", "computes", "token_totals")

    def __init__(self, settings: MotionCacheSettings) -> None:
        self.settings = settings
        self.accumulators: dict[int, Accumulator] = defaultdict(lambda: Accumulator(settings))
        self.computes: dict[int, int] = defaultdict(int)  # of each chunk, after its warm-up
        self.token_totals: dict[tuple[int, int], Tensor] = {}

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        decisions: Decisions = {}
        branches, threshold = range(iteration.branches), self.settings.threshold_at(iteration)
        for chunk, step in iteration.steps.items():
            forced = self.settings.forces_chunk(iteration, chunk)
            if forced or self._in_chunk_phase(chunk, step):
                computes = self.accumulators[chunk].computes(forced, iteration, signals, chunk)
                self.computes[chunk] += computes and not forced
                decisions |= {(chunk, branch): computes for branch in branches}
            else:
                distance = self.settings.distance(signals.change(chunk))
                for branch in branches:
                    motion = signals.motion(chunk, branch)
                    decisions[chunk, branch] = self._select(
                        (chunk, branch), motion, distance, threshold
                    )
        # A long video has thousands of chunks.
        self.token_totals = {key: t for key, t in self.token_totals.items() if key in decisions}
        return decisions

    def _in_chunk_phase(self, chunk: int, step: int) -> bool:
        if self.settings.phase1_steps is not None:
            return step < self.settings.warmup_steps + self.settings.phase1_steps
        return self.computes[chunk] < self.settings.phase1_computes

    def _select(
        self, key: tuple[int, int], motion: "Tensor", distance: float, threshold: float
    ) -> Selection:
        settings = self.settings
        weights = settings.alpha + (1 - settings.alpha) * motion
        totals = self.token_totals[key] = weights * distance + self.token_totals.get(key, 0)
        selected = reset = due = totals >= threshold
        if settings.vote and settings.vote_rule == "majority":
            selected = reset = (2 * due.sum(0) > len(due)).expand_as(due)
        elif settings.vote:
            selected = due | (3 * due.sum(0) > 2 * len(due))
        tokens = selected.flatten().nonzero()[:, 0]
        share = len(tokens) / selected.numel()
        if share == 0 or share < settings.min_share:
            return False
        totals.masked_fill_(reset, 0)
        return True if share == 1 else tokens
