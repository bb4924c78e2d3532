"""A loaded SkyReels model: from a prompt to frames, one window after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.engine.transfers import HOST
from flowgen.models.contract import NOTHING, Given, Segment
from flowgen.models.pixels import to_frames, to_pixels
from flowgen.models.skyreels.checkpoint import Checkpoint
from flowgen.models.skyreels.loading import load_text, load_transformer
from flowgen.models.skyreels.sampling import Sampling
from flowgen.models.skyreels.schedule import latent_frames, plan_windows
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.tokenizer import Tokenizer
from flowgen.models.skyreels.transformer import Transformer
from flowgen.models.skyreels.vae import Vae
from flowgen.models.text_encoder import TextEncoder


@dataclass(frozen=True)
class SkyReels:
    tokenizer: Tokenizer
    text_encoder: TextEncoder
    vae: Vae
    transformer: Transformer

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, offloaded: int
    ) -> "SkyReels":
        """The small parts come first, so that a fault in them shows before the long read."""
        tokenizer, encoder = load_text(checkpoint, device, dtype)
        vae = Vae(checkpoint.vae, checkpoint.vae_config, device, dtype)
        transformer = load_transformer(checkpoint, device, dtype, offloaded=offloaded)
        return cls(tokenizer, encoder, vae, transformer)

    @property
    def blocks(self) -> torch.nn.Module:
        return self.transformer.blocks

    def encode(self, texts: Iterable[str]) -> list[Tensor]:
        """`[tokens, text_dim]` for each text."""
        return self.text_encoder.encode([self.tokenizer.ids(text) for text in texts])

    @torch.inference_mode()
    def generate(
        self, settings: SkyReelsSettings, run: Run, given: Given = NOTHING
    ) -> Iterator[Segment]:
        with run.stage("text"):
            run.warn(self.tokenizer.check(settings.texts))
            prompts = self.encode(settings.texts.values())
        with run.stage("denoise"):
            sampling = Sampling(self.transformer, settings, prompts, run)
            saved, state = run.resume()
            if state is not None:
                sampling.restore(state)

        tile = run.savings.decode_tile
        with run.stage("decode"):
            image, end, tail = (to_pixels(frames, HOST) for frames in given)
            prefix, end = (None if p is None else self.vae.encode(p, tile) for p in (image, end))

        overlap, wanted = settings.sampler.overlap_history, settings.frames
        for number, window in enumerate(plan_windows(settings)):
            if number < len(saved):
                latents = saved[number]()
            else:
                if tail is not None:
                    with run.stage("decode"):
                        # The overlap goes through pixels: a window's first latent is one frame.
                        prefix = self.vae.encode(tail, tile)
                with run.stage("denoise"):
                    latents = sampling.window(number, window, prefix, end)
                run.save(latents, sampling.state)

            skipped, unsent = 0 if tail is None else overlap, latents.cpu()
            recent, decoded = [], self.vae.stream(latents, tile)
            for index in range(latents.shape[1]):
                with run.stage("decode"):
                    pixels = next(decoded)
                    if index >= latents.shape[1] - latent_frames(overlap):
                        recent.append(pixels.cpu())
                    frames = to_frames(pixels[:, skipped:][:, :wanted])
                    skipped, wanted = max(skipped - pixels.shape[1], 0), wanted - len(frames)
                if len(frames):
                    yield Segment(
                        unsent, frames, number, [divmod(index, window.block)] * len(frames)
                    )
                    unsent = unsent[:, :0]
                if not wanted:
                    return
            tail = torch.cat(recent, dim=1)[:, -overlap:]
            del decoded, pixels, recent  # the decoder's history makes room for the next window
