"""Forecasts a run's memory, and chooses the savings with which it fits or says what would fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.attention.layout import row_bytes
from flowgen.config.schema import GIGA, PATCH_VALUES, Settings
from flowgen.errors import InputError, RunError, is_out_of_memory
from flowgen.io.mp4 import BACKLOG
from flowgen.models.base import ModelSpec
from flowgen.models.dit import DitShape
from flowgen.models.resources import Footprint, MemorySavings
from flowgen.optim.host import free_host_memory

if TYPE_CHECKING:
    import torch

CUDA_CONTEXT = 600_000_000  # bytes of a GPU that CUDA takes for itself, by estimate
USABLE = 0.94  # of the rest. The allocator's gaps and the kernels' workspaces take some.
PROCESS = {False: 2_000_000_000, True: 500_000_000}  # bytes of Python and libraries, by `on_cpu`

Precisions = Sequence[int | None]  # the KV cache's bit widths to try, where None is unquantised
EXACT: Precisions = (None,)
ROUNDED: Precisions = (8,)

SLICES, TILES = (1, 4), (0, 768, 512, 384, 256, 128)


class Limits(NamedTuple):
    """The bytes that tensors may take. On a CPU, `device` limits the whole process."""

    device: float = math.inf
    host: float = math.inf
    stated: float = math.inf  # the device's limit before overheads, for messages


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """A choice of memory savings, and the bytes that a run is forecast to need with them."""

    savings: MemorySavings
    on_cpu: bool
    stages: dict[str, int]  # the device's peak in each
    weights: int  # on the device
    kv: int  # wherever it lives
    host: int  # apart from `stages`, which on a CPU are host memory too
    snapshot: int
    disk: int  # of saved state
    keeps_snapshots: bool = True  # False if the host has no room for them
    overlaps: bool = False  # whether a chunk is decoded while the next is sampled
    warnings: tuple[str, ...] = ()  # of what the plan gives up

    @property
    def device(self) -> int:
        return max(self.stages.values())

    @property
    def whole_host(self) -> int:
        return self.host + self.device * self.on_cpu

    @property
    def needs(self) -> tuple[int, int]:
        """The bytes to compare with `Limits.device` and `Limits.host`."""
        return (self.whole_host, 0) if self.on_cpu else (self.device, self.host)

    @property
    def limit(self) -> float:
        """The smallest `--max-memory` that this plan fits in, in bytes."""
        return self.needs[0] if self.on_cpu else self.device / USABLE + CUDA_CONTEXT


@dataclass(frozen=True)
class MemoryPlanner:
    spec: "ModelSpec[Any]"
    itemsize: int
    on_cpu: bool
    offloaded: int = 0  # layers of weights that already live on the host
    float16: bool = False  # beside which the text encoder runs in float32
    only_vae: bool = False  # whether the run loads nothing else, and only decodes

    @cached_property
    def dit(self) -> DitShape:
        return self.spec.config.shape

    @cached_property
    def outer_weights(self) -> int:
        """The bytes of the DiT's weights outside its layers' matrices, which stay in float32."""
        return 4 * (self.spec.parameters - self.dit.layers * self.dit.layer_weights)

    def choose(
        self, settings: Settings, limits: Limits, precisions: Precisions = EXACT
    ) -> MemoryPlan:
        """Return the fastest plan that fits. Unless `kv.bits` is set, try `precisions` in order."""
        for bits in [settings.kv.bits] if settings.kv.bits else precisions:
            if plan := self.first_fitting(settings.changed("kv.bits", bits), limits):
                return replace(plan, warnings=tuple(self._warnings(settings, limits, plan)))
        raise InputError(self._refusal(settings, limits))

    def first_fitting(self, settings: Settings, limits: Limits) -> MemoryPlan | None:
        """Return the fastest plan that fits with its snapshots, or else without them."""
        for plan in self._candidates(settings):
            device, host = plan.needs
            if device <= limits.device and host <= limits.host:
                return plan
        return None

    def _candidates(self, settings: Settings) -> Iterator[MemoryPlan]:
        lighter = []
        for plan in self.plans(settings):
            yield plan
            if size := plan.snapshot:
                host, disk = plan.host - size, plan.disk - 2 * size
                lighter.append(
                    replace(plan, host=host, disk=disk, snapshot=0, keeps_snapshots=False)
                )
        yield from lighter

    def _warnings(self, settings: Settings, limits: Limits, plan: MemoryPlan) -> Iterator[str]:
        if plan.savings.kv_bits != settings.kv.bits:
            lean = (flags for flags, own in self._lean(settings) if self.first_fitting(own, limits))
            yield (
                f"To fit the memory, keys and values are stored in {plan.savings.kv_bits} bits, "
                "which changes the video slightly. More memory, or a smaller size, would leave "
                "them exact." + "".join(f" It would also fit with {flags}." for flags in lean)
            )
        if not plan.keeps_snapshots:
            yield (
                "The host's memory has no room for the snapshot from which a run resumes. The "
                "video is the same, but if this run stops, it starts again from its first frame."
            )

    def _lean(self, settings: Settings) -> Iterator[tuple[str, Settings]]:
        """Yield the options of the model's sampler without a KV cache, if that saves one."""
        if not self.spec.lean_settings or not self.spec.kv_cache_elements(settings):
            return
        flags = []
        if settings.cache.per_chunk and (
            other := self.spec.default_policy(self.spec.lean_settings)
        ):
            flags.append(f"--policy {other[0]}")
        for key, value in self.spec.lean_settings.items():
            flags.append(f"--set {key}={value}" if "." in key else f"--{key} {value}")
            settings = settings.changed(key, value)
        if not settings.kv.budget:
            yield f"upstream's sampler, which keeps no KV cache ({' '.join(flags)})", settings

    def plans(self, settings: Settings) -> Iterator[MemoryPlan]:
        """Yield every plan that the settings allow, fastest first.

        Decoding beside sampling needs the memory of both, which is not worth any other saving.
        Feed-forward slices cost a few more kernels. Offloading overlaps with compute, and a pass
        copies only the keys that it sees but all weights. VAE tiles repeat arithmetic.
        """
        engine, layers = settings.engine, self.dit.layers
        counts = [0] if self.on_cpu or self.only_vae else range(layers + 1)
        movable = counts[self.offloaded :] or [0]

        def choices(own: int | None, others: Sequence[int], most: int = 10**9) -> Sequence[int]:
            return others if own is None else [min(own, most)]

        footprint = cache(partial(self.spec.footprint, settings, self.itemsize))
        head_dim, bits = self.spec.head_dim, settings.kv.bits
        kv = (
            self.spec.kv_cache_elements(settings)
            // head_dim
            * row_bytes(head_dim, bits, self.itemsize)
        )
        candidates = product(
            choices(engine.decode_tile, TILES),
            choices(0 if engine.fp8 else engine.offload_weights, movable, layers),
            choices(engine.offload_kv, counts if kv else [0], layers),
            choices(engine.ffn_slices, SLICES),
        )
        for number, (tile, weights, stored, slices) in enumerate(candidates):
            savings, sizes = MemorySavings(slices, stored, weights, tile, bits), footprint(tile)
            if self.only_vae:
                yield self._decoding_forecast(settings, savings, sizes)
                continue
            plan = self._forecast(settings, savings, sizes, kv)
            if number == 0 and sizes.decodes_ahead and not self.on_cpu:
                both = {"denoise": plan.stages["denoise"] + sizes.decoding}
                yield replace(plan, stages=plan.stages | both, overlaps=True)
            yield plan

    def _forecast(
        self, settings: Settings, savings: MemorySavings, sizes: Footprint, kv: int
    ) -> MemoryPlan:
        dit, engine, itemsize = self.dit, settings.engine, self.itemsize
        layer, layer_kv = dit.layer_weights * itemsize, kv // dit.layers

        def resident(offloaded: int) -> int:
            return dit.layers - offloaded + min(offloaded, 2)  # the prefetcher has two slots

        weights = sizes.vae + self.outer_weights + layer * resident(savings.offload_weights)
        held = weights + sizes.held + 2 * dit.layers * sizes.text_rows * dit.kv_dim * itemsize
        runner = sizes.runner.held + layer_kv * resident(savings.offload_kv)
        dequantised = sizes.seen_keys if savings.kv_bits else 0
        passing = dit.pass_bytes(
            sizes.pass_tokens, dequantised, itemsize, savings.ffn_slices, engine.fp8, self.on_cpu
        )
        latents = sizes.latent_frames * settings.frame_tokens * PATCH_VALUES * 4
        snapshot = sizes.runner.saved + round(sizes.saved_kv * kv) if engine.resume else 0
        offloaded = layer * savings.offload_weights + layer_kv * savings.offload_kv
        return MemoryPlan(
            savings=savings,
            on_cpu=self.on_cpu,
            stages={
                "text": weights + sizes.encoding * (2 if self.float16 else 1),
                "denoise": held + runner + max(passing, sizes.runner.peak),
                "decode": held + (runner if sizes.keeps_runner else 0) + sizes.decoding,
            },
            weights=weights,
            kv=kv,
            host=self._host(settings, sizes) + offloaded + snapshot,
            snapshot=snapshot,
            disk=2 * (latents + snapshot) if engine.resume else 0,
        )

    def _decoding_forecast(
        self, settings: Settings, savings: MemorySavings, sizes: Footprint
    ) -> MemoryPlan:
        return MemoryPlan(
            savings=savings,
            on_cpu=self.on_cpu,
            stages={"decode": sizes.vae + sizes.held + sizes.decoding},
            weights=sizes.vae,
            kv=0,
            host=self._host(settings, sizes),
            snapshot=0,
            disk=0,
        )

    def _host(self, settings: Settings, sizes: Footprint) -> int:
        waiting = min(BACKLOG, 3 * settings.width * settings.height * settings.frames)
        return PROCESS[self.on_cpu] + sizes.host + waiting

    def _refusal(self, settings: Settings, limits: Limits) -> str:
        plans = list(self._candidates(settings))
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
            next((flags for flags, other in kind if self.first_fitting(other, limits)), None)
            for kind in (self._lean(settings), *_remedies(settings, self.spec.smaller_requests))
        ]
        if fitting := list(filter(None, remedies)):
            return f"{problem} It would fit with {', or with '.join(fitting)}."
        return f"{problem} Use a smaller --model, or give it more memory."


