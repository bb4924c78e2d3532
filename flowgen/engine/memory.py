"""Forecasts a run's memory from its shapes, and chooses how to fit it. It needs no torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.errors import InputError
from flowgen.kv.settings import row_bytes
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    from flowgen.models.contract import Card

GIGA = 1e9
CONTEXT = 600_000_000  # bytes of a GPU that CUDA takes for itself, by estimate
USABLE = 0.94  # of the rest. The allocator's gaps and the kernels' workspaces take some.
PROCESS = {False: 2_000_000_000, True: 500_000_000}  # Python and its libraries, on a GPU and not
SLICES, TILES = (1, 4), (0, 768, 512, 384, 256, 128)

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


@dataclass(frozen=True)
class MemoryPlanner:
    card: "Card[Any]"
    itemsize: int
    on_cpu: bool
    offloaded: int = 0  # layers of weights that already live on the host

    def choose(
        self, settings: Settings, limits: Limits, precisions: Precisions = EXACT
    ) -> MemoryPlan:
        """Unless the settings have bits, it takes the first of `precisions` that fits."""
        for bits in [settings.kv.bits] if settings.kv.bits else precisions:
            if plan := self._first(settings.changed("kv.bits", bits), limits):
                return plan
        raise InputError(self._refusal(settings, limits))

    def plans(self, settings: Settings) -> Iterator[MemoryPlan]:
        """Fastest first. Slices cost a few more kernels. Copies hide behind arithmetic, and a
        pass copies only the keys that it sees but all weights. Tiles repeat arithmetic.
        """
        engine, layers = settings.engine, self.card.config.layers
        counts = [0] if self.on_cpu else range(layers + 1)

        def choices(own: int | None, others: Sequence[int], most: int = 10**9) -> Sequence[int]:
            return others if own is None else [min(own, most)]

        footprint = cache(
            lambda slices, tile: self.card.footprint(
                settings,
                self.itemsize,
                Savings(slices, decode_tile=tile, kv_bits=bits),
                self.on_cpu,
            )
        )
        head_dim, bits = self.card.head_dim, settings.kv.bits
        kv = self.card.kv_values(settings) // head_dim * row_bytes(head_dim, bits, self.itemsize)
        for tile, weights, stored, slices in product(
            choices(engine.decode_tile, TILES),
            choices(engine.offload_weights, counts[self.offloaded :] or [0], layers),
            choices(engine.offload_kv, counts if kv else [0], layers),
            choices(engine.ffn_slices, SLICES),
        ):
            savings = Savings(slices, stored, weights, tile, bits)
            yield self._forecast(savings, footprint(slices, tile), kv, engine.resume)

    def _forecast(self, savings: Savings, sizes: Footprint, kv: int, saves: bool) -> MemoryPlan:
        layers = self.card.config.layers

        def resident(offloaded: int) -> int:
            return layers - offloaded + min(offloaded, 2)  # they come through two slots

        weights = sizes.fixed + sizes.layer * resident(savings.offload_weights)
        held = kv // layers * resident(savings.offload_kv)
        stored = {"text": 0, "denoise": held, "decode": held * sizes.keeps_kv}
        snapshot = saves * (sizes.snapshot + round(sizes.saved_kv * kv))
        offloaded = sizes.layer * savings.offload_weights + kv // layers * savings.offload_kv
        return MemoryPlan(
            savings=savings,
            on_cpu=self.on_cpu,
            stages={name: weights + stored[name] + size for name, size in sizes.stages.items()},
            weights=weights,
            kv=kv,
            host=PROCESS[self.on_cpu] + sizes.host + offloaded + snapshot,
            snapshot=snapshot,
            disk=saves * 2 * (sizes.latents + snapshot),
        )

    def _first(self, settings: Settings, limits: Limits) -> MemoryPlan | None:
        for plan in self.plans(settings):
            device, host = plan.needs
            if device <= limits.device and host <= limits.host:
                return plan
        return None

    def _refusal(self, settings: Settings, limits: Limits) -> str:
        plans = list(self.plans(settings))
        if hosts := [plan.host for plan in plans if plan.needs[0] <= limits.device]:
            problem = (
                f"To fit the GPU, this run needs {min(hosts) / GIGA:.1f} GB of the host's memory, "
                f"which has {limits.host / GIGA:.1f} GB."
            )
        else:
            least = min(plan.limit for plan in plans)
            problem = (
                f"This run needs at least {math.ceil(100 * least / GIGA) / 100:g} GB of memory, "
                f"and has {limits.stated / GIGA:.3g} GB."
            )
        remedies = [
            next((flags for flags, other in kind if self._first(other, limits)), None)
            for kind in _smaller(settings, self.card.lighter)
        ]
        if fitting := list(filter(None, remedies)):
            return f"{problem} It would fit with {', or with '.join(fitting)}."
        return f"{problem} Use a smaller --model, or give it more memory."


def _smaller(
    settings: Settings, lighter: Callable[[Any], Iterator[tuple[str, Settings]]]
) -> list[Iterator[tuple[str, Settings]]]:
    """Kinds of change that need less memory, each from its mildest on."""

    def sizes() -> Iterator[tuple[str, Settings]]:
        for eighths in (7, 6, 5, 4, 3, 2):
            width, height = (
                max(s * eighths // 128, 2) * 16 for s in (settings.width, settings.height)
            )
            smaller = settings.changed("width", width).changed("height", height)
            yield f"--width {width} --height {height}", smaller

    chosen = settings.engine.model_dump(include=set(Savings._fields), exclude_none=True)
    free = settings.changed("engine", settings.engine.model_copy(update=dict.fromkeys(chosen)))
    return [
        iter([(f"engine.{' and engine.'.join(chosen)} left to the planner", free)] * bool(chosen)),
        ((f"--kv-bits {bits}", settings.changed("kv.bits", bits)) for bits in (8, 4)),
        lighter(settings),
        sizes(),
    ]
