"""The SkyReels-V2 Diffusion Forcing transformer. It holds weights only.

A forward pass is `embed`, `forward` and `velocity`, kept apart because a cache replaces the
middle one. Tensors are named as in the original checkpoints.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from flowgen.engine.attention import AttendAt
from flowgen.engine.layers import PLAIN, Blocks, Execution
from flowgen.engine.operations import Linear, linear
from flowgen.models.geometry import LATENT_CHANNELS, PATCH, PATCH_VALUES
from flowgen.models.patches import from_patches, to_patches
from flowgen.models.skyreels.config import TransformerConfig
from flowgen.models.skyreels.layer import Layer, Text, TextKeys, modulate

TIME_NETWORKS = ("time_", "fps_")


def runs_in_float32(name: str) -> bool:
    """Whether a weight is used in float32 arithmetic whatever the model's dtype."""
    return name.startswith((*TIME_NETWORKS, "head.")) or "norm" in name or "modulation" in name


class Head(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 2, dim))
        self.head = Linear(dim, PATCH_VALUES)


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        dim, patch = config.dim, (1, PATCH, PATCH)
        self.patch_embedding = nn.Conv3d(LATENT_CHANNELS, dim, patch, stride=patch)
        self.text_embedding = nn.Sequential(
            nn.Linear(config.text_dim, dim), nn.GELU(approximate="tanh"), nn.Linear(dim, dim)
        )
        self.time_embedding = nn.Sequential(
            nn.Linear(config.freq_dim, dim), nn.SiLU(), nn.Linear(dim, dim)
        )
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(dim, 6 * dim))
        if config.fps_branch:
            # Its own initialisation would import torch's compiler on the meta device: two seconds.
            self.fps_embedding = nn.Embedding.from_pretrained(torch.zeros(2, dim), freeze=False)
            self.fps_projection = nn.Sequential(
                nn.Linear(dim, dim), nn.SiLU(), nn.Linear(dim, 6 * dim)
            )
        self.blocks = Blocks(Layer(config) for _ in range(config.layers))
        self.head = Head(dim)

    @property
    def dtype(self) -> torch.dtype:
        return self.patch_embedding.weight.dtype

    def time(self, timesteps: Tensor, fps: float) -> tuple[Tensor, Tensor]:
        """The head's embedding `[..., D]` and the layers' modulation `[..., 6, D]`, in float32."""
        half = self.config.freq_dim // 2
        rates = 10000 ** (-torch.arange(half, dtype=torch.float64) / half)
        angles = timesteps.cpu()[..., None] * rates
        sinusoid = torch.cat([angles.cos(), angles.sin()], dim=-1).to(self.dtype).float()
        embedding = self.time_embedding(sinusoid.to(next(self.time_embedding.parameters()).device))
        modulation = self.time_projection(embedding)
        if self.config.fps_branch:
            row = self.fps_embedding.weight[0 if fps == 16 else 1]
            modulation = modulation + self.fps_projection(row)
        return embedding, modulation.unflatten(-1, (6, -1))

    def text(self, prompts: Sequence[Tensor], length: int = 0) -> list[TextKeys]:
        """Each layer's text keys and values, from one `[tokens, text_dim]` tensor per branch.

        The model attends to zero rows up to `text_len`. They are all alike, so past the longest
        prompt, or `length`, one row stands for the z that remain, with ln z added to its logit.
        """
        rows = pad_sequence(list(prompts), batch_first=True).to(self.patch_embedding.weight)
        rows = F.pad(rows, (0, 0, 0, max(length - rows.shape[1], 0)))
        padding = self.config.text_len - rows.shape[1]
        bias = None
        if padding:
            rows = F.pad(rows, (0, 0, 0, 1))
            # bfloat16 would miss z by up to 1.6%, so the other logits move by the rounding error.
            rounded = torch.tensor(math.log(padding), dtype=rows.dtype).item()
            bias = rows.new_full((1, 1, 1, rows.shape[1]), rounded - math.log(padding))
            bias[..., -1] = rounded
        context = self.text_embedding(rows)
        pairs = (block.cross_attn.keys_and_values(context) for block in self.blocks.in_turn())
        return [TextKeys(keys, values, bias) for keys, values in pairs]

    @property
    def layers(self) -> list[Layer]:
        return [block for block in self.blocks if isinstance(block, Layer)]

    def embed(self, latents: Tensor) -> Tensor:
        """Latents `[B, 16, F, h, w]` to tokens `[B, F, S, D]`."""
        patches = to_patches(latents.to(self.dtype))
        return linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        rotation: Tensor,
        text: Sequence[Text],
        attend: AttendAt,
        keep: slice = slice(None),
        execution: Execution = PLAIN,
    ) -> Tensor:
        """Tokens through all layers. Frames outside `keep` stop at the last keys and values."""
        for index, block in enumerate(self.blocks.in_turn()):
            kept = keep if index == self.config.layers - 1 else slice(None)
            x = block(x, modulation, rotation, text[index], partial(attend, index), kept, execution)
        return x

    def velocity(self, x: Tensor, embedding: Tensor, rows: int) -> Tensor:
        """Tokens `[B, F, S, D]` to a float32 velocity `[B, 16, F, h, w]` of `rows` token rows.

        `embedding` is `[1 or B, 1 or F, D]`.
        """
        shift, scale = (self.head.modulation + embedding[:, :, None])[:, :, :, None].unbind(2)
        patches = self.head.head(modulate(x.float(), shift, scale, self.config.eps))
        return from_patches(patches, rows)
