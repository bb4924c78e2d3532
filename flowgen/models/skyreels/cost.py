"""The transformer's matrix products, at two FLOPs per multiply-add."""

from dataclasses import dataclass

from flowgen.cache.policy import Iteration
from flowgen.engine.ledger import Entry, TokenPass
from flowgen.models.geometry import PATCH_VALUES
from flowgen.models.skyreels.config import TransformerConfig
from flowgen.models.skyreels.planner import Pass
from flowgen.models.skyreels.schedule import Window, distinct_timesteps
from flowgen.models.skyreels.settings import SkyReelsSettings


@dataclass(frozen=True)
class Cost:
    config: TransformerConfig
    settings: SkyReelsSettings
    text_rows: int  # the text keys that cross-attention reads

    def setup(self) -> int:
        """What a video computes once: its text keys and values, and each timestep's modulation."""
        config, dim = self.config, self.config.dim
        time = len(distinct_timesteps(self.settings)) * 2 * dim * (config.freq_dim + 7 * dim)
        fps = 14 * dim * dim if config.fps_branch else 0
        texts = self.settings.branches * (1 + len(self.settings.prompt_at))
        return texts * self._text(self.text_rows) + time + fps

    def entry(self, window: Window, iteration: Iteration, passes: list[Pass]) -> Entry:
        """One iteration: its passes, and the embedding and head of its active chunks."""
        frame_tokens, branches = self.settings.frame_tokens, self.settings.branches
        chunk_tokens = window.block * frame_tokens
        shares = dict.fromkeys(iteration.steps, 0.0)
        prices, costs = dict.fromkeys(shares, 0), list(map(self._pass, passes))
        for job, flops in zip(passes, costs, strict=True):
            if job.active:
                prices[job.frames.start // window.block] += flops
            share = 1 if job.tokens is None else len(job.tokens) / chunk_tokens
            for frame in job.frames[:: window.block]:
                if (chunk := frame // window.block) in shares:
                    shares[chunk] += share * len(job.branches) / branches
        ends, head = len(shares) * chunk_tokens * self._patch, branches * chunk_tokens * self._patch
        heads = 0
        for chunk, share in shares.items():
            if not self.settings.cache.predicts:
                ends += head
            elif share:  # a predicted velocity needs no head
                prices[chunk] += head
                heads += head
        once = sum(flops for job, flops in zip(passes, costs, strict=True) if job.once)
        partial = [
            TokenPass(job.frames.start // window.block, job.tokens, chunk_tokens, 1 / branches)
            for job in passes
            if job.tokens is not None
        ]
        return Entry(ends + heads + sum(costs), shares, prices, ends + once, partial)

    def paper_baseline(self, window: Window) -> int:
        """Every chunk and the text in every iteration, with only unmasked pairs counted."""
        config, tokens = self.config, window.block * self.settings.frame_tokens
        total = self._text(config.text_len)
        for chunk in range(window.chunks):
            keys = tokens * (chunk + 1 if self.settings.causal else window.chunks)
            layer = sum(self._layer(tokens, tokens, keys, config.text_len))
            total += config.layers * layer + 2 * tokens * self._patch
        return window.iterations * self.settings.branches * total

    def _pass(self, job: Pass) -> int:
        frame_tokens, layers = self.settings.frame_tokens, self.config.layers
        tokens, outputs = len(job.frames) * frame_tokens, len(job.outputs) * frame_tokens
        if job.tokens is not None:
            tokens = outputs = len(job.tokens)
        keys = (job.frames.stop - job.evicted) * frame_tokens
        inner = self._layer(tokens, tokens, keys, self.text_rows)
        last = self._layer(tokens, outputs, keys, self.text_rows)
        total = len(job.branches) * ((layers - 1) * sum(inner) + sum(last))
        if job.shared:
            total -= (len(job.branches) - 1) * (inner if layers > 1 else last)[0]
        if job.eviction:  # always in a pass of one whole chunk
            pairs = self.settings.kv.queries(tokens, frame_tokens) * job.eviction.finished * tokens
            total += 2 * pairs * self.config.dim * layers * self.settings.branches
        return total if job.active else total + tokens * self._patch

    def _layer(self, tokens: int, outputs: int, keys: int, text_rows: int) -> tuple[int, int]:
        """A layer's cost up to where it first reads the text, and from there on."""
        dim = self.config.dim
        before = 4 * tokens * dim * dim + outputs * dim * (6 * dim + 4 * keys)
        return before, outputs * dim * (2 * dim + 4 * text_rows + 4 * self.config.ffn_dim)

    def _text(self, rows: int) -> int:
        config = self.config
        return 2 * rows * config.dim * (config.text_dim + (1 + 2 * config.layers) * config.dim)

    @property
    def _patch(self) -> int:
        """One token through the embedding, or through the head."""
        return 2 * PATCH_VALUES * self.config.dim
