"""Chooses the savings with which a run fits its memory, or says what would fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

from flowgen.engine.memory import (
    BACKLOG,
    EXACT,
    GIGA,
    PROCESS,
    Footprint,
    Limits,
    MemoryPlan,
    Precisions,
    Savings,
)
from flowgen.errors import InputError
from flowgen.kv.settings import row_bytes
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    from flowgen.models.contract import Card

SLICES, TILES = (1, 4), (0, 768, 512, 384, 256, 128)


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
        movable = counts[self.offloaded :] or [0]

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
            choices(0 if engine.fp8 else engine.offload_weights, movable, layers),
            choices(engine.offload_kv, counts if kv else [0], layers),
            choices(engine.ffn_slices, SLICES),
        ):
            savings = Savings(slices, stored, weights, tile, bits)
            yield self._forecast(settings, savings, footprint(slices, tile), kv)

    def _forecast(
        self, settings: Settings, savings: Savings, sizes: Footprint, kv: int
    ) -> MemoryPlan:
        layers, saves = self.card.config.layers, settings.engine.resume
        waiting = min(BACKLOG, 3 * settings.width * settings.height * settings.frames)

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
            host=PROCESS[self.on_cpu] + sizes.host + waiting + offloaded + snapshot,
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
        for eighths in range(7, 0, -1):
            width, height = (
                max(s * eighths // 128, 2) * 16 for s in (settings.width, settings.height)
            )
            smaller = settings.changed("width", width).changed("height", height)
            yield f"--width {width} --height {height}", smaller

    chosen = settings.engine.model_dump(include=set(Savings._fields), exclude_none=True)
    free = settings.changed("engine", settings.engine.model_copy(update=dict.fromkeys(chosen)))
    return [
        iter([("engine.fp8 off", settings.changed("engine.fp8", False))] * settings.engine.fp8),
        iter([(f"engine.{' and engine.'.join(chosen)} left to the planner", free)] * bool(chosen)),
        ((f"--kv-bits {bits}", settings.changed("kv.bits", bits)) for bits in (8, 4)),
        lighter(settings),
        sizes(),
    ]
