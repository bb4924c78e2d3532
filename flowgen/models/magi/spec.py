"""The specs of the MAGI-1 models, and the checks of their settings and prompts."""

import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from flowgen.config import DEFAULT_POLICY
from flowgen.config.resolve import Constraint
from flowgen.config.schema import TIME_STRIDE
from flowgen.errors import InputError
from flowgen.io.files import content_hash
from flowgen.io.inputs import InputFrames
from flowgen.models.base import ModelSpec, trimming_warning
from flowgen.models.magi.checkpoint import T5, Checkpoint, open_checkpoint, weights_folder
from flowgen.models.magi.config import (
    CHUNK,
    LARGE,
    MINI,
    MINI_WEIGHTS,
    PUBLISHED_VAE,
    SCALE_FRAME,
    SMALL,
    TransformerConfig,
    VaeConfig,
)
from flowgen.models.magi.cost import MagiPlan, footprint, workload
from flowgen.models.magi.schedule import MagiSettings, Schedule
from flowgen.models.magi.special_tokens import SHA256, fetch_special_tokens
from flowgen.models.network import Decode, Model
from flowgen.models.resources import Footprint, Workload
from flowgen.models.runner import RunContext
from flowgen.models.toy import check_toy

if TYPE_CHECKING:
    import torch

    from flowgen.models.magi.vae import Vae
    from flowgen.optim.fusion import Fusion


PRESETS = {SMALL: "magi", LARGE: "magi-24b", MINI: "magi-mini"}
# Commits of the repository from which other projects download these variants.
REVISIONS = {
    "4.5B_distill": "ca8bdfb28b1d88a29ec2a3ea423029f801a891bd",
    "24B_distill": "cd0a46589f3279a3c5c579f5f3c693a6ad36d0d4",
}

# Each preset's share of the baseline's PFLOPs in the FlowCache and MotionCache papers.
PUBLISHED_SHARES = {"teacache-slow": 0.96, "teacache-fast": 0.74, "flowcache-slow": 0.53}
PUBLISHED_SHARES |= {"flowcache-fast": 0.46, "motioncache-slow": 0.72, "motioncache-fast": 0.46}

DISTILLED_STEPS = (8, 12, 16, 32, 64)
BASE_ONLY = ("sampler.cfg_t_range", "sampler.prev_chunk_scales", "sampler.text_scales")
DISTILLED_ONLY = (
    "sampler.nearly_clean_threshold",
    "sampler.prev_chunks_scale",
    "sampler.nominal_steps",
    "cache.nearly_clean",
)


