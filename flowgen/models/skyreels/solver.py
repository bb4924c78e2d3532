"""Second-order UniPC (bh2, on the clean estimate), as SkyReels runs it."""

import math
from collections.abc import Sequence

from torch import Tensor


class UniPC:
    """The UniPC solver of one chunk, with its multistep history."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        self.sigmas = sigmas
        self.index = 0
        self.estimates: list[Tensor] = []  # the last two clean estimates, newest last
        self.corrected: Tensor | None = None

    def step(self, x: Tensor, velocity: Tensor) -> Tensor:
        i, sigmas = self.index, self.sigmas
        estimate = x.sub(velocity, alpha=sigmas[i])
        if i == len(sigmas) - 2:
            return estimate

        corrected = self._correct(x, estimate) if i else x
        h = self._log_snr(i + 1) - self._log_snr(i)
        target = estimate
        if i:
            ratio = (self._log_snr(i - 1) - self._log_snr(i)) / h
            target = estimate.lerp(self.estimates[-1], 1 / (2 * ratio))
        # Textbook UniPC would keep step 0's input. Upstream keeps a view that the step's result
        # then overwrites, and everyone's videos are made that way, so step 1 starts from its x.
        self.corrected = corrected if i else None
        self.estimates = [*self.estimates[-1:], estimate]
        self.index += 1
        return self._advance(corrected, target, i + 1)

    def _correct(self, x: Tensor, estimate: Tensor) -> Tensor:
        i, previous = self.index, self.estimates[-1]
        if self.corrected is None:
            return self._advance(x, previous.lerp(estimate, 0.5), i)
        h = self._log_snr(i) - self._log_snr(i - 1)
        ratio = (self._log_snr(i - 2) - self._log_snr(i - 1)) / h
        decay = math.expm1(-h)
        gamma = -decay / h - 1
        beta1, beta2 = gamma / decay, (-2 * gamma / h - 1) / decay
        rho = (beta1 - beta2) / (1 - ratio)
        target = previous.lerp(estimate, beta1 - rho)
        target.add_(self.estimates[-2] - previous, alpha=rho / ratio)
        return self._advance(self.corrected, target, i)

    def _advance(self, x: Tensor, clean: Tensor, to: int) -> Tensor:
        """Move `x` from level `to - 1` to level `to`, towards a clean estimate."""
        sigma = self.sigmas[to]
        decay = math.expm1(self._log_snr(to - 1) - self._log_snr(to))
        return (x * (sigma / self.sigmas[to - 1])).sub_(clean, alpha=(1 - sigma) * decay)

    def _log_snr(self, index: int) -> float:
        return math.log((1 - self.sigmas[index]) / self.sigmas[index])
