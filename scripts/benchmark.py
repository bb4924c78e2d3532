"""Time flowgen's sampling beside diffusers' on the scale model, in one run.

    python -m scripts.benchmark

Both sides get the same weights, text, noise and sigmas, so their latents must agree. Loading, text
encoding and decoding are left out of both. The exit status is 1 if the target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import (
    SkyReelsV2DiffusionForcingPipeline,
    SkyReelsV2Transformer3DModel,
    UniPCMultistepScheduler,
)
from torch import Tensor

from flowgen.engine.device import device_name
from flowgen.engine.run import Run
from flowgen.models.registry import MODELS
from flowgen.models.skyreels.sampling import Sampling
from flowgen.models.skyreels.schedule import noise_levels, plan_windows
from flowgen.settings.presets import preset_names
from flowgen.settings.resolve import resolve
from scripts.synthetic import NEGATIVE, PROMPT, SIZES, write_random_checkpoint

TARGET = 2.3  # uncached flowgen against diffusers
CPU = torch.device("cpu")


class UpstreamSigmas(UniPCMultistepScheduler):  # type: ignore[misc]
    """Diffusers' solver on upstream's noise levels, which cost the same as its own."""

    def set_timesteps(self, steps: int, device: torch.device) -> None:
        super().set_timesteps(steps, device)
        self.sigmas, self.timesteps = map(torch.tensor, noise_levels(steps, self.config.flow_shift))


def sample_with_diffusers(
    pipeline: Any, settings: Any, prompts: list[Tensor]
) -> tuple[Tensor, int]:
    positive, negative = (F.pad(rows, (0, 0, 0, 512 - len(rows)))[None] for rows in prompts)
    latents = pipeline(
        prompt=None,
        prompt_embeds=positive,
        negative_prompt_embeds=negative,
        width=settings.width,
        height=settings.height,
        num_frames=settings.frames,
        num_inference_steps=settings.steps,
        guidance_scale=settings.guidance,
        ar_step=settings.sampler.ar_step,
        causal_block_size=settings.sampler.causal_block_size,
        generator=torch.Generator().manual_seed(settings.seed),
        output_type="latent",
    ).frames[0]
    return latents, 0


def sample_with_flowgen(model: Any, settings: Any, prompts: list[Tensor]) -> tuple[Tensor, int]:
    run = Run(CPU, torch.float32, model.transformer.config.head_dim)
    sampling = Sampling(model.transformer, settings, prompts, run)
    return sampling.window(0, plan_windows(settings)[0], None), run.ledger.flops


@torch.inference_mode()
def contenders(folder: Path, size: str) -> dict[str, Callable[[], tuple[Tensor, int]]]:
    write_random_checkpoint(folder, SIZES[size], "cpu", torch.float32)
    card = MODELS["skyreels"].with_weights(folder)
    model: Any = card.load(CPU, torch.float32)
    prompts = model.encode([PROMPT, NEGATIVE])

    def settings(policy: str) -> Any:
        width, height = SIZES[size].width, SIZES[size].height
        return resolve(card, PROMPT, {"policy": policy, "width": width, "height": height})[0]

    transformer = SkyReelsV2Transformer3DModel.from_pretrained(folder / "transformer")
    scheduler = UpstreamSigmas(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8
    )
    pipeline = SkyReelsV2DiffusionForcingPipeline(
        None, None, transformer, model.vae.network, scheduler
    )
    pipeline.set_progress_bar_config(disable=True)
    policies = sorted(preset_names("skyreels"), key=lambda name: name != "none")
    return {
        "diffusers": partial(sample_with_diffusers, pipeline, settings("none"), prompts),
        **{name: partial(sample_with_flowgen, model, settings(name), prompts) for name in policies},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=("scale", "small"), default="scale")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    seconds: dict[str, list[float]] = defaultdict(list)
    latents, flops = {}, {}
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        runs = contenders(Path(folder), arguments.size)
        for _ in range(arguments.repeats):  # in turns, so that a slow spell hits everyone
            for name, sample in runs.items():
                started = time.perf_counter()
                latents[name], flops[name] = sample()
                seconds[name].append(time.perf_counter() - started)
                print(f"{name}: {seconds[name][-1]:.1f} s", file=sys.stderr)

    median = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{device_name(CPU)}, torch {torch.__version__}, {arguments.repeats} repeats\n")
    print("| Sampler | Median s | Range | Against diffusers | Against none | Fewer FLOPs |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, times in seconds.items():
        saved = f"{flops['none'] / flops[name]:.2f}x" if flops[name] else ""
        print(
            f"| {name} | {median[name]:.1f} | {min(times):.1f} to {max(times):.1f} | "
            f"{median['diffusers'] / median[name]:.2f}x | {median['none'] / median[name]:.2f}x | "
            f"{saved} |"
        )
    speedup = median["diffusers"] / median["none"]
    difference = (latents["none"] - latents["diffusers"]).abs().max()
    print(f"\nUncached: {speedup:.2f}x (target {TARGET}x); latents differ by {difference:.1e}.")
    sys.exit(0 if speedup >= TARGET and difference < 1e-3 else 1)


if __name__ == "__main__":
    main()