@dataclass(frozen=True, kw_only=True)
class MagiSpec(ModelSpec[MagiSettings]):
    settings_type = MagiSettings
    cache_choices: ClassVar = {
        "signal": ("embedding", "latent"),
        "residual": ("increment", "velocity", "velocity_minus_latent"),
        "motion_source": ("latent",),
    }
    image_frames = TIME_STRIDE  # the VAE takes it as a still of that length
    scale_frame = SCALE_FRAME
    layout_keys = ("sampler.prefix_frames",)
    published_shares = PUBLISHED_SHARES

    published: TransformerConfig  # used until a checkpoint is opened
    variant: str  # its folder on the hub
    checkpoint: Checkpoint | None = None

    @property
    def config(self) -> TransformerConfig:
        return self.checkpoint.config if self.checkpoint else self.published

    @property
    def vae_config(self) -> VaeConfig:
        return self.checkpoint.vae_config if self.checkpoint else PUBLISHED_VAE

    @property
    def presets(self) -> str:
        folder = PRESETS.get(self.config, PRESETS[self.published])
        if self.defaults["distilled"]:
            return folder
        return "magi-24b-base" if folder == "magi-24b" else "magi-base"

    @property
    def hub_files(self) -> tuple[str, ...]:
        """Pick from over 170 GB. A wider pattern would match a stray T5 shard in a subfolder."""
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

    @property
    def other_files(self) -> list[Path]:
        found = self.checkpoint
        files = [*found.configs, found.tokenizer, found.special_tokens] if found else []
        return list(filter(None, files))

    def checkpoint_values(self) -> dict[str, Any]:
        found = self.checkpoint
        assert found is not None, "call with_weights first"
        vae = dict(found.vae_config) | {"scale_factor": found.scale_factor}
        special = content_hash(found.special_tokens) if found.special_tokens else SHA256[:16]
        values = super().checkpoint_values() | {f"vae.{name}": vae[name] for name in vae}
        values |= {"distilled": found.distilled, "special_tokens": special}
        return values | {"tokenizer": content_hash(found.tokenizer)}

    def check_weights(self) -> None:
        if self.checkpoint and self.checkpoint.special_tokens:  # loading would download them
            super().check_weights()

    def with_weights(self, folder: Path) -> Self:
        checkpoint = open_checkpoint(folder, self.variant)
        defaults = {**self.defaults, **checkpoint.defaults, "distilled": checkpoint.distilled}
        return replace(self, checkpoint=checkpoint, defaults=defaults)

    def with_extra_files(self) -> Self:
        if self.checkpoint is None or self.checkpoint.special_tokens:
            return self
        checkpoint = replace(self.checkpoint, special_tokens=fetch_special_tokens())
        return replace(self, checkpoint=checkpoint)

    def default_policy(self, given: Mapping[str, Any]) -> tuple[str, str] | None:
        """The caches are published only on the distilled 4.5B model, and not from a picture."""
        if self.presets not in (PRESETS[SMALL], PRESETS[MINI]):
            where = "on this model"
        elif "image" in given:
            where = "from a picture on MAGI"
        else:
            return None
        return "none", (
            f"No results of a cache {where} are published, so this run takes --policy none. "
            f"--policy {DEFAULT_POLICY} or auto is faster."
        )

    def default_settings(self, given: Mapping[str, Any], per_chunk: bool) -> dict[str, Any]:
        """Continue a clip from one whole chunk, as every later chunk of a video does."""
        return {"sampler.prefix_frames": TIME_STRIDE * CHUNK} if "video" in given else {}

    def constraints(
        self, settings: MagiSettings, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Constraint]:
        sampler, scales = settings.sampler, settings.sampler.text_scales
        if settings.kv.budget is not None and sampler.noise2clean_kvrange:
            if "sampler.noise2clean_kvrange" in chosen and "kv.budget" not in chosen:
                yield Constraint("kv.budget", None, "A bounded history")
            else:
                yield Constraint("sampler.noise2clean_kvrange", [], "Compression")
        if not settings.distilled and "guidance" not in chosen:
            yield Constraint("guidance", max(scales), "sampler.text_scales", quiet=True)
        elif not settings.distilled and settings.guidance != max(scales):
            scaled = [settings.guidance * (s / max(scales) if any(scales) else 1) for s in scales]
            yield Constraint("sampler.text_scales", scaled, "--guidance", quiet=True)
        if clip_length is not None and TIME_STRIDE <= clip_length < sampler.prefix_frames:
            usable = clip_length - clip_length % TIME_STRIDE
            yield Constraint("sampler.prefix_frames", usable, f"A clip of {clip_length} frames")

    def check(self, settings: MagiSettings) -> list[str]:
        warnings = _check_settings(settings)
        size = {SMALL: "4.5B", LARGE: "24B"}.get(self.config, self.variant.partition("_")[0])
        if (held := f"{size}_{'distill' if settings.distilled else 'base'}") != self.variant:
            warnings.append(f"The checkpoint holds {held}, not {self.variant}. Following it.")
        return warnings + (check_toy(settings) if self.config == MINI else [])

    def unused(self, settings: MagiSettings) -> Iterator[tuple[str, str]]:
        kind, keys = ("distilled", BASE_ONLY) if settings.distilled else ("base", DISTILLED_ONLY)
        yield from ((key, f"on a {kind} model") for key in keys)
        if settings.distilled and settings.cache.nearly_clean == "drop":
            for key in DISTILLED_ONLY[:2]:
                yield key, "with cache.nearly_clean=drop"
        if not settings.video:
            yield "sampler.prefix_frames", "without --video"
        if settings.steps != 12:
            yield "sampler.shortcut_mode", "unless --steps is 12"
        if Schedule(settings).chunks - 1 <= (settings.kv.budget or 0):
            yield "kv.budget", "on a history that never outgrows it"

    def with_steps(self, settings: MagiSettings, steps: int) -> MagiSettings | None:
        """Also tell a distilled model the nearest step count that it knows, or it does worse."""
        if steps % settings.sampler.step_unit:
            return None
        if settings.distilled and steps != settings.steps:
            nominal = None if steps in DISTILLED_STEPS else nearest_known(steps)
            settings = settings.changed("sampler.nominal_steps", nominal)
        return settings.changed("steps", steps)

    def kv_cache_frames(self, settings: MagiSettings) -> int:
        return Schedule(settings).stored_chunks * CHUNK

    def footprint(self, settings: MagiSettings, itemsize: int, decode_tile: int) -> Footprint:
        return footprint(self.config, self.vae_config, Schedule(settings), itemsize)

    def smaller_requests(self, settings: MagiSettings) -> Iterator[tuple[str, MagiSettings]]:
        if settings.sampler.noise2clean_kvrange:
            return
        flags = ["--kv-budget 1"] if settings.kv.budget != 1 else []
        settings = settings.changed("kv.budget", 1)
        yield " ".join(flags), settings
        flags.append("--set kv.query_granularity=frame")
        yield " ".join(flags), settings.changed("kv.query_granularity", "frame")

    def chunk_frames(self, settings: MagiSettings) -> list[range]:
        schedule = Schedule(settings)
        return list(map(schedule.frames_of, range(schedule.clip_chunks, schedule.chunks)))

    def chunk_ends(self, settings: MagiSettings) -> list[int]:
        ends = super().chunk_ends(settings)
        dropped = ends[-1] - Schedule(settings).frames  # by the decoder, after a clip
        return [end - dropped for end in ends]

    def plan(self, settings: MagiSettings, dtype: "torch.dtype") -> MagiPlan:
        prompts = settings.prompts.values()
        rows, warnings = [len(prompt) + 2 for prompt in prompts], []  # a token for each character
        if self.checkpoint is not None:
            from flowgen.models.magi.tokenizer import Tokenizer

            tokenizer = Tokenizer(self.checkpoint.tokenizer, self.config.text_len)
            rows, warnings = [len(tokenizer.ids(p)) for p in prompts], tokenizer.check(settings)
        return MagiPlan(settings=settings, config=self.config, prompt_rows=rows, warnings=warnings)

    def workload(self, settings: MagiSettings, itemsize: int) -> Workload:
        return workload(self.config, self.vae_config, Schedule(settings), itemsize)

    def begin_loading(
        self, device: "torch.device", dtype: "torch.dtype", offloaded: int
    ) -> tuple[Model, Callable[[], None]]:
        from flowgen.models.magi.model import Magi

        assert self.checkpoint is not None, "call with_weights first"
        return Magi.begin_loading(self.checkpoint, device, dtype, offloaded)

    def load_vae(self, device: "torch.device", dtype: "torch.dtype") -> "Vae":
        from flowgen.models.magi.model import load_vae

        assert self.checkpoint is not None, "call with_weights first"
        return load_vae(self.checkpoint, device, dtype)

    def decoder(
        self, vae: "Vae", settings: MagiSettings, run: RunContext, inputs: InputFrames
    ) -> Decode:
        from flowgen.models.magi.model import ChunkDecoder

        return ChunkDecoder(vae, Schedule(settings)).decode

    def fusion(self) -> "Fusion":
        from flowgen.models.magi.fused import fusion

        return fusion(self.config)

    def write_random(
        self, folder: Path, scale: bool, device: "torch.device", dtype: "torch.dtype"
    ) -> None:
        from flowgen.models.magi.synthetic import FULL, SCALED, write_random

        size = SCALED if scale else FULL._replace(transformer=self.published)
        write_random(folder, size._replace(variant=self.variant), device, dtype)


