"""MAGI checkpoints with random weights, in the hub's layout."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import T5Config, T5EncoderModel

from flowgen.models.magi.checkpoint import weights_folder
from flowgen.models.magi.config import (
    MINI_WEIGHTS,
    PUBLISHED_VAE,
    SCALE,
    SMALL,
    TransformerConfig,
    VaeConfig,
    stored_name,
)
from flowgen.models.magi.special_tokens import ARRAYS, NAME
from flowgen.models.magi.transformer import Transformer
from flowgen.models.magi.vae import Decoder, Encoder
from flowgen.models.synthetic import TINY_TEXT_ENCODER, WEIGHTS, XXL, RandomWeights, save_shards
from flowgen.optim.operations import unfused_state_dict


class Size(NamedTuple):
    transformer: TransformerConfig
    text_encoder: dict[str, int]
    vae: VaeConfig
    variant: str = "4.5B_distill"


FULL = Size(SMALL, XXL | {"vocab_size": 32128}, PUBLISHED_VAE)
SCALED = Size(
    SCALE,
    TINY_TEXT_ENCODER,
    PUBLISHED_VAE.model_copy(update={"embed_dim": 256, "num_heads": 4, "depth": 1}),
)


@torch.no_grad()
def write_random(folder: Path, size: Size, device: torch.device, dtype: torch.dtype) -> None:
    """Write a random checkpoint, with the mini model's tokenizer."""
    random_weights, width = RandomWeights(device), size.transformer.text_dim
    text = T5Config(d_model=width, feed_forward_proj="gated-gelu", **size.text_encoder)
    with torch.device("meta"):
        transformer, encoder = Transformer(size.transformer), T5EncoderModel(text)
        vae = torch.nn.ModuleDict({"encoder": Encoder(size.vae), "decoder": Decoder(size.vae)})

    weights = folder / "magi" / size.variant / weights_folder(size.variant.endswith("distill"))
    tensors = random_weights.fill(unfused_state_dict(transformer).items(), dtype)
    named = ((stored_name(name), usual_values(name, tensor)) for name, tensor in tensors)
    save_shards(named, weights / "model.safetensors")
    random_weights.write(encoder, dtype, folder / "t5" / "model.safetensors")
    random_weights.write(vae, dtype, folder / "vae" / WEIGHTS)
    (folder / "vae" / "config.json").write_text(json.dumps({"ddconfig": size.vae.model_dump()}))
    tokenizer = Path("t5", "spiece.model")
    shutil.copyfile(MINI_WEIGHTS / tokenizer, folder / tokenizer)
    normal = np.random.default_rng(0).standard_normal
    arrays = {name: normal((rows, width), np.float32) for name, rows in ARRAYS.items()}
    np.savez(folder / NAME, allow_pickle=False, **arrays)


def usual_values(name: str, tensor: Tensor) -> Tensor:
    """Return the random tensor, unless it is one whose trained values have a known form."""
    if name == "bands":
        return 0.5 ** torch.arange(len(tensor))
    if name.endswith(("q_norm.weight", "k_norm.weight", "post_norm.weight", "l_norm.weight")):
        return tensor.zero_()  # their gain is one plus the weight
    return tensor
