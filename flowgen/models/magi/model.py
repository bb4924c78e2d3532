"""A loaded MAGI model: from a prompt to frames, one chunk after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.models.contract import NOTHING, Given, Segment
from flowgen.models.geometry import LATENT_CHANNELS, SPACE_STRIDE, TIME_STRIDE
from flowgen.models.magi.checkpoint import Checkpoint
from flowgen.models.magi.conditioning import Conditioning
from flowgen.models.magi.config import CHUNK
from flowgen.models.magi.cost import Cost
from flowgen.models.magi.denoiser import Denoiser
from flowgen.models.magi.loading import load_special_tokens, load_transformer
from flowgen.models.magi.noise import Noise
from flowgen.models.magi.sampler import Sampler
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.settings import MagiSettings
from flowgen.models.magi.tokenizer import Tokenizer
from flowgen.models.magi.transformer import Transformer
from flowgen.models.magi.vae import Vae
from flowgen.models.pixels import to_frames, to_pixels
from flowgen.models.tensor_files import TensorFiles
from flowgen.models.text_encoder import TextEncoder


@dataclass(frozen=True)
class Magi:
    tokenizer: Tokenizer
    text_encoder: TextEncoder
    special: Tensor
    vae: Vae
    transformer: Transformer

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, offloaded: int
    ) -> "Magi":
        """The small parts come first, so that a fault in them shows before the long read."""
        assert checkpoint.special_tokens is not None, "call Card.completed first"
        config = checkpoint.config
        tokenizer = Tokenizer(checkpoint.tokenizer, config.text_len)
        special = load_special_tokens(checkpoint.special_tokens, config.text_dim).to(device)
        # A whole T5 also has a decoder. The encoder is float32 in any case, as in the reference.
        files = TensorFiles(
            checkpoint.text_encoder, lambda n: None if n.startswith(("decoder.", "lm_head.")) else n
        )
        encoder = TextEncoder("t5", files, device, torch.float32)
        encoder.check(len(tokenizer.backend), config.text_dim)
        files = TensorFiles(checkpoint.vae)
        vae = Vae(files, checkpoint.vae_config, checkpoint.scale_factor, device, dtype)
        transformer = load_transformer(checkpoint, device, dtype, offloaded)
        return cls(tokenizer, encoder, special, vae, transformer)

    @property
    def blocks(self) -> torch.nn.Module:
        return self.transformer.blocks

    def encode(self, prompts: Iterable[str]) -> list[Tensor]:
        """`[tokens, text_dim]` for each."""
        return self.text_encoder.encode([self.tokenizer.ids(prompt) for prompt in prompts])

    @torch.inference_mode()
    def generate(
        self, settings: MagiSettings, run: Run, given: Given = NOTHING
    ) -> Iterator[Segment]:
        with run.stage("text"):
            run.warn(self.tokenizer.check(settings))
            prompts = self.encode(settings.prompts.values())
        prefix = None
        start = to_pixels(given.image if given.video is None else given.video, run.device)
        if start is not None:
            with run.stage("decode"):
                prefix = self.vae.encode(start)
        del start

        chunks, wanted = self.sample(settings, run, prompts, prefix), settings.frames
        position = Schedule(settings).hidden  # in latent frames
        while wanted:
            latents = next(chunks)
            with run.stage("decode"):
                frames = to_frames(self.vae.decode(latents)[:, :wanted])
            wanted -= len(frames)
            places = [divmod(position + n // TIME_STRIDE, CHUNK) for n in range(len(frames))]
            position += latents.shape[1]
            yield Segment(latents.cpu(), frames, 0, places)

    def sample(
        self, settings: MagiSettings, run: Run, prompts: list[Tensor], prefix: Tensor | None = None
    ) -> Iterator[Tensor]:
        """The transformer's share of a video: each chunk's latents as it is finished."""
        with run.stage("denoise"):
            schedule = Schedule(settings)
            cost = Cost(self.transformer.config, schedule, list(map(len, prompts)))
            run.begin(cost.forecast(), cost.setup())
            policy = run.steering(0)  # as planned from the start, also when resuming
            saved, state = run.resume()
        yield from (read() for read in saved)

        with run.stage("denoise"):
            size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
            if prefix is None:
                prefix = torch.empty(LATENT_CHANNELS, 0, *size, device=run.device)
            conditioning = Conditioning(self.transformer, schedule, prompts, self.special)
            denoiser = Denoiser(self.transformer, schedule, conditioning, run)
            noise = Noise(settings.seed, schedule.chunks, size)
            sampler = Sampler(schedule, denoiser, noise, prefix, policy)
            if state:
                sampler.restore(state)
            del state
        turns = sampler.run()
        for left in reversed(range(schedule.chunks - schedule.first - len(saved))):
            with run.stage("denoise"):
                finished = None
                while finished is None:
                    iteration, work, finished = next(turns)
                    run.record(0, cost.entry(iteration, work))
            run.save(finished, sampler.state if left else dict, large=left > 0)
            yield finished