def _spec(name: str, variant: str, width: int, steps: int) -> MagiSpec:
    size, _, kind = variant.partition("_")
    defaults: dict[str, Any] = {"width": width, "height": 720, "frames": 96, "fps": 24}
    defaults |= {"steps": steps, "guidance": 1, "negative": "", "distilled": kind == "distill"}
    return MagiSpec(
        name=name,
        description=f"MAGI-1 {size}, {'distilled' if kind == 'distill' else kind}, {width}x720",
        source="sand-ai/MAGI-1",
        revision=REVISIONS.get(variant),
        published=SMALL if size == "4.5B" else LARGE,
        download_gb=31 if size == "4.5B" else 70,
        variant=variant,
        defaults=defaults,
    )


MAGI = _spec("magi", "4.5B_distill", width=720, steps=64)
MAGI_BASE = _spec("magi-base", "4.5B_base", width=720, steps=64)
MAGI_24B = _spec("magi-24b", "24B_distill", width=1280, steps=16)
MAGI_24B_BASE = _spec("magi-24b-base", "24B_base", width=1280, steps=32)
MAGI_MINI = replace(
    MAGI,
    name="magi-mini",
    description="A bundled toy that draws moving shapes, 128x128",
    source=MINI_WEIGHTS,
    published=MINI,
    defaults={**MAGI.defaults, "width": 128, "height": 128},
)


