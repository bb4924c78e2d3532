"""How much memory a run may take, and what to say when it runs out."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from flowgen.engine.memory import CONTEXT, GIGA, USABLE, Limits, MemoryPlan
from flowgen.errors import RunError, is_out_of_memory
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
    host = float(psutil.virtual_memory().available) + own.rss - getattr(own, "shared", 0)
    host = min(host, _container_limit())
    if device.type == "cpu":
        return Limits(min(stated.device, host), stated=min(stated.stated, host))
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + spare + loaded
    return Limits(*map(min, stated, (USABLE * free, host, free + CONTEXT)))


def _container_limit() -> float:
    """A container or a Slurm job sees the whole machine's memory, but is killed at its cgroup's."""
    root, groups = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    own = re.search(r"^0::/(.*)", groups.read_text(), re.M) if groups.exists() else None
    places = [Path(own[1]), *Path(own[1]).parents] if own else []
    files = (root / place / "memory.max" for place in places)
    texts = (file.read_text().strip() for file in files if file.exists())
    return min((int(text) for text in texts if text.isdigit()), default=math.inf)


@contextmanager
def explain_out_of_memory(plan: Callable[[], MemoryPlan | None]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        on_gpu = not isinstance(error, MemoryError) and "DefaultCPUAllocator" not in str(error)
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
