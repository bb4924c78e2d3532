"""Time whole videos on random weights, through the real loader, encoder, engine and VAE.

scripts/gpu runs this. It writes no MP4, so it needs no ffmpeg, and prints one JSON line a policy.
"""

import argparse
import json
from pathlib import Path

import torch

from flowgen.engine import device as machine
from flowgen.engine.run import Run
from flowgen.models.registry import MODELS
from flowgen.settings.resolve import Options, resolve
from scripts.synthetic import NEGATIVE, PROMPT, SIZES, write_random_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["motioncache-fast"])
    parser.add_argument("--weights", type=Path, required=True, help="kept for the next call")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--frames", type=int, default=177)
    parser.add_argument("--attention", default="auto")
    arguments = parser.parse_args()

    size, folder = SIZES[arguments.size], arguments.weights / arguments.size
    device, dtype = machine.choose_device(arguments.device, 0), torch.bfloat16
    if not (folder / "tokenizer" / "tokenizer.json").exists():  # the last file to be written
        write_random_checkpoint(folder, size, arguments.device, dtype)
    card = MODELS["skyreels"].with_weights(folder)
    loading = Run(device, dtype, card.head_dim)
    with loading.stage("load"):
        model = card.load(device, dtype)

    def time_video(options: Options) -> Run:
        shape: Options = {"width": size.width, "height": size.height, "negative": NEGATIVE}
        settings = resolve(card, PROMPT, shape | options)[0]
        run = Run(device, dtype, card.head_dim, arguments.attention)
        machine.reset_peak(device)
        for _ in model.generate(settings, run):
            pass
        return run

    time_video({"policy": "none", "steps": 1})  # kernels are chosen and built on first use
    for policy in arguments.policies:
        run = time_video({"policy": policy, "frames": arguments.frames})
        peak = machine.peak_device_bytes(device)
        result = {
            "device": machine.device_name(device),
            "torch": torch.__version__,
            "attention": run.kernels.name,
            "size": arguments.size,
            "frames": arguments.frames,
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
