"""Measure how near a draft stays to the final video, and what the live preview costs.

python -m scripts.measure.drafts skyreels-mini
"""

import argparse
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from flowgen import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.recording import psnr
from flowgen.workflows.request_builder import RequestBuilder
from flowgen.workflows.video import VideoJob
from scripts.measure.check import COMPARED, UNSEEN_SEED, balanced_subjects


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=COMPARED)
    parser.add_argument("--prompts", type=int, default=4)
    arguments = parser.parse_args()
    pipeline, shares = Pipeline(arguments.model, None, "cpu", None), []

    def make(prompt: str, draft: bool = False, **options: Any) -> np.ndarray:
        job = VideoJob(RequestBuilder(pipeline, prompt, options | {"draft": draft}))  # type: ignore[arg-type]
        run = job.start(Listener())
        frames = np.concatenate([part.frames for part in pipeline.stream(job.request, run)])
        if not options.keys() - {"seed"} and run.preview:
            shares.append((draft, run.preview.seconds / run.seconds["denoise"]))
        return np.stack([np.array(Image.fromarray(each).resize((128, 128))) for each in frames])

    rows: dict[str, list[float]] = {"a draft": [], "a frame of 96x96": [], "another seed": []}
    for seed, subject in enumerate(balanced_subjects(arguments.prompts, UNSEEN_SEED), UNSEEN_SEED):
        final = make(subject.prompt, seed=seed)
        others: Any = ({"draft": True}, {"width": 96, "height": 96}, {"seed": seed + 100})
        for values, options in zip(rows.values(), others, strict=True):
            values.append(psnr(make(subject.prompt, **dict[str, Any](seed=seed) | options), final))
    for name, values in rows.items():
        print(f"{name}: {fmean(values):.1f} dB from the final video, at worst {min(values):.1f}")
    for draft, name in enumerate(("the final video", "a draft")):
        own = [share for kind, share in shares if kind == draft]
        print(f"The preview takes {fmean(own):.2%} of denoising {name}, at most {max(own):.2%}")


if __name__ == "__main__":
    main()
