"""Tries attention kernels on this device: whether each is right, and how fast.

The timings are kept on disk, so that a machine always makes the same choice. Kernels round
differently, and a video must not depend on the noise of a measurement.
"""

import hashlib
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from flowgen.engine.device import Stopwatch, device_name
from flowgen.errors import is_out_of_memory
from flowgen.paths import assets, remember
from flowgen.version import __version__

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]

# Heads, queries and keys: enough to fill the device, and a multiple of no kernel's tile.
SIZES = {"cuda": (12, 4090, 16_360), "cpu": (2, 1020, 4080)}
REPEATS = 9
TOLERANCE = 0.1  # relative. Rounding to 8 bits stays under half of it, and a fault is far above.
MARGIN = 0.97  # a later kernel must be this much faster, so that like machines choose alike

_known: dict[str, dict[str, float]] = {}  # for a process that cannot write to the disk


def fastest(milliseconds: Mapping[str, float]) -> str | None:
    best = min(milliseconds.values(), default=0)
    return next((name for name, own in milliseconds.items() if own * MARGIN <= best), None)


def timings(
    kernels: Mapping[str, Kernel],
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    builds: object,
) -> dict[str, float]:
    """Milliseconds for each kernel that runs and is right. Other `builds` are tried anew."""
    versions = (__version__, torch.__version__, torch.backends.cudnn.version(), builds)
    key = repr((*kernels, device_name(device), dtype, head_dim, versions))
    path = assets() / "attention" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if key not in _known:
        if not (found := _read(path)):
            measured = _measure(kernels, device, dtype, head_dim)
            if measured and not _read(path):  # of workers that start together, the first decides
                remember(path, json.dumps(measured).encode())
            found = _read(path) or measured
        _known[key] = found
    return _known[key]


def _read(path: Path) -> dict[str, float] | None:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


@torch.inference_mode()
def _measure(
    kernels: Mapping[str, Kernel], device: torch.device, dtype: torch.dtype, head_dim: int
) -> dict[str, float]:
    heads, count, seen = SIZES[device.type]
    like = {"generator": torch.Generator(device).manual_seed(0), "device": device, "dtype": dtype}
    # Laid out as in a pass: queries by token, and keys and values as a part of a store.
    queries = torch.randn(1, count, heads, head_dim, **like).transpose(1, 2)  # type: ignore[call-overload]
    keys, values = torch.randn(2, 1, heads, seen + count, head_dim, **like)[..., :seen, :]  # type: ignore[call-overload]
    logits = queries[:, :, -16:].float() @ keys.float().mT * head_dim**-0.5
    expected = logits.softmax(-1) @ values.float()

    def is_right(kernel: Kernel) -> bool:
        try:
            error = kernel(queries, keys, values)[:, :, -16:] - expected
        except Exception as failure:  # a package built for another GPU or torch can raise anything
            if is_out_of_memory(failure):
                raise
            return False
        return bool(error.norm() < TOLERANCE * expected.norm())

    laps: dict[str, list[Stopwatch]] = {name: [] for name in kernels if is_right(kernels[name])}
    for _ in range(REPEATS):  # in turns, since the clock rate drifts
        for name, own in laps.items():
            own.append(Stopwatch(device))
            with own[-1]:
                kernels[name](queries, keys, values)
    return {name: 1e3 * statistics.median(lap.seconds for lap in own) for name, own in laps.items()}
