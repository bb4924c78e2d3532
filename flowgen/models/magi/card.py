"""The MAGI-1 models, and what is known of them before they load."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from flowgen.engine.memory import Footprint, Savings
from flowgen.models.contract import Card, Forecast, Model, Need
from flowgen.models.geometry import TIME_STRIDE
from flowgen.models.magi import checks
from flowgen.models.magi.checkpoint import T5, Checkpoint, open_checkpoint, weights_folder
from flowgen.models.magi.config import (
    CHUNK,
    LARGE,
    MINI,
    MINI_WEIGHTS,
    SCALE_FRAME,
    SMALL,
    TransformerConfig,
)
from flowgen.models.magi.cost import Cost
from flowgen.models.magi.footprint import footprint
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.settings import MagiSettings
from flowgen.models.magi.special_tokens import fetch_special_tokens
from flowgen.models.magi.vae_config import PUBLISHED_VAE
from flowgen.models.toy import check_toy

if TYPE_CHECKING:
    import torch

PRESETS = {SMALL: "magi", LARGE: "magi-24b", MINI: "magi-mini"}
# Commits of the repository from which other projects download these variants.
REVISIONS = {
    "4.5B_distill": "ca8bdfb28b1d88a29ec2a3ea423029f801a891bd",
    "24B_distill": "cd0a46589f3279a3c5c579f5f3c693a6ad36d0d4",
}


@dataclass(frozen=True, kw_only=True)
class MagiCard(Card[MagiSettings]):
    settings_type = MagiSettings
    cache_choices: ClassVar = {
        "signal": ("embedding", "latent"),
        "residual": ("increment", "velocity"),
        "motion_source": ("latent",),
    }
    image_frames = TIME_STRIDE  # the VAE takes it as a still of that length
    scale_frame = SCALE_FRAME

    published: TransformerConfig
    variant: str  # its folder on the hub
    checkpoint: Checkpoint | None = None

    @property
    def config(self) -> TransformerConfig:
        return self.checkpoint.config if self.checkpoint else self.published

    @property
    def presets(self) -> str:
        folder = PRESETS.get(self.config, PRESETS[self.published])
        if self.defaults["distilled"]:
            return folder
        return "magi-24b-base" if folder == "magi-24b" else "magi-base"

    @property
    def hub_files(self) -> tuple[str, ...]:
        """Of over 170 GB. A wider pattern would also match a stray T5 shard in a subfolder."""
        weights = weights_folder(self.variant.endswith("distill"))
        return (
            f"ckpt/magi/{self.variant}/{weights}/model*.safetensors",
            f"ckpt/t5/{T5}/pytorch_model-*.bin",
            f"ckpt/t5/{T5}/spiece.model",
            "ckpt/vae/config.json",
            "ckpt/vae/diffusion_pytorch_model.safetensors",
        )

    @property
    def weight_files(self) -> list[Path]:
        found = self.checkpoint
        return [*found.transformer.paths, *found.text_encoder, *found.vae] if found else []

    def with_weights(self, folder: Path) -> Self:
        checkpoint = open_checkpoint(folder, self.variant)
        defaults = {**self.defaults, **checkpoint.defaults, "distilled": checkpoint.distilled}
        return replace(self, checkpoint=checkpoint, defaults=defaults)

    def completed(self) -> Self:
        if self.checkpoint is None or self.checkpoint.special_tokens:
            return self
        checkpoint = replace(self.checkpoint, special_tokens=fetch_special_tokens())
        return replace(self, checkpoint=checkpoint)

    def needs(
        self, settings: MagiSettings, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Need]:
        sampler, scales = settings.sampler, settings.sampler.text_scales
        if settings.kv.budget is not None and sampler.noise2clean_kvrange:
            if "sampler.noise2clean_kvrange" in chosen and "kv.budget" not in chosen:
                yield Need("kv.budget", None, "A bounded history")
            else:
                yield Need("sampler.noise2clean_kvrange", [], "Compression")
        if not settings.distilled and "guidance" not in chosen:
            yield Need("guidance", max(scales), "sampler.text_scales", quiet=True)
        elif not settings.distilled and settings.guidance != max(scales):
            scaled = [settings.guidance * (s / max(scales) if any(scales) else 1) for s in scales]
            yield Need("sampler.text_scales", scaled, "--guidance", quiet=True)
        if clip_length is not None and TIME_STRIDE <= clip_length < sampler.prefix_frames:
            usable = clip_length - clip_length % TIME_STRIDE
            yield Need("sampler.prefix_frames", usable, f"A clip of {clip_length} frames")

    def check(self, settings: MagiSettings) -> list[str]:
        warnings = checks.check(settings)
        size = {SMALL: "4.5B", LARGE: "24B"}.get(self.config, self.variant.partition("_")[0])
        if (held := f"{size}_{'distill' if settings.distilled else 'base'}") != self.variant:
            warnings.append(f"The checkpoint holds {held}, not {self.variant}. Following it.")
        return warnings + (check_toy(settings) if self.config == MINI else [])

    def with_steps(self, settings: MagiSettings, steps: int) -> MagiSettings | None:
        """A distilled model is told the nearest count that it knows, or it would do worse."""
        if steps % settings.sampler.step_unit:
            return None
        if settings.distilled and steps != settings.steps:
            nominal = None if steps in checks.DISTILLED_STEPS else checks.nearest_known(steps)
            settings = settings.changed("sampler.nominal_steps", nominal)
        return settings.changed("steps", steps)

    def kv_values(self, settings: MagiSettings) -> int:
        tokens = settings.branches * Schedule(settings).capacity * CHUNK * settings.frame_tokens
        return 2 * self.config.layers * tokens * self.config.kv_dim

    def footprint(
        self, settings: MagiSettings, itemsize: int, savings: Savings, on_cpu: bool
    ) -> Footprint:
        vae = self.checkpoint.vae_config if self.checkpoint else PUBLISHED_VAE
        return footprint(self.config, vae, Schedule(settings), itemsize, savings)

    def lighter(self, settings: MagiSettings) -> Iterator[tuple[str, MagiSettings]]:
        flags = []
        if not settings.sampler.noise2clean_kvrange:
            flags = ["--kv-budget 1"] if settings.kv.budget != 1 else []
            settings = settings.changed("kv.budget", 1)
            yield " ".join(flags), settings
            flags.append("--set kv.query_granularity=frame")
            settings = settings.changed("kv.query_granularity", "frame")
            yield " ".join(flags), settings
        yield (
            " ".join([*flags, "--set engine.resume=false"]),
            settings.changed("engine.resume", False),
        )

    def chunk_frames(self, settings: MagiSettings) -> list[range]:
        schedule = Schedule(settings)
        return list(map(schedule.frames_of, range(schedule.first, schedule.chunks)))

    def forecast(self, settings: MagiSettings, dtype: "torch.dtype") -> Forecast:
        schedule, prompts = Schedule(settings), settings.prompts.values()
        if self.checkpoint is None:  # without the tokenizer, take a token for each character
            return Cost(self.config, schedule, [len(prompt) + 2 for prompt in prompts]).forecast()

        from flowgen.models.magi.tokenizer import Tokenizer

        tokenizer = Tokenizer(self.checkpoint.tokenizer, self.config.text_len)
        result = Cost(self.config, schedule, [len(tokenizer.ids(p)) for p in prompts]).forecast()
        return replace(result, warnings=tokenizer.check(settings))

    def load(
        self, device: "torch.device", dtype: "torch.dtype", offloaded: int = 0
    ) -> Model[MagiSettings]:
        from flowgen.models.magi.model import Magi

        assert self.checkpoint is not None, "call with_weights first"
        return Magi.load(self.checkpoint, device, dtype, offloaded)

    def write_random(
        self, folder: Path, scale: bool, device: "torch.device", dtype: "torch.dtype"
    ) -> None:
        from flowgen.models.magi.synthetic import FULL, SCALED, write_random

        size = SCALED if scale else FULL._replace(transformer=self.published)
        write_random(folder, size._replace(variant=self.variant), device, dtype)


def _card(name: str, variant: str, width: int, steps: int) -> MagiCard:
    size, _, kind = variant.partition("_")
    defaults: dict[str, Any] = {"width": width, "height": 720, "frames": 96, "fps": 24}
    defaults |= {"steps": steps, "guidance": 1, "negative": "", "distilled": kind == "distill"}
    return MagiCard(
        name=name,
        description=f"MAGI-1 {size}, {'distilled' if kind == 'distill' else kind}, {width}x720",
        source="sand-ai/MAGI-1",
        revision=REVISIONS.get(variant),
        published=SMALL if size == "4.5B" else LARGE,
        variant=variant,
        defaults=defaults,
    )


CARDS = [
    _card("magi", "4.5B_distill", width=720, steps=64),
    _card("magi-base", "4.5B_base", width=720, steps=64),
    _card("magi-24b", "24B_distill", width=1280, steps=16),
    _card("magi-24b-base", "24B_base", width=1280, steps=32),
]
CARDS.append(
    replace(
        CARDS[0],
        name="magi-mini",
        description="A bundled toy that draws moving shapes, 128x128",
        source=MINI_WEIGHTS,
        published=MINI,
        defaults={**CARDS[0].defaults, "width": 128, "height": 128},
    )
)
