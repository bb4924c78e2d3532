"""Measure the PSNR of quantised keys and values against the unquantised run.

    python -m scripts.measure.bits magi-mini

The exit status is 1 if a video with 8 bits is below 40 dB.
"""

import argparse
import sys
from statistics import fmean

from skimage.metrics import peak_signal_noise_ratio

from flowgen.config.options import Options
from scripts.measure.check import COMPARED, UNSEEN_SEED, balanced_subjects
from scripts.mini.sampling import Mini

TARGET = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=COMPARED)
    parser.add_argument("--policy", default="none")
    parser.add_argument("--prompts", type=int, default=4)
    arguments = parser.parse_args()

    mini = Mini(arguments.model)
    scores: dict[int, list[float]] = {8: [], 4: []}
    for seed, subject in enumerate(balanced_subjects(arguments.prompts, UNSEEN_SEED), UNSEEN_SEED):
        options: Options = {"policy": arguments.policy, "seed": seed}
        exact = mini.clip(subject.prompt, options)[0].numpy()
        for bits, own in scores.items():
            rounded = mini.clip(subject.prompt, options | {"kv_bits": bits})[0].numpy()
            own.append(float(peak_signal_noise_ratio(exact, rounded)))
    for bits, own in scores.items():
        print(f"{bits} bits: {fmean(own):.1f} dB, at worst {min(own):.1f}")
    sys.exit(min(scores[8]) < TARGET)


if __name__ == "__main__":
    main()
