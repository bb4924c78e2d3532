"""Estimates a run's time from its counted work and a device's rates."""

import math
from typing import Any, NamedTuple

from flowgen.config.schema import Settings
from flowgen.engine.forecast import Forecast
from flowgen.engine.memory import MemoryPlan
from flowgen.engine.rates import TRANSFER, Rates
from flowgen.engine.saver import LARGE_SNAPSHOT, MAX_LOSS
from flowgen.models.base import ModelSpec

# Bytes of weights per second, at best and at worst, by `on_cpu`. A CPU also converts them.
READING = {False: (4e9, 0.8e9), True: (1e9, 0.5e9)}
# The share of its peak rates that a CPU sustains on a model that does not fit its caches.
CPU_SUSTAINS = 0.69
IMPORTS = (3, 10)  # seconds, for torch, diffusers and transformers
LAUNCH = 1e-5  # seconds of the host's time for each kernel, which bounds a small model
WRITING = 1e9  # bytes of a snapshot per second


class Estimate(NamedTuple):
    """The seconds that a run takes, without its download."""

    total: tuple[float, float]  # low and high
    decode: float
    seconds_per_flop: float  # of the transformer
    share: float  # of the forecast's FLOPs that the policy is expected to execute
    state_bytes: int  # written in all, at the high estimate
    source: str

    def described(self) -> dict[str, Any]:
        return {"low": self.total[0], "high": self.total[1], "source": self.source}


def estimate(
    spec: ModelSpec[Any],
    settings: Settings,
    memory: MemoryPlan,
    rates: Rates,
    forecast: Forecast,
    *,
    itemsize: int,
    fused: bool,
    loaded: bool = False,
) -> Estimate | None:
    """Estimate a run, if its model describes its work. A `loaded` one starts at once."""
    if (work := spec.workload(settings, itemsize)) is None:
        return None
    if not forecast.no_reuse:  # it only decodes
        work = work._replace(weight_bytes=0, text_bytes=0, text_flops=0)
    # One token's way through one layer. A pass also reads each weight once.
    dit, savings = spec.config.shape, memory.savings
    linear, attention = 2 * dit.token_weights, 4 * dit.dim * work.seen_keys
    tokens, layer_bytes = work.pass_branches * work.pass_tokens, dit.token_weights * itemsize
    seen_bytes = 2 * work.pass_branches * work.seen_keys * dit.kv_dim * itemsize
    traffic = dit.dim * (dit.fused_values * itemsize if fused else dit.plain_bytes)
    computing = linear / rates.matrix + attention / rates.attention
    computing /= CPU_SUSTAINS if memory.on_cpu else 1
    computing += (traffic + layer_bytes / tokens) / rates.memory
    launching = LAUNCH * dit.launches / tokens
    offloaded = savings.offload_weights * layer_bytes + savings.offload_kv * seen_bytes
    copying = offloaded / dit.layers / tokens / TRANSFER  # while other layers compute
    seconds = computing + launching if memory.on_cpu else max(computing, launching, copying)
    per_flop = seconds / (linear + attention)

    expected = forecast.expected.flops
    if forecast.certain:
        flops: tuple[float, ...] = (expected, expected)
    elif settings.speedup:
        flops = (forecast.no_reuse / settings.speedup,) * 2
    elif settings.cache.sees_model or settings.engine.added_kernel:
        flops = (forecast.limits[0] or forecast.limits[1] / 4, forecast.limits[1])
    else:
        flops = tuple(share * forecast.no_reuse for share in _usual_shares(spec, settings))
    low, high = (count * per_flop * error for count, error in zip(flops, rates.error, strict=True))
    high *= 1 if memory.on_cpu else work.slowest
    decode = work.convolution_flops / rates.convolution + work.vae_flops / rates.matrix
    decode = decode / (CPU_SUSTAINS if memory.on_cpu else 1) + work.vae_bytes / rates.memory
    text = work.text_flops / rates.matrix
    # On a GPU, the text encoder's weights are read while the transformer's are.
    weights = (sum if memory.on_cpu else max)((0 if loaded else work.weight_bytes, work.text_bytes))
    fastest, slowest = (
        (0 if loaded else imports) + weights / reading + text
        for imports, reading in zip(IMPORTS, READING[memory.on_cpu], strict=True)
    )

    pieces = sum(end > settings.reused_frames for _, end in spec.pieces(settings))
    snapshots = pieces - 1
    if memory.snapshot > LARGE_SNAPSHOT:
        each = (high + decode) / pieces
        snapshots //= max(math.floor((MAX_LOSS - memory.snapshot / WRITING) / each), 1)
    return Estimate(
        total=(fastest + low + decode * rates.error[0], slowest + high + decode * rates.error[1]),
        decode=decode,
        seconds_per_flop=per_flop,
        share=sum(flops) / 2 / (expected or 1),
        state_bytes=snapshots * memory.snapshot + memory.disk - 2 * memory.snapshot,
        source=rates.source,
    )


def _usual_shares(spec: ModelSpec[Any], settings: Settings) -> tuple[float, float]:
    """Return the range of a cache's cost: near its published share, unless it is changed."""
    share = spec.published_shares.get(settings.policy)
    if share and settings.steps == spec.defaults["steps"]:
        threshold = spec.preset(settings.policy)[1].cache["threshold"]
        if getattr(settings.cache, "threshold", None) == threshold:
            return 0.85 * share, min(1.2 * share, 1)
    return 0.25, 1
