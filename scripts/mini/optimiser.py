"""Muon for matrices and convolutions, Adam for the rest, on a warm-up, hold and decay schedule."""

import torch
from torch import Tensor, nn

from flowgen.optim.operations import FusedLinear
from scripts.mini.precision import FAST


class Optimiser:
    """torch's own Muon takes only two-dimensional weights, and the VAE is all convolutions."""

    def __init__(self, networks: nn.Module, steps: int, rate: float, decay: float) -> None:
        self.parameters = list(networks.parameters())
        fused = (module for module in networks.modules() if isinstance(module, FusedLinear))
        self.parts = {module.weight: list(module.parts.values()) for module in fused}
        self.steps, self.rate, self.decay = steps, rate, decay
        self.momenta = {
            p: torch.zeros_like(p) for p in self.parameters if p.ndim > 1 and min(p.shape[:2]) >= 8
        }
        rest = [p for p in self.parameters if p not in self.momenta]
        self.adam = torch.optim.Adam(rest, betas=(0.9, 0.98), fused=True)

    def step(self, loss: Tensor, step: int) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        rate = self.rate * min((step + 1) / 50, 1, 0.01 + (self.steps - step) / (0.6 * self.steps))
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        with torch.no_grad():
            for weight, momentum in self.momenta.items():
                if weight.grad is None:
                    continue
                momentum.lerp_(weight.grad, 0.07)
                direction = weight.grad.lerp(momentum, 0.93).flatten(1)
                parts = direction.split(self.parts.get(weight, len(weight)))
                # This scale gives the update the root mean square of a typical Adam step.
                update = torch.cat([_orthogonalise(p) * 0.2 * max(p.shape) ** 0.5 for p in parts])
                weight.mul_(1 - rate * self.decay).sub_(update.view(weight.shape), alpha=rate)
        for parameter in self.parameters:
            parameter.grad = None


@torch.no_grad()
def update_average(average: nn.Module, networks: nn.Module, step: int) -> None:
    """A running mean of the weights, which follows them closely at first."""
    for mean, weight in zip(average.parameters(), networks.parameters(), strict=True):
        mean.lerp_(weight, max(0.004, 5 / (step + 5)))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1 with Muon's quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    x = (matrix / (matrix.norm() + 1e-9)).to(FAST)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()
