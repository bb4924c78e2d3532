"""Chooses and checks a device and dtype, and measures time and memory on them."""

import platform
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from flowgen.errors import InputError, RunError, first_line, is_out_of_memory

# A transformer above this many parameters would take hours to days on a CPU.
FULL_SIZE = 100_000_000


def choose_device(asked: str | None, parameters: int, dry_run: bool = False) -> torch.device:
    """Return the device to use. A dry run may plan for a GPU that this machine lacks."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(asked or ("cuda" if gpus or parameters > FULL_SIZE else "cpu"))
    if dry_run or device.type == "cpu" or (device.index or 0) < gpus:
        return device
    if gpus:
        raise InputError(f"There is no {device}. This machine has cuda:0 to cuda:{gpus - 1}.")
    build = "" if torch.version.cuda else " (this build of torch has no CUDA support)"
    if asked:
        raise InputError(f"No GPU was found{build}. Use --device cpu.")
    raise InputError(
        f"This model needs a GPU, and none was found{build}. Use --model skyreels-mini or "
        "magi-mini, toys that run anywhere, or --device cpu for this one, which takes days."
    )


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def choose_dtype(asked: str | None, device: torch.device) -> torch.dtype:
    return getattr(torch, asked or ("bfloat16" if device.type == "cuda" else "float32"))


def check_usable(device: torch.device) -> None:
    """Refuse a GPU that torch lists but has no kernels for, or that another process holds."""
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        remedy = "Update the NVIDIA driver, and install a torch that is built for this card."
        if is_out_of_memory(error) or "busy" in str(error):
            remedy = "Close the programs that use it, or choose another with --device cuda:N."
        raise RunError(f"The GPU cannot be used: {first_line(error)}. {remedy}") from error


def check_alive(device: torch.device, cause: Exception) -> None:
    """Raise if an error, such as an illegal address, has left the GPU unusable to this process."""
    try:
        wait_for(device)
    except RuntimeError as error:
        raise RunError(f"The GPU has failed: {cause}\nRun the command again.") from error


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Stopwatch:
    """Sums the device's time inside its `with` blocks, without making the host wait there."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[Any] = []  # starts and stops in turn

    def __enter__(self, *_: object) -> None:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            self.marks.append(torch.cuda.current_stream(self.device).record_event(event))
        else:
            self.marks.append(time.perf_counter())

    __exit__ = __enter__

    @property
    def seconds(self) -> float:
        wait_for(self.device)
        laps = zip(self.marks[::2], self.marks[1::2], strict=True)
        if self.device.type == "cuda":
            return sum(start.elapsed_time(stop) for start, stop in laps) / 1000
        return sum(stop - start for start, stop in laps)


def reset_host_peak() -> bool:
    """Reset `peak_host_bytes`, and return whether this system allows that."""
    with suppress(OSError), Path("/proc/self/clear_refs").open("wb", buffering=0) as file:
        return bool(file.write(b"5"))
    return False


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)


def peak_device_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def peak_host_bytes() -> int | None:
    """Return the peak resident memory of this process."""
    if sys.platform == "linux":  # getrusage would report the parent's peak if that is larger
        peak = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return int(peak[1]) * 1024 if peak else None  # some container sandboxes leave it out
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
