"""Time whole videos on random weights, through the real loader, encoder, engine and VAE.

scripts/gpu runs this. It writes no MP4, so it needs no ffmpeg, and prints one JSON line a policy.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from flowgen.engine import device as machine
from flowgen.engine.run import Run
from flowgen.models.registry import MODELS
from flowgen.settings.resolve import Options, resolve
from scripts import synthetic, synthetic_magi
from scripts.synthetic import NEGATIVE, PROMPT

# For each model: what writes its checkpoint, its published scenario, and the least run.
SCENARIOS: dict[str, tuple[Any, Options, Options]] = {
    "skyreels": (synthetic, {"frames": 177, "negative": NEGATIVE}, {"frames": 97, "steps": 1}),
    "magi": (synthetic_magi, {"frames": 168}, {"frames": 120, "steps": 4}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["motioncache-fast"])
    parser.add_argument("--weights", type=Path, required=True, help="kept for the next call")
    parser.add_argument("--model", choices=SCENARIOS, default="skyreels")
    parser.add_argument("--size", choices=("full", "small"), default="full")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--frames", type=int)
    parser.add_argument("--kv-budget", type=int)
    parser.add_argument("--attention", default="auto")
    arguments = parser.parse_args()

    maker, scenario, least = SCENARIOS[arguments.model]
    size = maker.SIZES[arguments.size]
    folder = arguments.weights / f"{arguments.model}-{arguments.size}"
    device, dtype = machine.choose_device(arguments.device, 0), torch.bfloat16
    if not (folder / "complete").exists():
        maker.write_random_checkpoint(folder, size, arguments.device, dtype)
        (folder / "complete").touch()
    card = MODELS[arguments.model].with_weights(folder)
    loading = Run(device, dtype, card.head_dim)
    with loading.stage("load"):
        model = card.load(device, dtype)

    def time_video(options: Options) -> Run:
        shape: Options = {"width": size.width, "height": size.height}
        settings = resolve(card, PROMPT, scenario | shape | options)[0]
        run = Run(device, dtype, card.head_dim, arguments.attention)
        machine.reset_peak(device)
        for _ in model.generate(settings, run):
            pass
        return run

    time_video(least | {"policy": "none"})  # kernels are chosen and built on first use
    frames = arguments.frames or scenario["frames"]
    for policy in arguments.policies:
        run = time_video({"policy": policy, "frames": frames, "kv_budget": arguments.kv_budget})
        peak = machine.peak_device_bytes(device)
        result = {
            "device": machine.device_name(device),
            "torch": torch.__version__,
            "attention": run.kernels.name,
            "size": arguments.size,
            "model": arguments.model,
            "frames": frames,
            "kv_budget": arguments.kv_budget,
            "policy": policy,
            "seconds": run.seconds | {"load": loading.seconds["load"], "write": None},
            "pflops": run.ledger.flops / 1e15,
            "pflops_no_reuse": run.forecast.no_reuse / 1e15,
            "tflops_per_second": run.ledger.flops / 1e12 / run.seconds["denoise"],
            "peak_device_gb": peak and peak / 1e9,
            "kv_cache_gb": run.kv_bytes / 1e9,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
