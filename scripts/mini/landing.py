"""Measure how near `--speedup` lands, for every cache's preset at 2, 3 and 4 times fewer FLOPs.

    python -m scripts.mini.landing magi-mini

The exit status is 1 if a run misses by over 5%.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

from flowgen.caching.costs import COST_TOLERANCE
from flowgen.config.resolve import Options
from flowgen.errors import InputError
from scripts.mini.check import COMPARED, UNSEEN_SEED, balanced_subjects
from scripts.mini.sampling import Mini

COUNT, SPEEDUPS = 16, (2, 3, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=COMPARED)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--policies", nargs="+", default=["teacache", "flowcache", "motioncache"])
    arguments = parser.parse_args()

    mini, misses = Mini(arguments.model, arguments.checkpoint), []
    for policy, speedup in product(arguments.policies, SPEEDUPS):
        gains = []
        for seed, subject in enumerate(balanced_subjects(COUNT, UNSEEN_SEED), UNSEEN_SEED):
            options: Options = {"policy": policy, "speedup": speedup, "steps": arguments.steps}
            try:
                run = mini.clip(subject.prompt, options | {"seed": seed})[1]
            except InputError as refusal:
                print(refusal)
                break
            gains.append(run.forecast.no_reuse / run.stats.flops)
            if run.forecast.certain:  # the same for every prompt
                break
        misses += [abs(speedup / gain - 1) for gain in gains]
        if gains:
            print(f"{policy} at {speedup}: {min(gains):.3f} to {max(gains):.3f}", flush=True)
    print(f"The largest miss is {max(misses):.1%} of the FLOPs asked for.")
    sys.exit(max(misses) > COST_TOLERANCE)


if __name__ == "__main__":
    main()
