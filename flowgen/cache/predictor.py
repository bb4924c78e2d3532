"""What stands in for a result that is not computed."""

import torch
from torch import Tensor

from flowgen.resume.stateful import Stateful


class LastResidual(Stateful):
    """Repeats each token's residual from its last compute. The model says what a residual is."""

    saved = ("residuals",)

    def __init__(self, branches: int, frames: int, tokens: int, width: int, device: torch.device):
        self.residuals = torch.zeros(branches, frames, tokens, width, device=device)

    def record(self, branches: slice, frames: slice, tokens: Tensor | None, value: Tensor) -> None:
        """`value` is `[B, F, S, width]`, or `[B, 1, len(tokens), width]` for some tokens."""
        target = self.residuals[branches, frames]
        if tokens is None:
            target.copy_(value)
        else:
            target.flatten(1, 2).index_copy_(1, tokens, value[:, 0])

    def predict(self, branches: slice, frames: slice) -> Tensor:
        return self.residuals[branches, frames]
