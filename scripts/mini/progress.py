"""A training run's log."""

import math
import time
from collections.abc import Callable

EVERY = 100  # steps


def as_loss(loss: float) -> str:
    return f"loss {loss:.4f}"


def as_psnr(squared_error: float) -> str:
    """Of pixels in [-1, 1]."""
    return f"{-10 * math.log10(squared_error / 4):.1f} dB"


class Progress:
    """Prints the mean of the last steps' values, and the time so far."""

    def __init__(self, name: str, describe: Callable[[float], str]) -> None:
        self.name, self.describe = name, describe
        self.started, self.total = time.perf_counter(), 0.0

    def add(self, step: int, value: float) -> None:
        self.total += value
        if (step + 1) % EVERY == 0:
            mean, seconds = self.describe(self.total / EVERY), time.perf_counter() - self.started
            print(f"{self.name} step {step + 1}: {mean}, {seconds:.0f} s", flush=True)
            self.total = 0.0
