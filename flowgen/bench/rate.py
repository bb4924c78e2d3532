"""The device's matrix rate, against which a sampler's own is judged."""

import time

import torch

from flowgen.engine.device import wait_for

SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
SECONDS = 0.3  # for each side, so that a clock that drops under load has dropped


@torch.inference_mode()
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best square product. The data is random, since zeros run faster on a GPU."""
    return max(_rate(side, device, dtype) for side in SIDES[device.type])


def _rate(side: int, device: torch.device, dtype: torch.dtype) -> float:
    generator = torch.Generator(device).manual_seed(0)
    left, right, result = torch.randn(
        3, side, side, generator=generator, device=device, dtype=dtype
    )

    def products(count: int) -> float:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(count):
            torch.mm(left, right.T, out=result)
        wait_for(device)
        return time.perf_counter() - started

    if (once := products(1)) < SECONDS:  # the first call also sets the library up
        once = products(1)
    count = int(SECONDS / once) + 1
    return 2 * side**3 * count / products(count)
