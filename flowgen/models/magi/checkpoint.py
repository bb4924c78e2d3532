"""Finds a checkpoint's parts, by the hub's layout or a config file, and reads its dimensions."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from flowgen.config.schema import LATENT_CHANNELS, SPACE_STRIDE
from flowgen.errors import InputError
from flowgen.io.tensor_files import TensorFiles, find_shards, read_config, read_json, required
from flowgen.models.magi import special_tokens
from flowgen.models.magi.config import LARGE, TransformerConfig, VaeConfig, VaeFile, stored_name
from flowgen.models.magi.schedule import SamplerSettings
from flowgen.paths import expand

SCALE_FACTOR = 0.18215  # of the published VAE's latents

T5 = "t5-v1_1-xxl"
WANTED = "a folder with MAGI-1's ckpt/ in it, or a config JSON of its code"


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)  # few runs read one


class _Network(_Part):
    """The part of the reference's `model_config` that the tensors' shapes do not give."""

    x_rescale_factor: PositiveFloat = 1
    layernorm_epsilon: PositiveFloat = 1e-6
    apply_layernorm_1p: Literal[True]


class _Runtime(_Part):
    model_config = ConfigDict(extra="allow")

    load: str
    t5_pretrained: str
    vae_pretrained: str
    scale_factor: PositiveFloat = SCALE_FACTOR
    cfg_number: Literal[1, 3]
    chunk_width: Literal[6] = 6
    temporal_downsample_factor: Literal[4] = 4


class _Engine(_Part):
    distill: bool = False
    fp8_quant: bool = False
    distill_nearly_clean_chunk_threshold: float = 0.3
    shortcut_mode: str = "8,16,16"


class ReferenceConfig(_Part):
    network: _Network = Field(alias="model_config")
    runtime: _Runtime = Field(alias="runtime_config")
    engine: _Engine = Field(alias="engine_config")

    def defaults(self) -> dict[str, Any]:
        """Return the file's settings under flowgen's names, except for its seed."""
        stored = self.runtime.model_extra or {}
        names = {
            "num_frames": "frames",
            "video_size_w": "width",
            "video_size_h": "height",
            "num_steps": "steps",
            "fps": "fps",
        }
        sampler = {key: stored[key] for key in SamplerSettings.model_fields if key in stored}
        sampler["nearly_clean_threshold"] = self.engine.distill_nearly_clean_chunk_threshold
        sampler["shortcut_mode"] = self.engine.shortcut_mode or "8,16,16"
        return {names[key]: stored[key] for key in names if key in stored} | {"sampler": sampler}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The files and dimensions of a MAGI checkpoint. No weights are loaded yet."""

    distilled: bool  # the tensors do not show it
    config: TransformerConfig
    transformer: TensorFiles
    text_encoder: list[Path]
    tokenizer: Path
    vae: list[Path]
    vae_config: VaeConfig
    scale_factor: float
    special_tokens: Path | None  # None until the published file has been fetched
    configs: list[Path]
    defaults: dict[str, Any]  # the settings that a config file gives


def weights_folder(distilled: bool) -> str:
    return "inference_weight.distill" if distilled else "inference_weight"


def open_checkpoint(path: Path, variant: str) -> Checkpoint:
    """Open a config file, or a folder in the hub's layout for a `variant` like "4.5B_base"."""
    if not path.exists():
        raise InputError(f"The checkpoint {path} does not exist. Give {WANTED}.")
    _refuse_later_model(path)
    for root in (path / "ckpt", path):
        if (root / "magi").is_dir():
            if not (root / "magi" / variant).is_dir():
                held = ", ".join(sorted(part.name for part in (root / "magi").iterdir())) or "none"
                raise InputError(
                    f"{root / 'magi'} has no {variant}, only {held}. Download it, or choose the "
                    "--model that matches."
                )
            folders = (root / "magi" / variant, root / "t5", root / "vae")
            return _open(*folders, variant.endswith("distill"), [path, root, root.parent])
    file = path / "config.json" if path.is_dir() else path
    if (
        file.suffix.lower() != ".json"
        or not file.is_file()
        or "model_config" not in read_json(file)
    ):
        raise InputError(f"{path} is not a MAGI-1 checkpoint. Give {WANTED}.")
    return _open_config(file)


