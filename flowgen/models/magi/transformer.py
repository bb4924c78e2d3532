"""The MAGI-1 transformer. It holds weights only, and evaluates one chunk at a time.

Time runs from 0, noise, to 1, clean. `names.py` has each tensor's name in a checkpoint.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine.attention import AttendAt
from flowgen.engine.layers import PLAIN, Blocks, Execution
from flowgen.engine.operations import linear
from flowgen.models.geometry import LATENT_CHANNELS, PATCH, PATCH_VALUES
from flowgen.models.magi.config import FREQUENCIES, TransformerConfig
from flowgen.models.magi.layer import Layer, OffsetNorm
from flowgen.models.patches import to_patches


def _rates() -> Tensor:
    """The sinusoid's frequencies, the same on every processor.

    The last bit of a float32 `exp` is not, and the reference's velocity moves by 1e-4 with it.
    These are the values of MKL's generic code, as in the reference outputs that the tests hold:
    the nearest float32, but for two near ties that fall the other way.
    """
    half, ties = FREQUENCIES // 2, [12, 106]
    exact = (-math.log(10000) * torch.arange(half, dtype=torch.float32) / half).double().exp()
    rates = exact.float()
    rates[ties] = rates.nextafter((exact > rates).float())[ties]
    return rates


class Transformer(nn.Module):
    bands: Tensor

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        dim, cond, patch = config.dim, config.cond_dim, (1, PATCH, PATCH)
        self.patches = nn.Conv3d(config.channels, dim, patch, stride=patch, bias=False)
        self.time = nn.Sequential(nn.Linear(FREQUENCIES, cond), nn.SiLU(), nn.Linear(cond, cond))
        self.null_caption = nn.Parameter(torch.zeros(config.text_len, config.text_dim))
        self.text_projection = nn.Linear(config.text_dim, dim)
        self.text_condition = nn.Linear(config.text_dim, cond)
        self.register_buffer("bands", torch.zeros(config.head_dim // 8))
        self.blocks = Blocks(Layer(config) for _ in range(config.layers))
        self.final_norm = OffsetNorm(dim, config.eps)
        self.head = nn.Linear(dim, PATCH * PATCH * config.channels, bias=False)

    @property
    def layers(self) -> list[Layer]:
        return [block for block in self.blocks if isinstance(block, Layer)]

    @property
    def dtype(self) -> torch.dtype:
        return self.layers[0].out.weight.dtype

    def cast(self, dtype: torch.dtype) -> "Transformer":
        """As the reference does: the layers' matrices and input norms. The rest stays float32."""
        for part in self.blocks.modules():
            if isinstance(part, nn.Linear) or type(part) is nn.LayerNorm:
                part.to(dtype)
        return self

    def condition(self, times: Tensor, codes: Tensor | None, rows: list[int]) -> Tensor:
        """`[K, cond_dim]` for K times, step-size codes and rows of the null caption."""
        rates = _rates()

        def embed(values: Tensor) -> Tensor:
            # On the CPU in the reference's order: angles reach 32,000, where the last bit shows.
            angles = values[:, None].float() * rates * 1000
            sinusoid = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.dtype)
            return self.time(sinusoid.to(self.bands))

        time = embed(times) if codes is None else embed(times) + embed(codes)
        return (time + self.text_condition(self.null_caption[rows])).to(self.dtype)

    def gates(self, condition: Tensor) -> Tensor:
        """Float32 `[layers, K, 2, D]`"""
        gates = torch.stack([layer.gates(F.silu(condition)) for layer in self.blocks.in_turn()])
        return gates.float().tanh().to(self.dtype).float().unflatten(-1, (2, -1))

    def text(self, rows: Tensor) -> Tensor:
        """Text `[B, rows, text_dim]` to keys and values `[layers, 2, B, G, rows, d]`."""
        projected = F.silu(self.text_projection(rows)).to(self.dtype)
        return torch.stack([layer.text_keys(projected) for layer in self.blocks.in_turn()])

    def embed(self, latents: Tensor) -> Tensor:
        """Latents `[B, 16, F, h, w]` to float32 tokens `[B, n, D]`."""
        # Where the network takes two copies of the latents, the sum of its halves takes one.
        weight = self.patches.weight.view(self.config.dim, -1, PATCH_VALUES).sum(1)
        return linear(to_patches(latents * self.config.rescale).flatten(1, 2), weight)

    def forward(
        self,
        x: Tensor,
        gates: Tensor,
        rotation: Tensor,
        text: Tensor | Sequence[Sequence[Tensor]],
        attend: AttendAt,
        keys_only: bool = False,
        execution: Execution = PLAIN,
    ) -> Tensor:
        """Tokens through all layers, or with `keys_only` as far as the last keys and values."""
        x = x.to(self.dtype)
        for index, block in enumerate(self.blocks.in_turn()):
            stops = keys_only and index == self.config.layers - 1
            own = partial(attend, index)
            x = block(x, gates[index], rotation, text[index], own, stops, execution)
        return x

    def velocity(self, x: Tensor) -> Tensor:
        """Tokens `[B, n, D]` to the float32 velocity of their patches, `[B, n, 64]`."""
        weight = self.head.weight.unflatten(0, (PATCH * PATCH, -1))[:, :LATENT_CHANNELS]
        return linear(self.final_norm(x), weight.flatten(0, 1)) / self.config.rescale
