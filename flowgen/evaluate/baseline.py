"""The rival that the papers leave out: the plain sampler, with fewer steps."""

from bisect import bisect_left
from functools import cache
from typing import Any

import torch

from flowgen.models.contract import Card
from flowgen.settings.schema import Settings

WARM_UP = 120  # frames, which fill a window of either model


def warm_up(card: Card[Any], plain: Settings) -> Settings:
    """A brief run with the same shapes. Kernels are set up on first use, which slows that run."""
    fewest = next(filter(None, (card.with_steps(plain, n) for n in range(1, plain.steps + 1))))
    return fewest.model_copy(update={"frames": min(plain.frames, WARM_UP), "prompt_at": []})


class FewerSteps:
    def __init__(self, card: Card[Any], plain: Settings, dtype: torch.dtype) -> None:
        variants = (card.with_steps(plain, steps) for steps in range(1, plain.steps + 1))
        self.choices: list[Settings] = [variant for variant in variants if variant is not None]
        self.cost = cache(lambda index: card.forecast(self.choices[index], dtype).no_reuse)

    def at_cost(self, flops: int) -> Settings:
        """The step count whose FLOPs are nearest."""
        indices = range(len(self.choices))
        above = bisect_left(indices, flops, key=self.cost)
        near = indices[max(above - 1, 0) : above + 1]
        return self.choices[min(near, key=lambda index: abs(self.cost(index) - flops))]