def nearest_known(steps: int) -> int:
    """Return the nearest step count that a distilled model knows and that has an even grid."""
    return min((8, 16, 32, 64), key=lambda known: abs(math.log(known / steps)))


def _check_settings(settings: MagiSettings) -> list[str]:
    if settings.end_image:
        raise InputError(
            "MAGI makes each chunk without seeing later ones, so it cannot aim at an --end-image. "
            "Use a SkyReels model with --policy none, auto or teacache."
        )
    if settings.negative:
        raise InputError(
            "MAGI takes no --negative prompt. --set sampler.neg_prompt=true turns on its own, "
            "against borders, cuts, logos and captions."
        )
    if settings.engine.decode_tile:
        raise InputError("MAGI's VAE always works in its own tiles. Leave engine.decode_tile out.")
    _check_guidance(settings)
    prompts = settings.prompts.items()
    return [*_check_steps(settings), *(note for pair in prompts for note in _check_prompt(*pair))]


def _check_guidance(settings: MagiSettings) -> None:
    sampler, edges = settings.sampler, settings.sampler.cfg_t_range
    if settings.distilled and settings.guidance != 1:
        raise InputError(
            "A distilled MAGI has its guidance built in. Leave --guidance out, or use --model "
            "magi-base."
        )
    if not len(edges) == len(sampler.text_scales) == len(sampler.prev_chunk_scales):
        raise InputError(
            f"sampler.text_scales and sampler.prev_chunk_scales need one value for each of the "
            f"{len(edges)} times in sampler.cfg_t_range."
        )
    if edges[0] != 0 or edges != sorted(edges):
        raise InputError("sampler.cfg_t_range must start at 0 and rise, as in [0, 0.1, 0.3].")


def _check_steps(settings: MagiSettings) -> Iterator[str]:
    steps, unit = settings.steps, settings.sampler.step_unit
    if extra := steps % unit:
        nearest = " or ".join(str(n) for n in (steps - extra, steps - extra + unit) if n)
        raise InputError(
            f"--steps cannot be {steps}: it must be a multiple of sampler.window_size and of the "
            f"length of sampler.noise2clean_kvrange, such as {nearest}."
        )
    if settings.distilled and (settings.sampler.nominal_steps or steps) not in DISTILLED_STEPS:
        yield (
            f"The distilled model knows 8, 12, 16, 32 and 64 steps; {steps} may look worse. "
            f"--set sampler.nominal_steps={nearest_known(steps)} tells it a count that it knows."
        )
    if (generated := Schedule(settings).frames) != settings.frames:
        yield trimming_warning(generated, settings.frames)


def _check_prompt(name: str, prompt: str) -> Iterator[str]:
    from bs4 import ParserRejectedMarkup

    from flowgen.models.magi.tokenizer import clean

    try:
        cleaned = clean(prompt)
    except ParserRejectedMarkup as error:
        raise InputError(
            "MAGI reads a prompt as HTML, and cannot read this. Remove <![."
        ) from error
    before, after = (re.findall(r"[^\W_]+", text) for text in (prompt.lower(), cleaned))
    if not after:
        raise InputError(
            f"Nothing is left of the {name} after MAGI's cleaning, which removes Chinese "
            "characters, web addresses, tags and symbols. Describe the video in English."
        )
    kept = set(after)
    if lost := [word for word in dict.fromkeys(before) if word not in kept]:
        shown = cleaned if len(cleaned) < 300 else f"{cleaned[:300]}..."
        yield f"MAGI's cleaning alters {reprlib.repr(' '.join(lost))}. The model reads: {shown}"
