"""Time whole videos on random weights, through the real loader, encoder, engine and VAE.

scripts/gpu runs this. It writes no MP4, so it needs no ffmpeg, and prints one JSON line a policy.
Its `write` is the time spent saving state.
"""

import argparse
import json
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from flowgen.engine import device as machine
from flowgen.engine.run import Run
from flowgen.host import Host
from flowgen.resume.folder import Unfinished
from flowgen.resume.saving import saving
from flowgen.settings.resolve import Options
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
    parser.add_argument("--kv-bits", type=int)
    parser.add_argument("--max-memory", type=float)
    parser.add_argument("--attention", default="auto")
    arguments = parser.parse_args()

    maker, scenario, least = SCENARIOS[arguments.model]
    size = maker.SIZES[arguments.size]
    folder = arguments.weights / f"{arguments.model}-{arguments.size}"
    if not (folder / "complete").exists():
        maker.write_random_checkpoint(folder, size, arguments.device, torch.bfloat16)
        (folder / "complete").touch()
    host = Host(arguments.model, folder, arguments.device, "bfloat16")

    def time_video(options: Options) -> Run:
        shape: Options = {"width": size.width, "height": size.height}
        shape |= {"max_memory": arguments.max_memory, "kv_bits": arguments.kv_bits}
        shape["engine"] = {"attention": arguments.attention}
        request = host.request(PROMPT, scenario | shape | options)
        run = host.start(request.settings, None)
        with (
            TemporaryDirectory(dir=arguments.weights) as state,
            saving(host, request, run, Unfinished(Path(state))),
        ):
            deque(host.load(run).generate(request.settings, run), maxlen=0)
        return run

    first = time_video(least | {"policy": "none"})  # kernels are chosen and built on first use
    device = first.device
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
            "seconds": run.seconds | {"load": first.seconds["load"]},
            "pflops": run.ledger.flops / 1e15,
            "pflops_no_reuse": run.forecast.no_reuse / 1e15,
            "tflops_per_second": run.ledger.flops / 1e12 / run.seconds["denoise"],
            "peak_device_gb": peak and peak / 1e9,
            "forecast_gb": run.plan and run.plan.device / 1e9,
            "savings": run.savings._asdict(),
            "kv_cache_gb": run.kv_bytes / 1e9,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
