"""The terms in which a run's memory is forecast and planned. It needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

GIGA = 1e9
CONTEXT = 600_000_000  # bytes of a GPU that CUDA takes for itself, by estimate
USABLE = 0.94  # of the rest. The allocator's gaps and the kernels' workspaces take some.
PROCESS = {False: 2_000_000_000, True: 500_000_000}  # Python and its libraries, on a GPU and not
BACKLOG = 2**28  # bytes of frames that may wait for ffmpeg: a SkyReels window at 720p
FP8_ROUNDING = 4  # times the feed-forward's memory, since torchao rounds through float32 copies

Precisions = Sequence[int | None]  # bits of keys and values
EXACT: Precisions = (None,)
ROUNDED: Precisions = (8,)


class Savings(NamedTuple):
    """Only `kv_bits` changes the result beyond float rounding."""

    ffn_slices: int = 1
    offload_kv: int = 0  # layers
    offload_weights: int = 0
    decode_tile: int = 0
    kv_bits: int | None = None


class Footprint(NamedTuple):
    """A model's bytes, apart from its keys and values."""

    layer: int  # the weights of one
    fixed: int  # all other weights, the VAE's included
    stages: dict[str, int]  # the most that `text`, `denoise` and `decode` take on top
    keeps_kv: bool  # whether the store lives on while frames are decoded
    host: int
    latents: int  # of the whole video
    snapshot: int = 0  # saved state, besides keys and values
    saved_kv: float = 0  # the share of the store that is saved with it


class Limits(NamedTuple):
    """Bytes that tensors may take. On a CPU, `device` is the limit of all."""

    device: float = math.inf
    host: float = math.inf
    stated: float = math.inf  # the device's, as the user knows it


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    savings: Savings
    on_cpu: bool
    stages: dict[str, int]  # the device's peak in each
    weights: int  # on the device
    kv: int  # wherever it lives
    host: int  # besides
    snapshot: int
    disk: int  # of saved state

    @property
    def device(self) -> int:
        return max(self.stages.values())

    @property
    def whole_host(self) -> int:
        return self.host + self.device * self.on_cpu

    @property
    def needs(self) -> tuple[int, int]:
        """To set against the two limits."""
        return (self.whole_host, 0) if self.on_cpu else (self.device, self.host)

    @property
    def limit(self) -> float:
        """The least `--max-memory` that admits it, in bytes."""
        return self.needs[0] if self.on_cpu else self.device / USABLE + CONTEXT


def text_encoder_bytes(width: int, prompts: int, rows: int, itemsize: int) -> int:
    """One block of a T5 of the XXL's proportions, and a group of prompts in it."""
    return round(11.5 * width**2 + min(prompts, 8) * rows * width * (12 + rows / 16)) * itemsize