def _open_config(file: Path) -> Checkpoint:
    stored = read_config(file, ReferenceConfig, "a MAGI-1 model")
    runtime, engine = stored.runtime, stored.engine
    if engine.fp8_quant:
        raise InputError(f"{file} is for fp8 weights. Use a config and weights without _quant.")
    if engine.distill != (runtime.cfg_number == 1):
        raise InputError(f"In {file}, cfg_number must be 1 if distill is true, and otherwise 3.")
    folders = []
    for key in ("load", "t5_pretrained", "vae_pretrained"):
        folders.append(file.parent / expand(getattr(runtime, key)))
        _refuse_later_model(folders[-1])
        if not folders[-1].is_dir():
            raise InputError(
                f"{key} in {file} leads to {folders[-1]}, which is not a folder. Make it absolute, "
                "or relative to that file."
            )
    found = _open(folders[0], folders[1], folders[2], engine.distill, [file.parent])
    network = stored.network
    config = replace(found.config, rescale=network.x_rescale_factor, eps=network.layernorm_epsilon)
    found = replace(found, configs=[file, *found.configs])
    return replace(
        found, config=config, scale_factor=runtime.scale_factor, defaults=stored.defaults()
    )


def _open(transformer: Path, t5: Path, vae: Path, distilled: bool, near: list[Path]) -> Checkpoint:
    if transformer.name != weights_folder(distilled):
        transformer /= weights_folder(distilled)
    if any(transformer.glob("*.zst")) and not any(transformer.glob("*.safetensors")):
        raise InputError(f"The shards in {transformer} are compressed. Run unzstd on them.")
    files = TensorFiles(find_shards(transformer))
    t5 = t5 / T5 if (t5 / T5).is_dir() else t5
    converted = any(t5.glob("[!.]*.safetensors"))
    vae_config = read_config(vae / "config.json", VaeFile, "MAGI-1's VAE").ddconfig
    if vae_config.patch_size != SPACE_STRIDE:
        raise InputError(f"The VAE in {vae} does not compress 8 times in space. Use MAGI-1's own.")
    tokens = (folder / special_tokens.NAME for folder in near)
    return Checkpoint(
        distilled=distilled,
        config=_dimensions(files),
        transformer=files,
        tokenizer=required(t5 / "spiece.model"),
        text_encoder=find_shards(t5, ".safetensors" if converted else ".bin"),
        vae=find_shards(vae),
        vae_config=vae_config,
        scale_factor=SCALE_FACTOR,
        special_tokens=next((path for path in tokens if path.is_file()), None),
        configs=[vae / "config.json"],
        defaults={},
    )


def _dimensions(files: TensorFiles) -> TransformerConfig:
    def shape(name: str, rank: int = 2) -> tuple[int, ...]:
        return files.shape(stored_name(name), rank)

    dim, channels, *_ = shape("patches.weight", rank=5)
    (head_dim,), ffn_dim = shape("blocks.0.q_norm.weight", rank=1), shape("blocks.0.fc2.weight")[1]
    if channels not in (LATENT_CHANNELS, LARGE.channels):
        raise InputError(f"{files.place} takes {channels} channels, not 16 or 32. Give {WANTED}.")
    text_len, text_dim = shape("null_caption")
    return TransformerConfig(
        layers=next(n for n in count() if stored_name(f"blocks.{n}.q.weight") not in files.shapes),
        dim=dim,
        ffn_dim=ffn_dim,
        heads=dim // head_dim,
        kv_heads=shape("blocks.0.k.weight")[0] // head_dim,
        cond_dim=shape("time.0.weight")[0],
        text_dim=text_dim,
        text_len=text_len,
        gated=shape("blocks.0.fc1.weight")[0] == 2 * ffn_dim,
        channels=channels,
        rescale=LARGE.rescale if channels == LARGE.channels else 1,
    )


def _refuse_later_model(path: Path) -> None:
    if "magi1.1" in path.parts:
        raise InputError(f"{path} is MAGI-1.1, another architecture. Use the models in ckpt/magi.")
