"""SkyReels checkpoints that we make ourselves, in the Diffusers layout: random, and the mini."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file as save_data
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from flowgen.cache.signals import relative_change
from flowgen.models.geometry import LATENT_CHANNELS, PATCH
from flowgen.models.registry import MODELS
from flowgen.models.skyreels.config import SMALL, TransformerConfig
from flowgen.models.skyreels.names import transformer_name
from flowgen.models.skyreels.schedule import noise_levels
from flowgen.models.skyreels.transformer import Transformer

# Random checkpoints borrow the mini model's tokenizer, which gives one token a word. A hundred
# is our estimate for the default negative prompt under the real tokenizer.
PROMPT, NEGATIVE = "red " * 40, "blue " * 100
WEIGHTS = "diffusion_pytorch_model.safetensors"


@dataclass(frozen=True)
class Size:
    transformer: TransformerConfig
    text_encoder: dict[str, int]
    vae_width: int
    width: int
    height: int


SIZES = {
    "full": Size(
        SMALL,
        {"vocab_size": 256384, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24},
        vae_width=96,
        width=960,
        height=544,
    ),
    # A sixth of the width and of the tokens keeps the real ratio of attention to the rest.
    "scale": Size(
        replace(SMALL, dim=256, heads=2, ffn_dim=1536, layers=2, text_dim=256),
        {"vocab_size": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1},
        vae_width=4,
        width=320,
        height=272,
    ),
}
SIZES["small"] = replace(SIZES["scale"], width=48, height=32)


def slow_frequencies(config: TransformerConfig) -> Tensor:
    """A mask `[freq_dim]` of the sinusoids that turn by under a radian in 200 timesteps.

    A time embedding that reads only these changes smoothly from step to step, as the caches'
    signal assumes.
    """
    half = config.freq_dim // 2
    return (10000 ** (-torch.arange(half) / half) < 1 / 200).repeat(2).float()


@torch.no_grad()
def write_random_checkpoint(folder: Path, size: Size, device: str, dtype: torch.dtype) -> None:
    """`device` only makes the random numbers; each part is moved off it once it is filled.

    With `meta` there are none, and the files are sparse.
    """
    torch.manual_seed(0)
    with torch.device("meta"):
        transformer = Transformer(size.transformer)
        encoder = UMT5EncoderModel(
            UMT5Config(d_model=size.transformer.text_dim, **size.text_encoder)
        )
        vae = AutoencoderKLWan(base_dim=size.vae_width)

    transformer.load_state_dict(random_state(transformer, device, torch.float32), assign=True)
    if device != "meta":
        _smooth_time(transformer)
    save_transformer(transformer.to(dtype), folder / "transformer")
    for part in ("text_encoder", "vae", "tokenizer"):
        (folder / part).mkdir(exist_ok=True)
    state = random_state(encoder, device, dtype)
    save_file(state, folder / "text_encoder" / "model.safetensors")
    save_file(random_state(vae, device, torch.float32), folder / "vae" / WEIGHTS)
    vae.save_config(folder / "vae")
    tokenizer = Path("tokenizer", "tokenizer.json")
    shutil.copyfile(MODELS["skyreels-mini"].source / tokenizer, folder / tokenizer)


def random_state(network: nn.Module, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights that keep activations near unit size, so that nothing overflows."""
    state = {}
    for name, weight in network.named_parameters():
        tensor = torch.randn(weight.shape, device=device, dtype=dtype)
        if name.endswith("bias"):
            tensor *= 0.02
        elif weight.ndim == 1 or name.endswith("gamma"):
            tensor.fill_(1)
        else:
            tensor *= weight[0].numel() ** -0.5
        state[name] = tensor if tensor.is_meta else tensor.cpu()
    return state


def save_file(tensors: dict[str, Tensor], path: Path, metadata: Any = None) -> None:
    """Tensors without data become a hole in the file."""
    if not any(tensor.is_meta for tensor in tensors.values()):
        return save_data(tensors, path, metadata)
    header, size = {}, 0
    for name, tensor in tensors.items():
        kind = "BF16" if tensor.dtype == torch.bfloat16 else "F32"
        place = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    return None


def _smooth_time(transformer: Transformer) -> None:
    """Fit the published schedule's signal into the range of the 1.3B polynomial, up to 0.1."""
    weight = transformer.time_embedding.get_parameter("0.weight")
    weight.mul_(slow_frequencies(transformer.config))
    last_two = torch.tensor(noise_levels(50, 8)[1][-2:])  # the largest step
    for _ in range(20):
        before, now = transformer.time(last_two, fps=24)[1]
        weight.mul_(0.095 / relative_change(now, before))


def save_transformer(transformer: Transformer, folder: Path) -> None:
    config = transformer.config
    described: dict[str, Any] = {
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
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
