"""Runs passes of one window through the transformer, and keeps what they leave behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from flowgen.cache.predictor import LastResidual
from flowgen.engine.run import Run
from flowgen.kv.store import Access, Shape
from flowgen.models.skyreels.layer import Text, TextKeys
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
    run: Run
    times: TimeTable
    texts: dict[int, list[TextKeys]]  # by span of time, those that the current window reads


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin) if span else slice(0, 0)


class Denoiser:
    """A token's hidden state is always its embedding plus its last computed residual.

    `spans` says which prompt each chunk reads, if not the first.
    """

    def __init__(self, video: Video, window: Window, spans: Sequence[int] = ()) -> None:
        self.video = video
        self.spans = [span for span in spans or [0] * window.chunks for _ in range(window.block)]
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
            self.store = video.run.store(settings, stored, window.capacity(settings.kv.budget))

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
        access = Access(branches, slice(0, (frames.stop - job.evicted) * frame_tokens), job.tokens)
        if job.tokens is not None:  # they pass as one frame, each with its own position
            x = x.flatten(1, 2)[:, None, job.tokens]
            rotation = rotation.flatten(0, 1)[None, job.tokens]
            keep = slice(None)

        hidden = video.transformer(
            x if job.shared else x.expand(len(job.branches), -1, -1, -1),
            video.times.modulation(job.timesteps),
            rotation,
            self._text(self.spans[frames], branches),
            partial(self._attend, job, access),
            keep,
            video.run.execution,
        )
        if job.outputs:
            self.predictor.record(branches, outputs, job.tokens, hidden.float() - x[:, keep])

    def hidden(self, frames: range, branches: slice = slice(None)) -> Tensor:
        """The last layer's output `[B, F, S, D]`, computed or predicted, in float32."""
        span = as_slice(frames)
        return self.embedded[:, span] + self.predictor.predict(branches, span)

    def _text(self, spans: list[int], branches: slice) -> Sequence[Text]:
        own = {
            span: [
                TextKeys(k[branches], v[branches], bias) for k, v, bias in self.video.texts[span]
            ]
            for span in set(spans)
        }
        if len(own) == 1:
            return own[spans[0]]
        return [list(frames) for frames in zip(*(own[span] for span in spans), strict=True)]

    def _attend(
        self,
        job: Pass,
        access: Access,
        layer: int,
        queries: Tensor | None,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor | None:
        """A chunk may see all of itself and its history, so no mask is needed."""
        if self.store is not None:
            settings = self.video.settings
            if job.eviction and queries is not None:
                count = settings.kv.queries(queries.shape[2], settings.frame_tokens)
                judges = queries[:, :, -count:, None]
                with self.video.run.compression:
                    self.store.compress(layer, job.eviction, judges, settings.kv, settings.branches)
            self.store.write(layer, access, keys, values)
            if queries is not None:
                keys, values = self.store.read(layer, access, keys, values)
        if queries is None:
            return None
        return self.video.run.kernels.attend(queries, keys, values, job.tokens is not None)
