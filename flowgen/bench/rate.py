"""The device's matrix rate, against which a sampler's own is judged."""

from collections.abc import Callable
from functools import partial

import torch

from flowgen.engine import onednn
from flowgen.engine.device import Stopwatch

SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
SECONDS = 0.3  # for each side, so that a clock that drops under load has dropped


@torch.inference_mode()
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best square product. The data is random, since zeros run faster on a GPU."""
    generator, rates = torch.Generator(device).manual_seed(0), []
    for side in SIDES[device.type]:
        left, right, result = torch.randn(
            3, side, side, generator=generator, device=device, dtype=dtype
        )
        products = [partial(torch.mm, left, right.T, out=result)]
        if onednn.takes(left, right):
            products.append(partial(onednn.linear, left, right))
        rates += [2 * side**3 / _seconds(product, device) for product in products]
    return max(rates)


def _seconds(product: Callable[[], object], device: torch.device) -> float:
    def mean(count: int) -> float:
        clock = Stopwatch(device)
        with clock:
            for _ in range(count):
                product()
        return clock.seconds / count

    if (once := mean(1)) < SECONDS:  # the first call also sets the library up
        once = mean(1)
    return mean(int(SECONDS / once) + 1)
