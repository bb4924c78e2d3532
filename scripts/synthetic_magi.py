"""MAGI checkpoints with random weights, in the hub's layout."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import T5Config, T5EncoderModel

from flowgen.models.magi.config import SMALL, TransformerConfig
from flowgen.models.magi.names import stored_name
from flowgen.models.magi.special_tokens import ARRAYS, NAME
from flowgen.models.magi.transformer import Transformer
from flowgen.models.magi.vae_config import PUBLISHED_VAE, VaeConfig
from flowgen.models.magi.vit import Decoder, Encoder
from flowgen.models.registry import MODELS
from scripts.mini.magi.train_vae import CONFIG as MINI_VAE
from scripts.synthetic import WEIGHTS, random_state, save_file


@dataclass(frozen=True)
class Size:
    transformer: TransformerConfig
    text_encoder: dict[str, int]
    vae: VaeConfig
    width: int
    height: int


SIZES = {
    "full": Size(
        SMALL,
        {"vocab_size": 32128, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24},
        PUBLISHED_VAE,
        width=720,
        height=720,
    ),
    # Heads of the real size, three to a group.
    "small": Size(
        replace(
            SMALL, layers=2, dim=384, ffn_dim=256, heads=3, kv_heads=1, cond_dim=96, text_dim=64
        ),
        {"vocab_size": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1},
        MINI_VAE.model_copy(update={"embed_dim": 256, "num_heads": 4, "attention": True}),
        width=48,
        height=32,
    ),
}


@torch.no_grad()
def write_random_checkpoint(folder: Path, size: Size, device: str, dtype: torch.dtype) -> None:
    """`device` only makes the random numbers. The tokenizer is the mini model's."""
    torch.manual_seed(0)
    width = size.transformer.text_dim
    text = T5Config(d_model=width, feed_forward_proj="gated-gelu", **size.text_encoder)
    with torch.device("meta"):
        transformer, encoder = Transformer(size.transformer), T5EncoderModel(text)
        vae = torch.nn.ModuleDict({"encoder": Encoder(size.vae), "decoder": Decoder(size.vae)})
    weights = folder / "magi" / "4.5B_distill" / "inference_weight.distill"
    for part in (weights, folder / "t5", folder / "vae"):
        part.mkdir(parents=True, exist_ok=True)

    state = random_state(transformer, device, dtype)
    state["bands"] = 0.5 ** torch.arange(len(transformer.bands))
    for name in state:
        if name.endswith(("q_norm.weight", "k_norm.weight", "post_norm.weight", "l_norm.weight")):
            state[name].zero_()  # their gain is one plus the weight
    save_file({stored_name(n): t for n, t in state.items()}, weights / "model.safetensors")
    save_file(random_state(encoder, device, dtype), folder / "t5" / "model.safetensors")
    save_file(random_state(vae, device, dtype), folder / "vae" / WEIGHTS)
    (folder / "vae" / "config.json").write_text(json.dumps({"ddconfig": size.vae.model_dump()}))
    tokenizer = Path("t5", "spiece.model")
    shutil.copyfile(MODELS["magi-mini"].source / tokenizer, folder / tokenizer)
    arrays = {name: torch.randn(rows, width).numpy() for name, rows in ARRAYS.items()}
    np.savez(folder / NAME, allow_pickle=False, **arrays)
