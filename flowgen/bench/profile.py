"""Where sampling spends its time, by torch's profiler."""

import time
from collections import Counter
from typing import Any, Self

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from flowgen.listener import Listener

LISTED = 12
IDLE = "outside any kernel"


class Profile(Listener):
    """Records while the stage is `denoise`: torch's operators on a CPU, and kernels on a GPU."""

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
        largest: dict[str, float] = dict(self.seconds.most_common(LISTED))
        rest = {"other kernels": self.seconds.total() - sum(largest.values())}
        rest[IDLE] = max(self.whole - self.seconds.total(), 0)
        return {name: seconds / self.whole for name, seconds in (largest | rest).items()}
