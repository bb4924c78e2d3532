"""Runs passes of one window through the transformer, and keeps what they leave behind."""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from flowgen.cache.predictor import LastResidual
from flowgen.engine.attention import Kernels
from flowgen.kv.store import KVStore, Shape
from flowgen.models.skyreels.layer import TextKeys
from flowgen.models.skyreels.planner import Pass
from flowgen.models.skyreels.rotary import rotary_table
from flowgen.models.skyreels.schedule import Window
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.timetable import TimeTable
from flowgen.models.skyreels.transformer import Transformer


@dataclass(frozen=True)
class Video:
    """What all windows of one video share."""

    settings: SkyReelsSettings
    transformer: Transformer
    kernels: Kernels
    times: TimeTable
    text: list[TextKeys]


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin) if span else slice(0, 0)


class Denoiser:
    """A token's hidden state is always its embedding plus its last computed residual."""

    def __init__(self, video: Video, window: Window) -> None:
        self.video = video
        settings, config = video.settings, video.transformer.config
        weight = video.transformer.patch_embedding.weight
        shape = (window.frames, settings.frame_tokens, config.dim)
        self.rotation = rotary_table(window.frames, *settings.grid, config.head_dim)
        self.rotation = self.rotation.to(weight.device)
        self.embedded = weight.new_zeros(1, *shape)
        self.predictor = LastResidual(settings.branches, *shape, weight.device)
        self.store = None
        if settings.causal:
            heads = (config.layers, settings.branches, config.heads, config.head_dim)
            stored = Shape(*heads, window.block, settings.frame_tokens)
            chunks = window.capacity(settings.kv.budget)
            self.store = KVStore(stored, chunks, weight.dtype, weight.device)

    def embed(self, latents: Tensor, frames: range) -> None:
        """Start an iteration on these active frames of the window's latents `[16, F, h, w]`."""
        span = as_slice(frames)
        self.embedded[:, span] = self.video.transformer.embed(latents[None, :, span])

    def run(self, job: Pass, latents: Tensor) -> None:
        video, frame_tokens = self.video, self.video.settings.frame_tokens
        frames, branches = as_slice(job.frames), as_slice(job.branches)
        outputs, keep = as_slice(job.outputs), as_slice(job.outputs, job.frames.start)
        if job.active:
            x = self.embedded[:, frames]
        else:
            x = video.transformer.embed(latents[None, :, frames])
            self.embedded[:, outputs] = x[:, keep]

        rotation = self.rotation[frames]
        start, stop = (
            (frame - job.evicted) * frame_tokens for frame in (frames.start, frames.stop)
        )
        rows: slice | Tensor = slice(start, stop)
        if job.tokens is not None:  # they pass as one frame, each with its own position
            x = x.flatten(1, 2)[:, None, job.tokens]
            rotation = rotation.flatten(0, 1)[None, job.tokens]
            rows, keep = start + job.tokens, slice(None)

        text = [
            TextKeys(keys[branches], values[branches], bias) for keys, values, bias in video.text
        ]
        with video.kernels.use(varying_shape=job.tokens is not None):
            hidden = video.transformer(
                x if job.shared else x.expand(len(job.branches), -1, -1, -1),
                video.times.modulation(job.timesteps),
                rotation,
                text,
                partial(self._attend, job, rows, stop),
                keep,
            )
        if job.outputs:
            self.predictor.record(branches, outputs, job.tokens, hidden.float() - x[:, keep])

    def hidden(self, frames: range, branches: slice = slice(None)) -> Tensor:
        """The last layer's output `[B, F, S, D]`, computed or predicted, in float32."""
        span = as_slice(frames)
        return self.embedded[:, span] + self.predictor.predict(branches, span)

    def _attend(
        self,
        job: Pass,
        rows: slice | Tensor,
        visible: int,
        layer: int,
        queries: Tensor | None,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor | None:
        """A chunk may see all of itself and its history, so no mask is needed."""
        if self.store is not None:
            settings, branches = self.video.settings, as_slice(job.branches)
            if job.eviction and queries is not None:
                count = settings.kv.queries(queries.shape[2], settings.frame_tokens)
                judges = queries[:, :, -count:, None]
                self.store.compress(layer, job.eviction, judges, settings.kv, settings.branches)
            self.store.write(layer, branches, rows, keys, values)
            distinct = slice(branches.start, branches.start + len(keys))
            keys, values = self.store.read(layer, distinct, slice(visible))
        return None if queries is None else F.scaled_dot_product_attention(queries, keys, values)
