"""Measures a device's matmul, attention and copy throughput, and profiles the denoising stage."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from flowgen.listener import Listener
from flowgen.optim import onednn, trials
from flowgen.optim.device import Stopwatch
from flowgen.optim.offload import host_buffer

SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
COPIED = 2**28  # bytes, too many for any hardware cache
SECONDS = 0.3  # for each measurement, long enough for the device to throttle under load
TOP_KERNELS = 12
IDLE = "outside any kernel"


@torch.inference_mode()
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a square matmul. The data is random, since zeros run faster."""
    draw, rates = trials.random_tensors(device, dtype), []
    for side in SIDES[device.type]:
        left, right, result = draw(3, side, side)
        products = [partial(torch.mm, left, right.T, out=result)]
        if onednn.supports(left, right):
            products.append(partial(onednn.linear, left, right))
        rates += [2 * side**3 / _seconds(call, device) for call in products]
    return max(rates)


@torch.inference_mode()
def attention_rate(
    kernel: trials.Kernel, device: torch.device, dtype: torch.dtype, head_dim: int
) -> float:
    """Return an attention kernel's FLOP/s, at the size used to choose between kernels."""
    (heads, count, seen), draw = trials.SIZES[device.type], trials.random_tensors(device, dtype)
    call = partial(kernel, draw(1, heads, count, head_dim), *draw(2, 1, heads, seen, head_dim))
    return 4 * heads * count * seen * head_dim / _seconds(call, device)


def memory_rate(device: torch.device) -> float:
    """Return the bytes per second that a copy within the device reads and writes."""
    source, target = torch.ones(2, COPIED, dtype=torch.uint8, device=device)
    return 2 * COPIED / _seconds(partial(target.copy_, source), device)


def transfer_rate(device: torch.device) -> float:
    """Return the bytes per second from pinned host memory to a GPU, as offloading copies them."""
    source = host_buffer(COPIED, device).fill_(1)
    target = torch.empty_like(source, device=device)
    return COPIED / _seconds(partial(target.copy_, source, non_blocking=True), device)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    def mean(count: int) -> float:
        clock = Stopwatch(device)
        with clock:
            for _ in range(count):
                call()
        return clock.seconds / count

    if (once := mean(1)) < SECONDS:  # the first call also sets the library up
        once = mean(1)
    return mean(int(SECONDS / once) + 1)


class Profile(Listener):
    """A listener that profiles the `denoise` stage: operators on a CPU, and kernels on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.seconds: Counter[str] = Counter()
        self.whole = self.started = 0.0
        self.profiler: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stage("")

    def stage(self, name: str) -> None:
        if self.profiler:
            self.whole += time.perf_counter() - self.started
            self.profiler.stop()
            for event in self.profiler.key_averages():
                if not self.on_gpu:
                    self.seconds[event.key] += event.self_cpu_time_total / 1e6
                elif event.device_type == DeviceType.CUDA:
                    self.seconds[event.key] += event.self_device_time_total / 1e6
            self.profiler = None
        if name == "denoise":
            activity = ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU
            self.profiler = profile(activities=[activity], acc_events=True)
            self.profiler.start()
            self.started = time.perf_counter()

    def shares(self) -> dict[str, float]:
        """Return the share of time in the slowest kernels, in all others, and outside any."""
        largest: dict[str, float] = dict(self.seconds.most_common(TOP_KERNELS))
        rest = {"other kernels": self.seconds.total() - sum(largest.values())}
        rest[IDLE] = max(self.whole - self.seconds.total(), 0)
        return {name: seconds / self.whole for name, seconds in (largest | rest).items()}
