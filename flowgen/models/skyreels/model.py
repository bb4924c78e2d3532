"""A loaded SkyReels model: from a prompt to frames, one window after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.errors import InputError
from flowgen.models.contract import Segment
from flowgen.models.skyreels.checkpoint import Checkpoint
from flowgen.models.skyreels.config import LATENT_CHANNELS, SPACE_STRIDE
from flowgen.models.skyreels.cost import Cost
from flowgen.models.skyreels.denoiser import Video
from flowgen.models.skyreels.forecast import forecast
from flowgen.models.skyreels.loading import load_transformer
from flowgen.models.skyreels.sampler import WindowSampler
from flowgen.models.skyreels.schedule import Window, plan_windows
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.text_encoder import TextEncoder
from flowgen.models.skyreels.timetable import TimeTable
from flowgen.models.skyreels.tokenizer import Tokenizer
from flowgen.models.skyreels.transformer import Transformer
from flowgen.models.skyreels.vae import Vae, to_frames


class Sampling:
    """The transformer's share of one video: its noise, its conditioning and its account."""

    def __init__(
        self, transformer: Transformer, settings: SkyReelsSettings, prompts: list[Tensor], run: Run
    ) -> None:
        times, text = TimeTable(transformer, settings), transformer.text(prompts)
        self.video = Video(settings, transformer, run.kernels, times, text)
        self.cost = Cost(transformer.config, settings, text[0].keys.shape[2])
        self.run = run
        self.generator = torch.Generator("cpu").manual_seed(settings.seed)
        run.begin(forecast(self.cost, times), self.cost.setup())

    def window(self, number: int, window: Window, prefix: Tensor | None) -> Tensor:
        """The window's clean latents. Its KV store is freed on return, for the decoder's use."""
        latents = self.draw(window.frames)
        if prefix is not None:
            given = window.prefix * window.block
            latents[:, :given] = prefix[:, :given]
        sampler = WindowSampler(self.video, window, latents)
        if store := sampler.denoiser.store:
            self.run.kv_bytes = max(self.run.kv_bytes, store.nbytes)
        for iteration, passes in sampler.run(self.draw):
            self.run.record(number, self.cost.entry(window, iteration, passes))
        return latents

    def draw(self, frames: int) -> Tensor:
        """One call on the CPU for each draw, so that a seed means the same on every device."""
        settings = self.video.settings
        size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
        noise = torch.randn(LATENT_CHANNELS, frames, *size, generator=self.generator)
        return noise.to(self.run.device)


@dataclass(frozen=True)
class SkyReels:
    tokenizer: Tokenizer
    text_encoder: TextEncoder
    vae: Vae
    transformer: Transformer

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> "SkyReels":
        """The small parts come first, so that a fault in them shows before the long read."""
        tokenizer = Tokenizer(checkpoint.tokenizer, checkpoint.config.text_len)
        encoder = TextEncoder(checkpoint.text_encoder, checkpoint.original, device, dtype)
        words, width = encoder.config.vocab_size, encoder.config.d_model
        if width != checkpoint.config.text_dim or words < tokenizer.backend.get_vocab_size():
            raise InputError(
                f"{encoder.files.place} has {words} embeddings of width {width}, but the tokenizer "
                f"has {tokenizer.backend.get_vocab_size()} and the transformer reads width "
                f"{checkpoint.config.text_dim}. Take all parts from one checkpoint."
            )
        vae = Vae(checkpoint.vae, checkpoint.vae_config, device, dtype)
        return cls(tokenizer, encoder, vae, load_transformer(checkpoint, device, dtype))

    def encode(self, texts: Iterable[str]) -> list[Tensor]:
        """`[tokens, text_dim]` for each text."""
        return self.text_encoder.encode([self.tokenizer.ids(text) for text in texts])

    @torch.inference_mode()
    def generate(self, settings: SkyReelsSettings, run: Run) -> Iterator[Segment]:
        with run.stage("text"):
            run.warn(self.tokenizer.check(settings.texts))
            prompts = self.encode(settings.texts.values())
        with run.stage("denoise"):
            sampling = Sampling(self.transformer, settings, prompts, run)

        overlap, wanted = settings.sampler.overlap_history, settings.frames
        windows, prefix = plan_windows(settings), None
        for number, window in enumerate(windows):
            with run.stage("denoise"):
                latents = sampling.window(number, window, prefix)
            with run.stage("decode"):
                pixels = self.vae.decode(latents)
                frames = to_frames(pixels[:, overlap if number else 0 :][:, :wanted])
                if number + 1 < len(windows):
                    # The overlap goes through pixels: a window's first latent is one frame.
                    prefix = self.vae.encode(pixels[:, -overlap:])
                del pixels
            wanted -= len(frames)
            yield Segment(latents.cpu(), frames)
