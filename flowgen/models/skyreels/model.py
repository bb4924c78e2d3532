"""A loaded SkyReels model: from a prompt to frames, one window after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.models.contract import NOTHING, Given, Segment
from flowgen.models.geometry import LATENT_CHANNELS, SPACE_STRIDE
from flowgen.models.pixels import to_frames, to_pixels
from flowgen.models.skyreels.checkpoint import Checkpoint
from flowgen.models.skyreels.cost import Cost
from flowgen.models.skyreels.denoiser import Video
from flowgen.models.skyreels.forecast import forecast
from flowgen.models.skyreels.loading import load_transformer
from flowgen.models.skyreels.names import text_encoder_name
from flowgen.models.skyreels.sampler import WindowSampler
from flowgen.models.skyreels.schedule import Window, latent_frames, plan_windows
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.timetable import TimeTable
from flowgen.models.skyreels.tokenizer import Tokenizer
from flowgen.models.skyreels.transformer import Transformer
from flowgen.models.skyreels.vae import Vae
from flowgen.models.tensor_files import TensorFiles
from flowgen.models.text_encoder import TextEncoder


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

    def window(
        self, number: int, window: Window, prefix: Tensor | None, end: Tensor | None = None
    ) -> Tensor:
        """The window's clean latents. Its KV store is freed on return, for the decoder's use."""
        frames = window.frames - window.suffix
        latents = self.draw(frames)
        if window.suffix and end is not None:
            latents = torch.cat([latents, end], dim=1)
        if prefix is not None:
            given = window.prefix * window.block
            latents[:, :given] = prefix[:, :given]
        sampler = WindowSampler(self.video, window, latents)
        if store := sampler.denoiser.store:
            self.run.kv_bytes = max(self.run.kv_bytes, store.nbytes)
        for iteration, passes in sampler.run(self.draw, self.run.steering(number)):
            self.run.record(number, self.cost.entry(window, iteration, passes))
        if window.prefix_noise and isinstance(self.run.noise_of, SkyReelsSettings):
            # Later windows' noise follows these draws, of which fewer steps make fewer.
            for _ in range(plan_windows(self.run.noise_of)[number].iterations - window.iterations):
                self.draw(window.prefix * window.block)
        return latents[:, :frames]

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
        files = TensorFiles(
            checkpoint.text_encoder, text_encoder_name if checkpoint.original else str
        )
        encoder = TextEncoder("umt5", files, device, dtype)
        encoder.check(tokenizer.backend.get_vocab_size(), checkpoint.config.text_dim)
        vae = Vae(checkpoint.vae, checkpoint.vae_config, device, dtype)
        return cls(tokenizer, encoder, vae, load_transformer(checkpoint, device, dtype))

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

        with run.stage("decode"):
            image, end, tail = (to_pixels(frames, run.device) for frames in given)
            prefix, end = (None if p is None else self.vae.encode(p) for p in (image, end))

        overlap, wanted = settings.sampler.overlap_history, settings.frames
        for number, window in enumerate(plan_windows(settings)):
            if tail is not None:
                with run.stage("decode"):
                    # The overlap goes through pixels: a window's first latent is one frame.
                    prefix = self.vae.encode(tail)
            with run.stage("denoise"):
                latents = sampling.window(number, window, prefix, end)
            with run.stage("decode"):
                skipped = 0 if tail is None else overlap
                pixels = self.vae.decode(latents)[:, skipped:]
                frames = to_frames(pixels[:, :wanted])
                recent = [pixels[:, -overlap:]] if tail is None else [tail, pixels[:, -overlap:]]
                tail = torch.cat(recent, dim=1)[:, -overlap:]
                del pixels, recent
            wanted -= len(frames)
            sources = (latent_frames(skipped + n + 1) - 1 for n in range(len(frames)))
            places = [divmod(frame, window.block) for frame in sources]
            yield Segment(latents.cpu(), frames, number, places)
