"""Runs passes through the transformer, and keeps the keys and values that they leave."""

from functools import lru_cache, partial

from torch import Tensor

from flowgen.engine.run import Run
from flowgen.kv.settings import Eviction
from flowgen.kv.store import Access, Shape
from flowgen.models.magi.conditioning import Conditioning
from flowgen.models.magi.config import CHUNK
from flowgen.models.magi.planner import Pass, Share
from flowgen.models.magi.rotary import rotary_table
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.transformer import Transformer


class Denoiser:
    def __init__(
        self,
        transformer: Transformer,
        schedule: Schedule,
        conditioning: Conditioning,
        run: Run,
    ) -> None:
        self.transformer, self.conditioning, self.kernels = transformer, conditioning, run.kernels
        self.execution, self.compression = run.execution, run.compression
        self.settings = settings = schedule.settings
        config = transformer.config
        heads = (config.layers, settings.branches, config.kv_heads, config.head_dim)
        shape = Shape(*heads, CHUNK, settings.frame_tokens)
        self.store = run.store(settings, shape, schedule.capacity)
        self.rotation = lru_cache(settings.sampler.window_size + 1)(
            lambda chunk: rotary_table(transformer.bands, chunk, *settings.grid)
        )
        self.queries: dict[int, Tensor] = {}  # by layer, only while an eviction is coming

    def embed(self, latents: Tensor) -> Tensor:
        """A chunk `[16, 6, h, w]` to float32 tokens `[1, n, D]`."""
        return self.transformer.embed(latents[None])

    def run(self, job: Pass, x: Tensor) -> Tensor | None:
        """The velocity of the pass's tokens, `[tokens, 64]`, if it has a weight."""
        rotation = self.rotation(job.chunk)
        if job.tokens is not None:
            x, rotation = x[:, job.tokens], rotation[:, job.tokens]
        gates, text = self.conditioning.gates(job), self.conditioning.text(job)
        attend = partial(self._attend, job)
        x = self.transformer(x, gates, rotation, text, attend, job.keys_only, self.execution)
        return self.transformer.velocity(x)[0] if job.weight else None

    def rearrange(self, change: Eviction | Share) -> None:
        store, size = self.store, self.store.chunk_tokens
        if isinstance(change, Share):
            store.share(slice(change.slot * size, (change.slot + 1) * size))
        elif self.settings.kv.budget is None:
            store.forget(change)
        else:
            with self.compression:
                for layer in range(len(store.layers)):
                    judges = self.queries.pop(layer)
                    store.compress(layer, change, judges, self.settings.kv, branches=1)

    def _attend(
        self,
        job: Pass,
        layer: int,
        queries: Tensor | None,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor | None:
        size = self.store.chunk_tokens
        if job.branch is not None:
            seen = slice(job.slots.start * size, job.slots.stop * size)
            access = Access(slice(job.branch, job.branch + 1), seen, job.tokens)
            self.store.write(layer, access, keys, values)
            if queries is not None:
                keys, values = self.store.read(layer, access, keys, values)
        if queries is None:
            return None
        if job.keeps_queries:
            count = self.settings.kv.queries(size, self.settings.frame_tokens)
            kept = queries.unflatten(2, (size, -1))[:, :, -count:]
            self.queries[layer] = kept if count == size else kept.clone()  # a view holds them all
        return self.kernels.attend(queries, keys, values, job.tokens is not None)
