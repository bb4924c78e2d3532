"""Count a GPU run's FLOPs, bytes and kernel launches, at full size, on tensors without data.

    python -m scripts.cost [--json FILE] [--against FILE]

It runs the real sampling loop and VAE, on the plain path and with the fused kernels. A kernel is
charged for reading each of its inputs once and writing each output once, so these are the least
bytes that it can move, whatever a cache saves or a tile reads twice. Save one commit's figures with
--json, and give them to another's --against. The exit status is 1 if a target is missed.
"""

import argparse
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flowgen.attention.kv_cache import KVCache
from flowgen.config.options import Options
from flowgen.engine.generate import generate
from flowgen.engine.run import Run
from flowgen.listener import Listener
from flowgen.models.base import ModelSpec
from flowgen.optim import fused
from flowgen.workflows.bench.job import RANDOM_NEGATIVE, RANDOM_PROMPT
from scripts.trace_memory import hollow_spec
from scripts.tracer import META, Tracer, aten

PRODUCTS = (aten.linear, aten.mm, aten.bmm, aten.addmm, aten._addmm_activation)
FREE: tuple[Any, ...] = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten._unsafe_view,
)
FREE += (aten.broadcast_tensors,)
WRITE_ONLY = (aten.copy_, aten.fill_, aten.zero_)  # their first argument is not read
SHAPE_ONLY = (aten.new_zeros, aten.zeros_like, aten.new_full, aten.new_ones)
SCATTERS = (aten.index_put_, aten.index_copy_)  # they touch as much as their last tensor has
GATHERS = (aten.index, aten.gather)
# The uncached sampler at each model's default size, in few steps. MAGI's run evicts once.
SCENARIOS: dict[str, Options] = {
    "skyreels": {"steps": 2, "negative": RANDOM_NEGATIVE, "sampler": {"ar_step": 1}},
    "magi": {"steps": 4, "frames": 144, "kv_budget": 1},
    "causal-forcing": {},
}
LAYER_BYTES = {"plain": 140, "fused": 60}  # the targets for SkyReels

Figures = dict[str, dict[str, float]]  # by kind of work: flops, bytes and launches


def touched(tensors: Any) -> int:
    """Return the bytes of the GPU tensors among the arguments. A broadcast axis counts once."""
    on_gpu = (each for each in tree_leaves(tensors) if isinstance(each, Tensor) and each.is_meta)
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in on_gpu
    )


