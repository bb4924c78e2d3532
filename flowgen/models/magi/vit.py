"""The VAE's two vision transformers, each for one tile. Tensors are named as in its checkpoint."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine.operations import gelu_of
from flowgen.models.geometry import LATENT_CHANNELS
from flowgen.models.magi.vae_config import VaeConfig


class Attention(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.qkv = nn.Linear(config.embed_dim, 3 * config.embed_dim)
        self.proj = nn.Linear(config.embed_dim, config.embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        # Not a layer norm: the epsilon is outside the root. Values are standardised too.
        heads = heads - heads.mean(-1, keepdim=True)
        deviation = torch.linalg.vector_norm(heads, dim=-1, keepdim=True) * heads.shape[-1] ** -0.5
        queries, keys, values = (heads / (deviation + 1e-5)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        width, hidden = config.embed_dim, int(config.embed_dim * config.mlp_ratio)
        self.attn = Attention(config) if config.attention else None
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(x) if self.attn else x
        return x + self.mlp["fc2"](gelu_of(self.mlp["fc1"], self.norm2(x), "none"))


class Trunk(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        self.cls_token = nn.Parameter(torch.zeros(1, 1, config.embed_dim))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + math.prod(config.grid), config.embed_dim))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.depth)))
        self.norm = nn.LayerNorm(config.embed_dim)

    def transform(self, cells: Tensor) -> Tensor:
        """`[B, F, h, w, width]` to the same shape."""
        shape = cells.shape[1:4]
        grid = self.pos_embed[:, 1:].unflatten(1, self.config.grid).movedim(-1, 1)
        positions = F.interpolate(grid, shape, mode="trilinear").movedim(1, -1)
        first = (self.cls_token + self.pos_embed[:, :1]).expand(len(cells), -1, -1)
        x = torch.cat([first, (cells + positions).flatten(1, 3)], dim=1)
        return self.norm(self.blocks(x))[:, 1:].unflatten(1, shape)


class Encoder(Trunk):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__(config)
        convolution = nn.Conv3d(3, config.embed_dim, config.patch, stride=config.patch)
        self.patch_embed = nn.ModuleDict({"proj": convolution})
        self.last_layer = nn.Linear(config.embed_dim, 2 * LATENT_CHANNELS)

    def forward(self, pixels: Tensor) -> Tensor:
        """`[B, 3, T, H, W]` to `[B, 32, F, h, w]`: the mean, then the log-variance."""
        if pixels.shape[2] == 1:
            pixels = pixels.expand(-1, -1, self.config.patch_length, -1, -1)
        cells = self.patch_embed["proj"](pixels).movedim(1, -1)
        return self.last_layer(self.transform(cells)).movedim(-1, 1)


class Decoder(Trunk):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__(config)
        self.proj_in = nn.Linear(LATENT_CHANNELS, config.embed_dim)
        self.last_layer = nn.Conv3d(config.embed_dim // math.prod(config.patch), 3, 3)

    def forward(self, latents: Tensor) -> Tensor:
        """`[B, 16, F, h, w]` to `[B, 3, 4F, H, W]`. A lone latent frame gives one frame."""
        cells = self.transform(self.proj_in(latents.movedim(1, -1)))
        cells = cells.unflatten(-1, (*self.config.patch, -1))
        # (B, frame, row, column, dt, dy, dx, channel) -> (B, channel, frame, dt, row, dy, ...)
        volume = cells.permute(0, 7, 1, 4, 2, 5, 3, 6).flatten(6).flatten(4, 5).flatten(2, 3)
        pixels = self.last_layer(F.pad(volume, (1,) * 6))
        return pixels[:, :, :1] if latents.shape[2] == 1 else pixels
