"""Choosing a device and dtype, and measuring their memory."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from flowgen.errors import InputError, RunError

# A transformer above this many parameters would take hours to days on a CPU.
FULL_SIZE = 100_000_000


def choose_device(asked: str | None, parameters: int, dry_run: bool = False) -> torch.device:
    """A dry run may plan for a GPU that this machine lacks."""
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


def choose_dtype(asked: str | None, device: torch.device) -> torch.dtype:
    return getattr(torch, asked or ("bfloat16" if device.type == "cuda" else "float32"))


def check_memory(device: torch.device, weights: int, kv_cache: int, advice: str) -> None:
    """Refuse a run whose weights and KV store, in bytes still to be allocated, cannot fit."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + spare
    elif sys.platform == "win32":
        return  # it has no sysconf, and does not overcommit: the allocation itself will fail
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weights + kv_cache > free:
        raise InputError(
            f"This run needs {weights / 1e9:.1f} GB for weights and {kv_cache / 1e9:.1f} GB for "
            f"keys and values, and {device} has {free / 1e9:.1f} GB. "
            + ("Use a smaller --model." if weights > free else advice)
        )


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if known or "DefaultCPUAllocator" in str(error):
            raise RunError(f"The run ran out of memory. {advice}") from error
        raise


def check_alive(device: torch.device, cause: Exception) -> None:
    """After some errors, such as an illegal address, a process can never use its GPU again."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise RunError(f"The GPU has failed: {cause}\nRun the command again.") from error


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)


def peak_device_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def peak_host_bytes() -> int | None:
    """The most memory that this process has had resident."""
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
