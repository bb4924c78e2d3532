"""Transformers that we make ourselves: random ones for timing, and saving in the Diffusers layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from flowgen.models.skyreels.config import LATENT_CHANNELS, PATCH, TransformerConfig
from flowgen.models.skyreels.names import transformer_name
from flowgen.models.skyreels.transformer import Transformer


def slow_frequencies(config: TransformerConfig) -> Tensor:
    """A mask `[freq_dim]` of the sinusoids that turn by under a radian in 200 timesteps.

    A time embedding that reads only these changes smoothly from step to step, as the caches'
    signal assumes.
    """
    half = config.freq_dim // 2
    return (10000 ** (-torch.arange(half) / half) < 1 / 200).repeat(2).float()


def save_transformer(transformer: Transformer, folder: Path) -> None:
    config = transformer.config
    described = {
        "_class_name": "SkyReelsV2Transformer3DModel",
        "attention_head_dim": config.head_dim,
        "eps": config.eps,
        "ffn_dim": config.ffn_dim,
        "freq_dim": config.freq_dim,
        "in_channels": LATENT_CHANNELS,
        "inject_sample_info": config.fps_branch,
        "num_attention_heads": config.heads,
        "num_layers": config.layers,
        "out_channels": LATENT_CHANNELS,
        "patch_size": [1, PATCH, PATCH],
        "text_dim": config.text_dim,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described, indent=2) + "\n")
    tensors = {transformer_name(name): t for name, t in transformer.state_dict().items()}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})