def _remedies(
    settings: Settings, smaller_requests: Callable[[Any], Iterator[tuple[str, Settings]]]
) -> list[Iterator[tuple[str, Settings]]]:
    """Return the kinds of change that need less memory, each ordered from its mildest option."""

    def sizes() -> Iterator[tuple[str, Settings]]:
        for eighths in range(7, 0, -1):
            width, height = (
                max(s * eighths // 128, 2) * 16 for s in (settings.width, settings.height)
            )
            smaller = settings.changed("width", width).changed("height", height)
            yield f"--width {width} --height {height}", smaller

    def without_fp8() -> Iterator[tuple[str, Settings]]:
        if settings.engine.fp8:
            yield "engine.fp8 off", settings.changed("engine.fp8", False)

    def left_to_the_planner() -> Iterator[tuple[str, Settings]]:
        engine = settings.engine
        if chosen := engine.model_dump(include=set(MemorySavings._fields), exclude_none=True):
            free = settings.changed("engine", engine.model_copy(update=dict.fromkeys(chosen)))
            yield f"engine.{' and engine.'.join(chosen)} left to the planner", free

    return [
        without_fp8(),
        left_to_the_planner(),
        ((f"--kv-bits {bits}", settings.changed("kv.bits", bits)) for bits in (8, 4)),
        smaller_requests(settings),
        sizes(),
    ]


def stated_limits(settings: Settings, device: "torch.device") -> Limits:
    stated, host = (
        GIGA * (gb or math.inf) for gb in (settings.max_memory, settings.engine.host_memory)
    )
    if device.type == "cpu":
        return Limits(min(stated, host), stated=min(stated, host))
    return Limits(USABLE * (stated - CUDA_CONTEXT), host, stated)


def real_limits(settings: Settings, device: "torch.device", loaded: int) -> Limits:
    """Return the stated limits, capped by free memory. The model's `loaded` bytes count as free."""
    import torch

    host, stated = free_host_memory(), stated_limits(settings, device)
    if device.type == "cpu":
        return Limits(min(stated.device, host), stated=min(stated.stated, host))
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + spare + loaded
    return Limits(*map(min, stated, (USABLE * free, host, free + CUDA_CONTEXT)))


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
