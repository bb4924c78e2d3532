"""Compare latents and sampling time with diffusers', on all 30 layers of SkyReels 1.3B.

    python -m scripts.full_size.against_diffusers FOLDER

The random weights are those of `scripts.full_size.run`, and stay in FOLDER. Ten steps with a lag of
one have the proportions of the default 50 steps with a lag of five. The exit status is 1 if the
float32 latents differ by over 1e-4 of their norm, or if our bfloat16 latents are further from
diffusers' float32 ones than its own bfloat16 latents are.
"""

import argparse
import gc
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from torch import Tensor

from flowgen.config.options import Options
from flowgen.engine.generate import sample
from flowgen.engine.run import Run
from flowgen.models.base import MODELS, ModelSpec
from flowgen.models.text_encoder import TextEncoder
from flowgen.models.wan.loading import load_text
from flowgen.workflows.bench.abilities import HasPeer
from scripts.full_size.run import PROMPT, repository

CPU, TOLERANCE = torch.device("cpu"), 1e-4


class Result(NamedTuple):
    latents: Tensor
    seconds: float


@torch.inference_mode()
def sample_flowgen(spec: ModelSpec[Any], settings: Any, dtype: torch.dtype) -> Result:
    """The clock covers what a report counts as `denoise`."""
    model = spec.load(CPU, dtype)
    texts = model.encode_text(settings)
    run = Run(CPU, dtype, spec.head_dim)
    started = time.perf_counter()
    _, latents = next(filter(None, sample(model.begin(settings, texts, run), run)))
    return Result(latents, time.perf_counter() - started)


@torch.inference_mode()
def sample_diffusers(spec: ModelSpec[Any], settings: Any, dtype: torch.dtype) -> Result:
    pipeline = cast(HasPeer, spec).peer(settings, CPU, dtype)
    started = time.perf_counter()
    latents = pipeline.sample(lambda _: True)
    return Result(latents, time.perf_counter() - started)


@torch.inference_mode()
def encode_text(spec: Any, settings: Any) -> list[Tensor]:
    tokenizer, encoder = load_text(spec.checkpoint, CPU, torch.float32)
    with encoder.bypass_cache():
        return encoder.encode(list(map(tokenizer.ids, settings.texts.values())))


def compare(weights: Path, options: Options, dtypes: Sequence[torch.dtype]) -> bool:
    """Print a row for each dtype, and return whether the targets are met."""
    spec = MODELS["skyreels"].with_weights(weights)
    lag: Options = {"policy": "none", "overrides": {"sampler.ar_step": 1}}
    settings, reference, met = spec.resolve(PROMPT, lag | options)[0], None, True
    print("| dtype | flowgen s | diffusers s | Faster | flowgen's error | diffusers' error |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    # All samplers get one embedding. Otherwise the random text encoder's own error in bfloat16,
    # which both would share, hides theirs.
    texts = encode_text(spec, settings)
    for dtype in dtypes:
        with patch.object(TextEncoder, "encode", return_value=[t.to(dtype) for t in texts]):
            ours = sample_flowgen(spec, settings, dtype)
            gc.collect()
            theirs = sample_diffusers(spec, settings, dtype)
            gc.collect()
        reference = theirs.latents if reference is None else reference
        own, other = ((r.latents - reference).norm() / reference.norm() for r in (ours, theirs))
        met &= bool(own <= (TOLERANCE if dtype == torch.float32 else other))
        print(
            f"| {str(dtype).removeprefix('torch.')} | {ours.seconds:.1f} | {theirs.seconds:.1f} | "
            f"{theirs.seconds / ours.seconds:.2f}x | {own:.2e} | {other:.2e} |",
            flush=True,
        )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--float32-only", action="store_true", help="where bfloat16 is emulated")
    defaults = {"width": 128, "height": 96, "frames": 97, "steps": 10}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    options: Any = {name: getattr(arguments, name) for name in defaults}
    dtypes = [torch.float32] if arguments.float32_only else [torch.float32, torch.bfloat16]
    sys.exit(not compare(repository("skyreels", arguments.folder), options, dtypes))


if __name__ == "__main__":
    main()
