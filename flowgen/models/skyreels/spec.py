"""The specs of the SkyReels-V2 Diffusion Forcing models: what is known before they load."""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from flowgen.config import DEFAULT_POLICY
from flowgen.config.parts import Parts
from flowgen.config.resolve import Constraint
from flowgen.errors import InputError
from flowgen.io.inputs import InputFrames
from flowgen.models.base import trimming_warning
from flowgen.models.network import Decode, Model
from flowgen.models.resources import Footprint, Workload
from flowgen.models.runner import RunContext
from flowgen.models.skyreels.cost import SkyReelsPlan, footprint, workload
from flowgen.models.skyreels.schedule import (
    SkyReelsSettings,
    chunk_frames,
    generated_frames,
    new_windows,
    plan_windows,
)
from flowgen.models.toy import check_toy
from flowgen.models.wan import checkpoint as layout
from flowgen.models.wan.config import (
    LARGE,
    MINI,
    MINI_WEIGHTS,
    PLAIN,
    SMALL,
    latent_frames,
    pixel_frames,
)
from flowgen.models.wan.spec import WanSpec

if TYPE_CHECKING:
    import torch

    from flowgen.models.skyreels.peer import Diffusers
    from flowgen.models.wan.vae import Vae


# The default negative prompt, which no checkpoint holds. Source: generate_video_df.py in
# github.com/SkyworkAI/SkyReels-V2 at commit abed76f.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)

# A cache's polynomial is fitted to one DiT, so the dimensions choose the presets, not the name.
PRESETS = {SMALL: "skyreels", LARGE: "skyreels-14b", MINI: "skyreels-mini"}
# The share of the steps that each preset computes on the 1.3B model, derived from the PFLOPs in the
# FlowCache and MotionCache papers.
PUBLISHED_SHARES = {"teacache-slow": 0.51, "teacache-fast": 0.43, "flowcache-slow": 0.45}
PUBLISHED_SHARES |= {"flowcache-fast": 0.35, "motioncache-slow": 0.38, "motioncache-fast": 0.32}
MAX_VISITS = 3_000_000  # of an iteration to a chunk. The longest video at any default has fewer

# The defaults of generate_video_df.py, apart from the guidance and shift, which are ours too.
UPSTREAM_SAMPLER = {
    "steps": 30,
    "sampler.attention": "full",
    "sampler.ar_step": 0,
    "sampler.causal_block_size": 1,
}
UPSTREAM_POLICY = "teacache-slow"  # the one published cache that works under full attention

_540P = {
    "width": 960,
    "height": 544,
    "frames": 97,
    "fps": 24,
    "steps": 50,
    "guidance": 6,
    "negative": NEGATIVE_PROMPT,
}


