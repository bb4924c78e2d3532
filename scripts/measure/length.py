"""Measure how peak memory and the time for a frame change at ten times the length.

    python -m scripts.measure.length magi-mini

One process makes the long video while another makes the short one ten times, each on one thread.
Both thus meet the same changes in a shared machine's speed, which can exceed the target. Time is
the processor's, from the prompt on. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

FRAMES = {"skyreels-mini": 257, "magi-mini": 240, "forcing-mini": 477}
MEMORY, TIME = 0.1, 0.15  # the targets


def measure(model: str, frames: int, repeats: int) -> tuple[float, float, float]:
    """Return the first video's peak GB, a frame's seconds, and the share spent on writing."""
    with TemporaryDirectory() as folder:
        # Stored embeddings would spare one of the processes an import.
        os.environ |= {"HF_ASSETS_CACHE": folder, "OMP_NUM_THREADS": "1"}
        from flowgen import Generator

        generator, prompt = Generator(model), "a red circle moves left over grass"
        output = Path(folder, "video.mp4")
        generator.generate(prompt, output=output, policy="none", frames=17, steps=4)
        started = time.process_time()
        first, *_ = (
            generator.generate(prompt, output=output, frames=frames) for _ in range(repeats)
        )
        each, stages = (time.process_time() - started) / frames / repeats, first["latency_s"]
    return first["peak_memory_gb"]["host"], each, stages["write"] / stages["total"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FRAMES)
    model = parser.parse_args().model
    runs = [(model, FRAMES[model], 10), (model, 10 * FRAMES[model], 1)]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        short, long = pool.starmap(measure, runs, chunksize=1)
    for (_, frames, _), (peak, each, writing) in zip(runs, (short, long), strict=True):
        print(f"{frames} frames: {peak:.3f} GB, {1000 * each:.1f} ms each, {writing:.1%} writing")
    memory, seconds = long[0] / short[0], long[1] / short[1]
    print(f"At ten times the length: {memory:.3f} times the memory, {seconds:.3f} times the time.")
    sys.exit(memory > 1 + MEMORY or seconds > 1 + TIME)


if __name__ == "__main__":
    main()
