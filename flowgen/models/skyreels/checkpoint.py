"""Recognises a checkpoint folder in either layout, and reads the transformer's dimensions."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from flowgen.config.schema import LATENT_CHANNELS
from flowgen.errors import InputError
from flowgen.io.tensor_files import TensorFiles, find_shards, read_config, read_json, required
from flowgen.models.wan.config import TransformerConfig, VaeConfig
from flowgen.models.wan.names import transformer_name

ORIGINAL_VAE = "Wan2.1_VAE.pth"
ORIGINAL_TEXT_ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
ORIGINAL_TOKENIZER = "google/umt5-xxl/tokenizer.json"
WANTED = "a SkyReels-V2 Diffusion Forcing checkpoint (SkyReels-V2-DF-...)"


class _StoredConfig(BaseModel):
    """The part of either layout's config.json that the tensors' shapes do not give."""

    heads: PositiveInt = Field(validation_alias=AliasChoices("num_heads", "num_attention_heads"))
    num_layers: int = Field(ge=1, le=1000)
    text_len: PositiveInt = 512
    eps: PositiveFloat = 1e-6
    inject_sample_info: bool = False


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The files and dimensions of a SkyReels checkpoint. No weights are loaded yet."""

    original: bool  # whether it has the original layout, and not Diffusers'
    config: TransformerConfig
    transformer: TensorFiles
    text_encoder: list[Path]
    tokenizer: Path
    vae: list[Path]
    vae_config: VaeConfig | None
    configs: list[Path]
    warnings: list[str]

    def stored_name(self, name: str) -> str:
        return name if self.original else transformer_name(name)


def open_checkpoint(folder: Path) -> Checkpoint:
    file = folder if folder.suffix == ".json" else folder / "config.json"
    if (folder / "ckpt" / "magi").is_dir() or (
        file.is_file() and "model_config" in read_json(file)
    ):
        raise InputError(f"{folder} is a MAGI checkpoint. Use a MAGI --model, such as magi.")
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"The checkpoint {folder} {problem}. Give the folder of {WANTED}.")
    original = not (folder / "transformer").is_dir()
    if original and not (folder / "config.json").exists():
        raise InputError(
            f"{folder} has neither config.json (the original layout) nor transformer/ (the "
            f"Diffusers layout). Give the folder of {WANTED}."
        )
    index = folder / "model_index.json"
    if index.exists() and "DiffusionForcing" not in str(
        kind := read_json(index).get("_class_name")
    ):
        raise InputError(f"{folder} holds a {kind}. Give {WANTED}.")

    place = folder if original else folder / "transformer"
    stored = read_config(place / "config.json", _StoredConfig, WANTED)
    # Some community repacks add a marker tensor.
    files = TensorFiles(find_shards(place), lambda n: None if n.startswith("model_type.") else n)
    config = _dimensions(files, stored, original)
    warnings = []
    if config.fps_branch != stored.inject_sample_info:
        warnings.append(
            f"{place / 'config.json'} says inject_sample_info={stored.inject_sample_info}, but the "
            f"weights {'have' if config.fps_branch else 'lack'} the frame-rate branch. Following "
            "the weights."
        )
    if original:
        tokenizer = required(folder / ORIGINAL_TOKENIZER)
        text_encoder = [required(folder / ORIGINAL_TEXT_ENCODER)]
        vae, vae_config = [required(folder / ORIGINAL_VAE)], None
    else:
        tokenizer = required(folder / "tokenizer" / "tokenizer.json")
        text_encoder = find_shards(folder / "text_encoder")
        vae = find_shards(folder / "vae")
        vae_config = read_config(folder / "vae" / "config.json", VaeConfig, "a Wan 2.1 VAE")
    return Checkpoint(
        original=original,
        config=config,
        transformer=files,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        vae=vae,
        vae_config=vae_config,
        configs=[place / "config.json", index, *[folder / "vae" / "config.json"] * (not original)],
        warnings=warnings,
    )


def _dimensions(files: TensorFiles, stored: _StoredConfig, original: bool) -> TransformerConfig:
    def width(name: str) -> int:
        return files.shape(name if original else transformer_name(name), rank=2)[1]

    dim, channels, *_ = files.shape("patch_embedding.weight", rank=5)
    if channels != LATENT_CHANNELS:
        raise InputError(
            f"{files.place} takes {channels} channels, not {LATENT_CHANNELS}, as the I2V models "
            f"do. Give {WANTED}."
        )
    if dim % (2 * stored.heads):
        raise InputError(
            f"{files.place} has width {dim}, which the {stored.heads} heads of its config.json do "
            "not fit. Use the config that came with the weights."
        )
    return TransformerConfig(
        dim=dim,
        heads=stored.heads,
        ffn_dim=width("blocks.0.ffn.2.weight"),
        layers=stored.num_layers,
        freq_dim=width("time_embedding.0.weight"),
        text_dim=width("text_embedding.0.weight"),
        text_len=stored.text_len,
        fps_branch="fps_embedding.weight" in files.shapes,
        eps=stored.eps,
    )