@dataclass(frozen=True, kw_only=True)
class SkyReelsSpec(WanSpec[SkyReelsSettings]):
    settings_type = SkyReelsSettings
    cache_choices: ClassVar = {
        "signal": ("modulation", "latent"),
        "residual": ("hidden", "velocity_minus_latent"),
        "motion_source": ("hidden", "latent"),
        "nearly_clean": ("keep",),
    }
    image_frames = 1
    layout_keys = ("sampler.base_num_frames", "sampler.overlap_history")
    lean_settings = UPSTREAM_SAMPLER
    published_shares = PUBLISHED_SHARES

    @property
    def presets(self) -> str:
        return PRESETS.get(self.config, PRESETS[self.published])

    @property
    def hub_files(self) -> tuple[str, ...]:
        """List the original layout: its bfloat16 text encoder is 11 GB smaller than Diffusers'."""
        return self.checkpoint.missing

    def open_parts(self, parts: Parts) -> layout.Checkpoint:
        found = layout.open_parts(parts)
        if found.transformer and found.dit.is_frame_wise:
            raise InputError(
                f"{parts.checkpoint} is ComfyUI's Causal Forcing model. Use --model "
                "causal-forcing-framewise."
            )
        return found

    def with_weights(self, folder: Path) -> Self:
        given = self.checkpoint if not self.complete else layout.Checkpoint()
        return self.with_checkpoint(layout.complete(given, folder))

    def default_policy(self, given: Mapping[str, Any]) -> tuple[str, str] | None:
        if self._takes_upstream_sampler(given, per_chunk=False):
            if _has_picture(given) or "sampler.attention" in given:
                return UPSTREAM_POLICY, ""
            return UPSTREAM_POLICY, (
                f"No results of {DEFAULT_POLICY} on the 14B model are published, so this run takes "
                f"upstream's sampler (full attention, no KV cache) with {UPSTREAM_POLICY}."
            )
        if given.get("sampler.attention") == "full":
            cause = f"sampler.attention=full rules out the default policy, {DEFAULT_POLICY}"
            return UPSTREAM_POLICY, f"{cause}. Using {UPSTREAM_POLICY}."
        return None

    def default_settings(self, given: Mapping[str, Any], per_chunk: bool) -> dict[str, Any]:
        if self._takes_upstream_sampler(given, per_chunk):
            return dict(UPSTREAM_SAMPLER)
        if _has_picture(given) and str(given.get("sampler.causal_block_size")) == "1":
            return {"sampler.ar_step": 1}  # the default's lag of one step for each latent frame
        return {}

    def _takes_upstream_sampler(self, given: Mapping[str, Any], per_chunk: bool) -> bool:
        """Chunks of five under the mask are published only on the 1.3B model, without a picture."""
        if "end_image" in given:
            return True
        keeps_keys = given.get("cache.finished_kv", "exact") != "exact" or given.get("kv.budget")
        needed = "block_causal" if per_chunk or keeps_keys else "full"
        if given.get("sampler.attention", needed) != "full":
            return False
        return "image" in given or self.presets == PRESETS[LARGE]

    def tuned_for(self, settings: SkyReelsSettings) -> dict[str, Any]:
        """Upstream's help text gives this preset's threshold for its own sampler, at any size."""
        synchronous = not settings.causal and not settings.sampler.ar_step
        if not synchronous or settings.policy != UPSTREAM_POLICY:
            return {}
        return UPSTREAM_SAMPLER | {"parameters": self.published.parameters}

    def constraints(
        self, settings: SkyReelsSettings, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Constraint]:
        if settings.end_image:  # it is one latent frame, which no other would see under the mask
            yield Constraint("sampler.causal_block_size", 1, "--end-image", quiet=True)
            yield Constraint("sampler.attention", "full", "--end-image", quiet=True)

    def check(self, settings: SkyReelsSettings) -> list[str]:
        sampler = settings.sampler
        _check_attention(settings)
        _check_iterations(settings)
        warnings = self.file_warnings
        if settings.image and settings.causal:
            warnings.append(_masked_picture_warning(sampler.causal_block_size))
        if dit := self.checkpoint.transformer:
            if "720P" in dit.marker and settings.width * settings.height == 960 * 544:
                warnings.append(f"The checkpoint is {dit.marker}. Try --model skyreels-14b-720p.")
            if dit.config == PLAIN and not dit.has_config:
                warnings.append(
                    f"{dit.files.place} lacks the frame-rate branch of SkyReels 1.3B. If it is a "
                    "plain Wan model, it was not trained for Diffusion Forcing and will make poor "
                    "videos."
                )
        if (generated := generated_frames(settings)) != settings.frames:
            warnings.append(trimming_warning(generated, settings.frames))
            if settings.end_image:
                warnings.append(
                    f"Use --frames {generated} to keep the frames nearest the end image."
                )
        cut = latent_frames(sampler.overlap_history) % sampler.causal_block_size
        if cut and (settings.video or len(plan_windows(settings)) > 1):
            warnings.append(
                f"The last {cut} latent frames of sampler.overlap_history do not fill a chunk and "
                "are generated anew, so the joins may jump."
            )
        if self.config == MINI:
            warnings += check_toy(settings)
        return warnings

    def unused(self, settings: SkyReelsSettings) -> Iterator[tuple[str, str]]:
        windows = plan_windows(settings)
        if settings.branches == 1:
            yield "negative", f"at --guidance {settings.guidance:g}. Give a --guidance above 1"
        if settings.guidance < 1:
            yield "guidance", "below 1, where it is the same as 1"
        if len(windows) == 1 and not settings.video:
            yield "sampler.overlap_history", "on a video of one window"
            if not windows[0].prefix:
                yield "sampler.addnoise_condition", "on a video of one window"
        if all(len(window.sampled) == 1 for window in windows):
            yield "sampler.ar_step", "on a video of one chunk"
        if all(window.chunks - 1 <= (settings.kv.budget or 0) for window in windows):
            yield "kv.budget", "on a history that never outgrows it"
        if not settings.causal:
            for key in ("kv.bits", "engine.offload_kv", "cache.stale_cost", "cache.balance"):
                yield key, "under full attention, which has no KV cache"

    def with_steps(self, settings: SkyReelsSettings, steps: int) -> SkyReelsSettings:
        """Scale `ar_step` with the steps, so that chunks keep their distance in noise."""
        lag = round(settings.sampler.ar_step * steps / settings.steps)
        if settings.causal and settings.sampler.ar_step:  # where a lag costs next to nothing
            lag = max(lag, 1)
        return settings.changed("sampler.ar_step", lag).changed("steps", steps)

    def kv_cache_frames(self, settings: SkyReelsSettings) -> int:
        chunks = max(map(settings.stored_chunks, set(new_windows(settings)[1])))
        return chunks * settings.sampler.causal_block_size

    def footprint(self, settings: SkyReelsSettings, itemsize: int, decode_tile: int) -> Footprint:
        return footprint(self.config, self.vae_config, settings, itemsize, decode_tile)

    def smaller_requests(
        self, settings: SkyReelsSettings
    ) -> Iterator[tuple[str, SkyReelsSettings]]:
        sampler, key = settings.sampler, "sampler.base_num_frames"
        block, overlap = sampler.causal_block_size, latent_frames(sampler.overlap_history)
        if overlap >= block:
            chunks = latent_frames(sampler.base_num_frames) // block
            fewer = range(chunks - 1, overlap // block, -1)
            for count in fewer[:: len(fewer) // 4 + 1]:
                frames = pixel_frames(count * block)
                yield f"--set {key}={frames}", settings.changed(key, frames)

    def chunk_frames(self, settings: SkyReelsSettings) -> list[range]:
        frames: list[range] = []
        for number, window in enumerate(plan_windows(settings)):
            frames += chunk_frames(settings, number, window)[window.prefix : window.sampled.stop]
        return frames

    def pieces(self, settings: SkyReelsSettings) -> list[tuple[int, int]]:
        return [
            (number, chunk_frames(settings, number, window)[window.sampled[-1]].stop)
            for number, window in enumerate(plan_windows(settings))
        ]

    def plan(self, settings: SkyReelsSettings, dtype: "torch.dtype") -> SkyReelsPlan:
        if not self.complete:  # the prompt's length is unknown, so take the most it can be
            return SkyReelsPlan(
                settings=settings, config=self.config, text_rows=self.config.text_len
            )

        from flowgen.models.skyreels.runner import TimeTable
        from flowgen.models.wan.loading import load_time_networks

        tokenizer = self.checkpoint.open_tokenizer()
        longest = max(len(tokenizer.ids(text)) for text in settings.texts.values())
        networks = load_time_networks(self.checkpoint, dtype)
        return SkyReelsPlan(
            settings=settings,
            config=self.config,
            text_rows=min(longest + 1, self.config.text_len),
            modulation_change=TimeTable(networks, settings).change,
            warnings=tokenizer.check(settings.texts),
        )

    def workload(self, settings: SkyReelsSettings, itemsize: int) -> Workload:
        return workload(self.config, self.vae_config, settings, itemsize)

    def begin_loading(
        self, device: "torch.device", dtype: "torch.dtype", offloaded: int
    ) -> tuple[Model, Callable[[], None]]:
        from flowgen.models.skyreels.model import SkyReels

        return SkyReels.begin_loading(self.checkpoint, device, dtype, offloaded)

    def decoder(
        self, vae: "Vae", settings: SkyReelsSettings, run: RunContext, inputs: InputFrames
    ) -> Decode:
        from flowgen.models.skyreels.decoding import WindowDecoder

        return WindowDecoder(vae, settings, run, inputs).decode

    def peer(
        self, settings: SkyReelsSettings, device: "torch.device", dtype: "torch.dtype"
    ) -> "Diffusers":
        from flowgen.models.skyreels.peer import Diffusers

        return Diffusers(self.checkpoint, settings, device, dtype)

    def check_peer(self, settings: SkyReelsSettings) -> str | None:
        if settings.image or settings.end_image or settings.video or settings.prompt_at:
            return "it is run from one prompt alone"
        if len(windows := plan_windows(settings)) > 1:
            longest = pixel_frames(windows[0].frames)
            return f"it joins windows in another way, so it takes at most --frames {longest}"
        if not settings.causal or settings.sampler.causal_block_size == 1:
            return "it is run with block_causal attention, on chunks of two frames or more"
        return None


def _has_picture(given: Mapping[str, Any]) -> bool:
    return "image" in given or "end_image" in given


def _masked_picture_warning(block: int) -> str:
    remedy = f"The published way is full attention with {UPSTREAM_POLICY}, a picture's default."
    if block == 1:
        return (
            "A causal mask on every latent frame is unpublished, and SkyReels' maintainers say "
            f"that its weights do not support it. {remedy}"
        )
    return (
        f"The picture is the clean first frame of a chunk of {block} latent frames. This is "
        f"unpublished, so its quality on the real weights is unknown. {remedy}"
    )


def _check_iterations(settings: SkyReelsSettings) -> None:
    """Refuse a schedule that would take minutes merely to plan."""
    visits = sum(window.iterations * window.chunks for window in plan_windows(settings))
    if visits > MAX_VISITS:
        raise InputError(
            f"This video's iterations times its windows' chunks come to {visits:,}, over the limit "
            f"of {MAX_VISITS:,}. Give fewer --steps, a lower sampler.ar_step, or a shorter length."
        )


def _check_attention(settings: SkyReelsSettings) -> None:
    cache = settings.cache
    causal_only = {
        cache.method: cache.per_chunk,
        f"cache.finished_kv={cache.finished_kv}": cache.finished_kv != "exact",
        "--kv-budget": settings.kv.budget is not None,
    }
    listed = getattr(cache, "steps", None)
    if listed and not settings.causal and settings.sampler.ar_step:
        raise InputError(
            "Under full attention all chunks compute together, so cache.steps needs them on the "
            "same step. Add --set sampler.ar_step=0."
        )
    option = next((name for name, used in causal_only.items() if used), None)
    if option and not settings.causal:
        cause = "--end-image, which needs full" if settings.end_image else "full"
        raise InputError(
            f"{option} needs sampler.attention=block_causal: under full attention each chunk "
            f"depends on all the others. With {cause}, use --policy none, auto or a teacache "
            "preset, and no --kv-budget."
        )


SKYREELS = SkyReelsSpec(
    name="skyreels",
    description="SkyReels-V2 DF 1.3B, 960x544",
    source="Skywork/SkyReels-V2-DF-1.3B-540P",
    revision="1100111771ba2d921f10e76991f54db9f73edb3d",
    download_gb=18,
    published=SMALL,
    defaults=_540P,
)
SKYREELS_14B = SkyReelsSpec(
    name="skyreels-14b",
    description="SkyReels-V2 DF 14B, 960x544",
    source="Skywork/SkyReels-V2-DF-14B-540P",
    download_gb=69,
    published=LARGE,
    defaults=_540P,
)
SKYREELS_14B_720P = SkyReelsSpec(
    name="skyreels-14b-720p",
    description="SkyReels-V2 DF 14B, 1280x720",
    source="Skywork/SkyReels-V2-DF-14B-720P",
    download_gb=69,
    published=LARGE,
    defaults=_540P | {"width": 1280, "height": 720},
)
SKYREELS_MINI = SkyReelsSpec(
    name="skyreels-mini",
    description="A bundled toy that draws moving shapes, 128x128",
    source=MINI_WEIGHTS,
    published=MINI,
    defaults=_540P | {"width": 128, "height": 128, "guidance": 3, "negative": ""},
)
