"""How much memory a run may take, keeping to it, and what to say when it runs out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from flowgen.engine.memory import CONTEXT, GIGA, USABLE, Limits, MemoryPlan
from flowgen.errors import RunError
from flowgen.settings.schema import Settings


def stated_limits(settings: Settings, device: torch.device) -> Limits:
    stated, host = (
        GIGA * (gb or math.inf) for gb in (settings.max_memory, settings.engine.host_memory)
    )
    if device.type == "cpu":
        return Limits(min(stated, host), stated=min(stated, host))
    return Limits(USABLE * (stated - CONTEXT), host, stated)


def real_limits(settings: Settings, device: torch.device, loaded: int) -> Limits:
    """Also within what is free. `loaded` bytes of the GPU are already the model's own."""
    own, stated = psutil.Process().memory_info(), stated_limits(settings, device)
    # Mapped files count as available already.
    host = psutil.virtual_memory().available + own.rss - getattr(own, "shared", 0)
    if device.type == "cpu":
        return Limits(min(stated.device, host), stated=min(stated.stated, host))
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + spare + loaded
    return Limits(*map(min, stated, (USABLE * free, host, free + CONTEXT)))


def cap(device: torch.device, max_memory: float | None) -> None:
    """torch's allocator would otherwise keep freed blocks until the whole GPU is taken."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        share = min((GIGA * (max_memory or math.inf) - CONTEXT) / total, 1.0)
        torch.cuda.set_per_process_memory_fraction(share, device.index)


@contextmanager
def explain_out_of_memory(plan: Callable[[], MemoryPlan | None]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        # The CPU's allocator raises a plain RuntimeError.
        if not (on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        if (failed := plan()) is None:
            raise RunError("The run ran out of memory. Close other programs.") from error
        if on_gpu or failed.on_cpu:
            option, size = "--max-memory ", failed.limit
        else:
            option, size = "--set engine.host_memory=", failed.host
        raise RunError(
            f"The run ran out of memory, of which it had planned for {size / GIGA:.3g} GB. Close "
            f"other programs, or run it again with {option}{0.85 * size / GIGA:.3g}."
        ) from error
