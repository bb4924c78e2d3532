"""The device's rates for matrix products, attention and copies."""

from collections.abc import Callable
from functools import partial

import torch

from flowgen.engine import onednn, trials
from flowgen.engine.device import Stopwatch
from flowgen.engine.transfers import host_buffer

SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
COPIED = 2**28  # bytes, which no cache holds
SECONDS = 0.3  # for each side, so that a clock that drops under load has dropped


@torch.inference_mode()
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best square product. The data is random, since zeros run faster on a GPU."""
    draw, rates = trials.random_tensors(device, dtype), []
    for side in SIDES[device.type]:
        left, right, result = draw(3, side, side)
        products = [partial(torch.mm, left, right.T, out=result)]
        if onednn.takes(left, right):
            products.append(partial(onednn.linear, left, right))
        rates += [2 * side**3 / _seconds(product, device) for product in products]
    return max(rates)


@torch.inference_mode()
def attention_rate(
    kernel: trials.Kernel, device: torch.device, dtype: torch.dtype, head_dim: int
) -> float:
    """FLOP/s of an attention kernel, at the size of the kernels' trial."""
    (heads, count, seen), draw = trials.SIZES[device.type], trials.random_tensors(device, dtype)
    call = partial(kernel, draw(1, heads, count, head_dim), *draw(2, 1, heads, seen, head_dim))
    return 4 * heads * count * seen * head_dim / _seconds(call, device)


def memory_rate(device: torch.device) -> float:
    """Bytes per second that a copy within the device reads and writes."""
    source, target = torch.ones(2, COPIED, dtype=torch.uint8, device=device)
    return 2 * COPIED / _seconds(partial(target.copy_, source), device)


def transfer_rate(device: torch.device) -> float:
    """Bytes per second from the host's pinned memory to a GPU, as offloading copies them."""
    source = host_buffer(COPIED, device).fill_(1)
    target = torch.empty_like(source, device=device)
    return COPIED / _seconds(partial(target.copy_, source, non_blocking=True), device)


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