class Meter(Tracer, Listener):
    """Adds each kernel's cost to the part of the run that launched it."""

    def __init__(self) -> None:
        super().__init__()
        self.part, self.depth = "load", 0
        self.figures: dict[str, Counter[str]] = defaultdict(Counter)
        self.operations: Counter[tuple[str, str]] = Counter()  # bytes outside products

    def stage(self, name: str) -> None:
        self.part = name

    @contextmanager
    def within(self, part: str) -> Iterator[None]:
        outer, self.part = self.part, part
        yield
        self.part = outer

    def add(self, kind: str, name: str, size: int, flops: int = 0) -> None:
        self.figures[f"{self.part}, {kind}"].update(flops=flops, bytes=size, launches=1)
        self.operations[self.part, name] += size * (kind == "other")

    def launch(self, name: str, grid: Any, *arguments: Any, **constants: Any) -> None:
        scores = name == "attention_sums"
        pairs = arguments[0].numel() * arguments[1].shape[1] if scores else 0
        self.add("attention" if scores else "other", name, touched(arguments), 2 * pairs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.depth = before = self.depth + 1
        result, name = super()._call(func, args, kwargs), func.overloadpacket
        whole = name in (aten.scaled_dot_product_attention, aten.rms_norm)
        made_of_others = self.depth != before and not whole
        aliases = func.is_view or name in FREE or (result is args[0] if args else False)
        if not made_of_others and (func._schema.is_mutable or not aliases):
            self._charge(name, args, kwargs, result)
        return result

    def _charge(self, name: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        result = kwargs.get("out", result)
        read = touched(args[1:] if name in (*WRITE_ONLY, *SHAPE_ONLY) else args)
        size = read + touched(result)
        if name in SCATTERS or name in GATHERS:
            last = [each for each in args if isinstance(each, Tensor)][-1]
            size = 2 * touched(result if name in GATHERS else last)
        if not size:
            return
        if name is aten.scaled_dot_product_attention:
            self.add("attention", "", size, 4 * args[0].numel() * args[1].shape[2])
        elif name in PRODUCTS:
            inner = args[1 if name in (aten.addmm, aten._addmm_activation) else 0].shape[-1]
            self.add("products", "", size, 2 * result.numel() * inner)
        elif name is aten.convolution:
            each = args[0] if args[6] else result  # a transposed one spreads every input
            self.add("products", "", size, 2 * each.numel() * args[1][0].numel())
            if args[2] is not None:  # torch adds a cuDNN convolution's bias in a kernel of its own
                self.add("other", "bias", 2 * touched(result))
        else:
            self.add("other", name.__name__, size)


def measure(spec: ModelSpec[Any], options: Options, fuses: bool) -> tuple[Figures, Meter]:
    """Return a run's figures. Those under `a layer` are bytes for each token and channel."""
    settings = spec.resolve(RANDOM_PROMPT, options | {"policy": "none"})[0]
    model, meter = spec.load(META, torch.bfloat16), Meter()
    run = Run(META, torch.bfloat16, spec.head_dim, listener=meter)
    run.fused.stages = dict(fusion.stages) if fuses and (fusion := spec.fusion()) else {}
    layer, values = type(next(model.blocks.children())), 0
    forward, compress = layer.forward, KVCache.compress

    def counted_layer(*arguments: Any) -> Tensor:
        nonlocal values
        with meter.within("layers"):
            values += (result := forward(*arguments)).numel()
        return result

    def counted_eviction(*arguments: Any) -> None:
        with meter.within("eviction"):
            compress(*arguments)

    with (
        patch.object(layer, "forward", counted_layer),
        patch.object(KVCache, "compress", counted_eviction),
        patch.object(fused, "launch", meter.launch),
        model.text_encoder.bypass_cache(),
        meter,
    ):
        for _ in generate(model, settings, run):
            pass
    assert not any("fused" in warning for warning in run.warnings), run.warnings
    figures: Figures = {name: dict(own) for name, own in sorted(meter.figures.items())}
    return figures | {"a layer": {"bytes": figures["layers, other"]["bytes"] / values}}, meter


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--against", type=Path, help="print ratios to the figures in this file")
    parser.add_argument("--operations", action="store_true", help="list those that move the most")
    arguments, results = parser.parse_args(), {}
    before = json.loads(arguments.against.read_bytes())["runs"] if arguments.against else {}
    for model, options in SCENARIOS.items():
        with TemporaryDirectory() as folder:
            spec = hollow_spec(model, Path(folder))
            for path in LAYER_BYTES:
                name = f"{model}, {path}"
                results[name], meter = measure(spec, options, path == "fused")
                print(f"\n{name:24}{'TFLOPs':>10}{'GB':>10}{'Launches':>10}")
                for part, own in results[name].items():
                    old = before.get(name, {}).get(part)
                    ratio = f"  {own['bytes'] / old['bytes']:.2f} of the bytes" if old else ""
                    if part == "a layer":
                        print(f"{own['bytes']:.1f} bytes a token and channel in a layer{ratio}")
                    else:
                        row = f"{own['flops'] / 1e12:10.1f}{own['bytes'] / 1e9:10.1f}"
                        print(f"{part:24}{row}{own['launches']:10,}{ratio}")
                for (part, operation), size in meter.operations.most_common(
                    16 * arguments.operations
                ):
                    print(f"    {part} {operation}: {size / 1e9:.1f} GB")
    if arguments.json:
        arguments.json.write_text(json.dumps({"schema": 1, "runs": results}, indent=2))
    per_layer = {path: results[f"skyreels, {path}"]["a layer"]["bytes"] for path in LAYER_BYTES}
    plain, kernel = (
        sum(own["bytes"] for part, own in results[f"magi, {path}"].items() if "eviction" in part)
        for path in LAYER_BYTES
    )
    print(
        f"\nAn eviction of MAGI moves {plain / 1e9:.0f} GB plain, and {kernel / 1e9:.0f} GB fused."
    )
    sys.exit(kernel > plain / 10 or any(per_layer[path] > LAYER_BYTES[path] for path in per_layer))


if __name__ == "__main__":
    main()
