"""Measure how near `--speedup` lands, for every cache at 2, 3 and 4 times fewer FLOPs.

    python -m scripts.mini.landing magi-mini

The exit status is 1 if a run misses by over 5%.
"""

import argparse
import sys
from itertools import product

from flowgen.engine.ledger import NEAR
from scripts.mini.check import COMPARED, FIRST_SEED, balanced_subjects
from scripts.mini.sampling import Mini


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=COMPARED)
    parser.add_argument("--prompts", type=int, default=16)
    arguments = parser.parse_args()

    mini, misses = Mini(arguments.model), []
    for policy, speedup in product(("teacache", "flowcache", "motioncache"), (2, 3, 4)):
        gains = []
        for seed, subject in enumerate(balanced_subjects(arguments.prompts), FIRST_SEED):
            run = mini.clip(subject.prompt, {"policy": policy, "speedup": speedup, "seed": seed})[1]
            gains.append(run.forecast.no_reuse / run.ledger.flops)
            if run.forecast.certain:  # the same for every prompt
                break
        misses += [abs(speedup / gain - 1) for gain in gains]
        print(f"{policy} at {speedup}: {min(gains):.3f} to {max(gains):.3f}", flush=True)
    print(f"The largest miss is {max(misses):.1%} of the FLOPs asked for.")
    sys.exit(max(misses) > NEAR)


if __name__ == "__main__":
    main()
