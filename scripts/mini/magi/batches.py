"""Runs of chunks as MAGI's sampler meets them, with and without a cache or a given start."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flowgen.config.schema import TIME_STRIDE
from flowgen.models.magi.config import CHUNK
from flowgen.models.toy import SIZE
from scripts.mini.magi.train_vae import encode
from scripts.mini.scenes import SPEED, Subject, render

PERIOD = SIZE // SPEED // TIME_STRIDE  # latent frames until the shape is back where it began
CHUNKS = 6  # in every batch
CLEAN = 0.9999


@dataclass(frozen=True)
class Clip:
    subject: Subject
    latents: Tensor  # [16, PERIOD, 16, 16], which repeats to any length
    still: Tensor  # [16, 1, 16, 16]: its start, encoded as an image is


@dataclass
class Batch:
    """Runs of `length` chunks, one after the other. Each list has an entry for each chunk."""

    length: int
    blind: bool  # a clean chunk sees only itself, as under the default reach
    latents: list[Tensor] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    captions: list[str | None] = field(default_factory=list)  # None reads the null rows
    given: list[int] = field(default_factory=list)  # leading frames that get no noise


@torch.no_grad()
def encode_clips(vae: nn.ModuleDict, count: int, seed: int) -> list[Clip]:
    rng, clips = random.Random(seed), []
    for _ in range(count):
        subject = Subject.draw(rng)
        pixels = render(subject, TIME_STRIDE * PERIOD, rng)[None]
        clips.append(Clip(subject, encode(vae, pixels)[0], encode(vae, pixels[:, :, 1:2])[0]))
    return clips


def draw_batch(rng: random.Random, clips: list[Clip], progress: float) -> Batch:
    """Lone chunks teach shapes and motion cheaply; long runs come mostly towards the end."""
    odds = (6, 4, 1, 0) if progress < 0.4 else (1.5, 4, 4, 1.5)
    batch = Batch(rng.choices((1, 2, 3, 6), odds)[0], blind=rng.random() < 0.7)
    for _ in range(CHUNKS // batch.length):
        _add_run(batch, rng, rng.choice(clips), far_history=progress >= 0.4)
    return batch


def _add_run(batch: Batch, rng: random.Random, clip: Clip, far_history: bool) -> None:
    length = batch.length
    lag = rng.choice((0.25,) * 7 + (0.5, 1)) if length < CHUNKS else 0.25
    newest = rng.uniform(0, min(1, max(0.25, 1.25 - 0.25 * (length - 1))))
    start = rng.choices((None, "image", "clip"), (80, 12, 8))[0]
    offset = 0 if start == "image" else rng.randrange(PERIOD)
    caption, stale = clip.subject.caption(rng), rng.random() < 0.5
    levels = [newest + lag * (length - 1 - number) for number in range(length)]
    for number, level in enumerate(levels):
        # An unbounded history has finished chunks from long ago.
        old = far_history and number == 0 and length > 2 and levels[1] >= 1
        place = -rng.randrange(12) if old else number
        frames = (offset + CHUNK * place + torch.arange(CHUNK)) % PERIOD
        latents, given = clip.latents[:, frames], 0
        if start == "image" and number == place == 0:
            latents[:, :1], given = clip.still, 1
        elif start == "clip" and level < 1 and (number == 0 or levels[number - 1] >= 1):
            given = rng.choice((2, 2, 2, 1, 3, 4, 5))
        if level >= 1 and stale:  # a cache keeps the keys of the last step
            level = 1 - 1 / rng.choice((16, 32, 64, 64))
        batch.latents.append(latents)
        batch.times.append(CLEAN if level >= 1 else level**2 / (3 - 2 * level**2))
        batch.places.append(place)
        batch.captions.append(None if level >= 1 else caption)
        batch.given.append(given)
