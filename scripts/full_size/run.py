"""Run `flowgen generate` at a model's full size, from an empty hub cache to the MP4.

    python -m scripts.full_size.run skyreels FOLDER
    python -m scripts.full_size.run skyreels-540p FOLDER
    python -m scripts.full_size.run magi FOLDER
    python -m scripts.full_size.run longlive FOLDER

Random weights are written into FOLDER and served from a stand-in hub, and the command runs in a
process of its own. The weights need twice their size on disk, 36 GB for SkyReels, 41 GB for
LongLive and 62 GB for MAGI, and are deleted at the end. The video and its report stay. Further
options go to the command. The exit status is 1 if a check fails.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from imageio_ffmpeg import count_frames_and_secs

from flowgen.models.base import MODELS
from flowgen.models.magi import special_tokens
from flowgen.models.wan.fine_tunes import BASE, BASE_FOLDER
from scripts.full_size.repositories import write_longlive, write_magi, write_skyreels
from scripts.stand_in_hub import files_in, serve

PROMPT = "A red fox runs through snow"
TOLERANCE = 0.15  # of the memory forecast
# The presets warm up for longer than these runs last, and random weights give no meaningful
# signal. With a constant one, a chunk computes a step, reuses one, and then takes token steps.
FOUR_STEPS = [
    "--steps=4",
    "--set=cache.warmup_steps=1",
    "--set=cache.phase1_steps=0",
    "--set=cache.polynomial=[0.1]",
    "--set=cache.threshold=0.16",
    "--set=cache.min_share=0",
    "--set=cache.vote=false",
]
# Five chunks of one latent frame. The cache rolls before the fourth, and the last has a new prompt.
ROLLING = [
    "--policy=none",
    "--frames=17",
    "--steps=1",
    "--set=sampler.num_frame_per_block=1",
    "--set=sampler.local_attn_size=3",
    "--set=sampler.sink_size=1",
    "--prompt-at=0.8=The fox lies down",
]


class Scenario(NamedTuple):
    model: str
    options: Sequence[str]
    reuses: bool = True  # whether it must have a reused step, a token step and a second chunk


# These sizes come close to filling 24 GB of memory in float32.
SCENARIOS = {
    "skyreels": Scenario(
        "skyreels",
        ["--width=832", "--height=480", "--frames=37", "--set=sampler.ar_step=1", *FOUR_STEPS],
    ),
    "skyreels-540p": Scenario("skyreels", ["--frames=17", "--steps=1"], reuses=False),
    "magi": Scenario("magi", ["--width=352", "--height=352", "--frames=48", *FOUR_STEPS]),
    "longlive": Scenario("longlive", ROLLING, reuses=False),
}
WRITERS: dict[str, Callable[[Path], None]] = {
    "skyreels": write_skyreels,
    "magi": write_magi,
    "longlive": write_longlive,
}


def repository(model: str, folder: Path) -> Path:
    """Return the model's random repository in `folder`, and write it unless it is there."""
    path, partial = folder / f"{model}-repository", folder / "repository.partial"
    if not path.is_dir():
        print(f"Writing random weights of {model} into {path}", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        WRITERS[model](partial)
        partial.rename(path)
    return path


def generate(
    scenario: Scenario, weights: Path, video: Path, home: Path, options: Sequence[str]
) -> dict[str, Any]:
    """Run the command with `home` as its HF_HOME, and return its report."""
    spec, units = MODELS[scenario.model], torch.cpu.get_capabilities()
    native = any(units.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    command = [sys.executable, "-m", "flowgen", "generate", f"--model={scenario.model}"]
    command += ["--policy=motioncache-fast", "--device=cpu", f"--output={video}", "--json"]
    command += [f"--dtype={'bfloat16' if native else 'float32'}", *scenario.options, *options]
    # The user's own token and caches must not reach the stand-in.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serve(str(spec.source)) as hub:
        hub.commit(spec.revision or "0" * 40, weights)
        hub.others[BASE] = files_in(weights / BASE_FOLDER)
        environment |= hub.environment | {"HF_HOME": str(home)}
        print(*command[2:], repr(PROMPT), file=sys.stderr)
        result = subprocess.run([*command, PROMPT], env=environment, stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(f"The command ended with status {result.returncode}.")
    return json.loads(result.stdout)


def check(report: dict[str, Any], reuses: bool) -> dict[str, bool]:
    """Return each finding about a run, and whether it is as it should be."""
    chunks = report["reuse"]["chunks"]
    shares = [share for chunk in chunks for share in chunk["computed"]]
    peak, forecast = report["peak_memory_gb"]["host"], report["memory_plan"]["host_gb"]
    frames, _ = count_frames_and_secs(report["video"]["path"])
    findings = {
        f"The MP4 decodes to {frames} frames": frames == report["video"]["frames"],
        f"The peak memory is {peak:.2f} GB, and its forecast {forecast:.2f}": (
            abs(peak / forecast - 1) <= TOLERANCE
        ),
    }
    if reuses:
        partial = sum(0 < share < 1 for share in shares)
        findings[f"Reused steps: {shares.count(0)}"] = 0 in shares
        findings[f"Token steps: {partial}"] = partial > 0
        findings[f"Chunks with history: {len(chunks) - 1}"] = len(chunks) > 1
    return findings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", action="store_true", help="keep the random weights")
    parser.add_argument(
        "--special-tokens", type=Path, help="MAGI's file, for a machine that cannot reach GitHub"
    )
    arguments, options = parser.parse_known_args()
    scenario, folder = SCENARIOS[arguments.scenario], arguments.folder.absolute()
    # Writing the weights leaves memory in use, which MAGI's run cannot spare on a 24 GB machine.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        weights = pool.submit(repository, scenario.model, folder).result()
    home = folder / "hub-cache"
    shutil.rmtree(home, ignore_errors=True)
    try:
        if arguments.special_tokens:
            (assets := home / "assets" / "flowgen").mkdir(parents=True)
            shutil.copyfile(arguments.special_tokens, assets / special_tokens.NAME)
        report = generate(scenario, weights, folder / f"{arguments.scenario}.mp4", home, options)
    finally:
        for path in [home] if arguments.keep else [home, weights]:
            shutil.rmtree(path, ignore_errors=True)

    print(", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in report["latency_s"].items()))
    findings = check(report, scenario.reuses)
    for finding, good in findings.items():
        print(f"{'ok' if good else 'FAILED':6} {finding}")
    sys.exit(not all(findings.values()))


if __name__ == "__main__":
    main()
