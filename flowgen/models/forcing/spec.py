"""What is known of a model of the Self-Forcing family before it loads: files, limits and costs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self

from flowgen.config.parts import Parts
from flowgen.errors import InputError
from flowgen.io.hub import Repository
from flowgen.io.inputs import InputFrames
from flowgen.models.base import trimming_warning
from flowgen.models.forcing.schedule import ForcingPlan, ForcingSettings
from flowgen.models.network import Decode, Model
from flowgen.models.resources import Footprint, Workload
from flowgen.models.runner import RunContext
from flowgen.models.toy import check_toy
from flowgen.models.wan import cost
from flowgen.models.wan.checkpoint import Checkpoint, with_other_parts
from flowgen.models.wan.config import PLAIN, TransformerConfig, latent_frames, pixel_frames
from flowgen.models.wan.fine_tunes import BASE, FineTune
from flowgen.models.wan.spec import WanSpec

if TYPE_CHECKING:
    import torch

    from flowgen.models.wan.vae import Vae

LAST_POSITION = 1023  # of the RoPE table that the models were trained with
OPEN_SECONDS = 600  # of a steered video with relative positions, unless it is given a length


@dataclass(frozen=True, kw_only=True)
class ForcingSpec(WanSpec[ForcingSettings]):
    settings_type = ForcingSettings
    cache_choices: ClassVar = {"nearly_clean": ("keep",)}
    image_frames = 1
    layout_keys = ("sampler.num_frame_per_block", "sampler.prefix_frames")
    begins_like_shorter = True
    no_step_cache = (
        "A model of the Self-Forcing family takes no step cache, and so no --speedup or --draft. "
        "Its few steps lie far apart, with fresh noise between them, so none can stand in for "
        "another. Use --policy none. For more speed, use --kv-budget or causal-forcing-2step."
    )

    files: FineTune
    base: str | Path = BASE  # where its VAE and text encoder come from
    published: TransformerConfig = PLAIN
    trained_frames: int | None = 81  # None if it was trained on a rolling cache

    @property
    def hub_files(self) -> tuple[str, ...]:
        return self.files.names

    def shared_repository(self) -> Repository | None:
        def with_folder(folder: Path) -> "ForcingSpec":
            return self.with_checkpoint(with_other_parts(self.checkpoint, folder))

        wanted = self.checkpoint.missing_others
        return Repository(self.name, self.base, None, wanted, with_folder) if wanted else None

    def open_parts(self, parts: Parts) -> Checkpoint:
        return self.files.open_parts(parts, self.name)

    def with_weights(self, folder: Path) -> Self:
        given = Checkpoint() if self.complete else self.checkpoint
        return self.with_checkpoint(self.files.complete(given, folder, self.name))

    def default_settings(self, given: Mapping[str, Any], per_chunk: bool) -> dict[str, Any]:
        """Leave room for a clip within the trained length."""
        return {"frames": 72} if "video" in given and self.trained_frames else {}

    def open_length(self, settings: ForcingSettings) -> int:
        latents = LAST_POSITION
        if settings.sampler.positions == "relative":
            latents = latent_frames(OPEN_SECONDS * self.defaults["fps"])
        return pixel_frames(latents - latents % settings.block) - settings.hidden_frames

    def check(self, settings: ForcingSettings) -> list[str]:
        self._refuse_clashes(settings)
        warnings, made = self.file_warnings, settings.chunk_frames[-1].stop
        if made != settings.frames:
            warnings.append(trimming_warning(made, settings.frames))
        if self.trained_frames and settings.hidden_frames + made > self.trained_frames:
            warnings.append(
                f"{self.name} was trained on {self.trained_frames} frames, and is reported to "
                "drift beyond them. --model longlive suits a longer video better."
            )
        if settings.steps != self.defaults["steps"]:
            warnings.append(f"{self.name} was distilled for {self.defaults['steps']} steps.")
        return warnings + (check_toy(settings) if isinstance(self.source, Path) else [])

    def _refuse_clashes(self, settings: ForcingSettings) -> None:
        sampler, block = settings.sampler, settings.block
        if settings.end_image:
            raise InputError(f"{self.name} cannot end on a picture. Use --model skyreels.")
        if settings.image and block > 1:
            raise InputError(
                f"A picture is one latent frame, and a chunk of {self.name} has {block}. Use "
                "--model causal-forcing-framewise or causal-forcing-2step."
            )
        lengths = [pixel_frames(block * chunks) for chunks in (1, 2, 3)]
        if settings.video and (sampler.prefix_frames - lengths[0]) % (lengths[1] - lengths[0]):
            listed = ", ".join(map(str, lengths))
            raise InputError(f"sampler.prefix_frames must be whole chunks: {listed} and so on.")
        if settings.history < 0:
            raise InputError(
                "sampler.local_attn_size includes the sinks and a chunk, so it must be at least "
                f"{sampler.sink_size + block}."
            )
        if settings.budget and sampler.sink_size % block:
            raise InputError(f"--kv-budget needs a sampler.sink_size that {block} divides.")
        if sampler.positions == "absolute" and block * settings.sampled.stop > LAST_POSITION:
            longest = self.open_length(settings)
            raise InputError(
                f"Absolute positions end after {longest:,} frames ({longest // settings.fps:g} s). "
                "For a longer video, add --set sampler.positions=relative."
            )

    def unused(self, settings: ForcingSettings) -> Iterator[tuple[str, str]]:
        for key in ("negative", "guidance", "cache.finished_kv"):
            yield key, "on this family, which is distilled to run without guidance or a cache"
        yield "engine.decode_tile", "on this family, which decodes whole frames"
        if not settings.budget or settings.sampled.stop <= settings.budget + 1:
            yield "kv.budget", "on a history that never outgrows it"
        if not settings.video:
            yield "sampler.prefix_frames", "without --video"

    def chunk_frames(self, settings: ForcingSettings) -> list[range]:
        return settings.chunk_frames

    def kv_cache_frames(self, settings: ForcingSettings) -> int:
        return settings.sampler.sink_size + settings.block * settings.cached_chunks

    def footprint(self, settings: ForcingSettings, itemsize: int, decode_tile: int) -> Footprint:
        sampler = settings.sampler
        return cost.rolling_footprint(
            self.config,
            self.vae_config,
            settings,
            itemsize,
            block=settings.block,
            cached=self.kv_cache_frames(settings),
            moved_sinks=sampler.sink_size if sampler.positions == "relative" else 0,
            budget=settings.budget,
        )

    def workload(self, settings: ForcingSettings, itemsize: int) -> Workload:
        tokens, cached = settings.block * settings.frame_tokens, self.kv_cache_frames(settings)
        seen = fmean(min(settings.block * (chunk + 1), cached) for chunk in settings.sampled)
        frames, texts = settings.hidden_frames + settings.frames, settings.prompts.values()
        return Workload(
            pass_tokens=tokens,
            pass_branches=1,
            seen_keys=seen * settings.frame_tokens,
            **cost.other_work(self.config, self.vae_config, settings, frames, texts, itemsize),
        )

    def plan(self, settings: ForcingSettings, dtype: "torch.dtype") -> ForcingPlan:
        config = self.config
        if not self.complete:  # a prompt's length is unknown, so take the most it can be
            return ForcingPlan(
                settings=settings, config=config, text_rows=lambda _: config.text_len
            )
        tokenizer = self.checkpoint.open_tokenizer()
        notes = tokenizer.check(settings.prompts)
        return ForcingPlan(
            settings=settings, config=config, text_rows=tokenizer.text_rows, warnings=notes
        )

    def begin_loading(
        self, device: "torch.device", dtype: "torch.dtype", offloaded: int
    ) -> tuple[Model, Callable[[], None]]:
        from flowgen.models.forcing.model import Forcing

        return Forcing.begin_loading(self.checkpoint, device, dtype, offloaded)

    def decoder(
        self, vae: "Vae", settings: ForcingSettings, run: RunContext, inputs: InputFrames
    ) -> Decode:
        from flowgen.models.wan.decoding import ChunkDecoder

        return ChunkDecoder(vae, run, settings, settings.block, inputs).stored
