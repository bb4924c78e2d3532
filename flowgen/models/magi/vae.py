"""MAGI's VAE, between scaled latents and pixels in [-1, 1].

It always works on tiles. They change the result, so they are part of the model and no setting.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from flowgen.engine.convolution import FramewiseConvolutions
from flowgen.models.geometry import LATENT_CHANNELS, TIME_STRIDE
from flowgen.models.magi.config import TILE_FRAMES
from flowgen.models.magi.vae_config import VaeConfig
from flowgen.models.magi.vit import Decoder, Encoder, Trunk
from flowgen.models.tensor_files import TensorFiles

T = TypeVar("T", bound=Trunk)


class Vae:
    """`tile` is a tile's side in latent cells. Neighbours overlap by a quarter."""

    def __init__(
        self,
        files: TensorFiles,
        config: VaeConfig,
        scale: float,
        device: torch.device,
        dtype: torch.dtype,
        tile: int = 32,
    ) -> None:
        self.files, self.config, self.scale = files, config, scale
        self.device, self.dtype, self.tile = device, dtype, tile
        with torch.device("meta"):
            both = torch.nn.ModuleDict({"encoder": Encoder(config), "decoder": Decoder(config)})
        files.check({name: tensor.shape for name, tensor in both.state_dict().items()})
        self.decoder = self._load(Decoder, "decoder")

    @cached_property
    def encoder(self) -> Encoder:
        """Loaded only for a run that starts from a picture or a clip."""
        return self._load(Encoder, "encoder")

    def encode(self, pixels: Tensor) -> Tensor:
        """`[3, T, H, W]` to the posterior mean `[16, F, h, w]`."""
        side = self.tile * self.config.patch_size
        parts = [
            self._tiled(lambda x: self.encoder(x)[:, :LATENT_CHANNELS], part, side, self.tile, True)
            for part in pixels.split(TILE_FRAMES * TIME_STRIDE, dim=1)
        ]
        return torch.cat(parts, dim=1) * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """`[16, F, h, w]` to `[3, T, H, W]`, not clamped."""
        side = self.tile * self.config.patch_size
        parts = (latents / self.scale).split(TILE_FRAMES, dim=1)
        return torch.cat([self._tiled(self.decoder, p, self.tile, side, False) for p in parts], 1)

    def _tiled(
        self, network: Callable[[Tensor], Tensor], x: Tensor, taken: int, made: int, chained: bool
    ) -> Tensor:
        """Tiles of `taken` a side become `made`, and fade in from those above and to the left.

        With `chained`, as in the reference's encoder, a tile fades from neighbours that have
        already been blended. Its decoder takes them as they came from the network.
        """
        stride, kept = taken * 3 // 4, made * 3 // 4
        rows: list[Tensor] = []
        above: list[Tensor] = []
        for top in range(0, x.shape[2], stride):
            current: list[Tensor] = []
            cells = []
            for column, left in enumerate(range(0, x.shape[3], stride)):
                with FramewiseConvolutions() if x.is_cpu else nullcontext():
                    part = x[None, :, :, top : top + taken, left : left + taken].to(self.dtype)
                    tile = raw = network(part)[0].float()
                tile = _blend(above[column], tile, made - kept, dim=2) if above else tile
                tile = _blend(current[-1], tile, made - kept, dim=3) if current else tile
                current.append(tile if chained else raw)
                cells.append(tile[:, :, :kept, :kept])
            above = current
            rows.append(torch.cat(cells, dim=3))
        return torch.cat(rows, dim=2)

    def _load(self, kind: type[T], prefix: str) -> T:
        with torch.device("meta"):
            network = kind(self.config).requires_grad_(False)
        names = network.state_dict()
        tensors = {n: self.files.read(f"{prefix}.{n}", self.dtype, self.device) for n in names}
        network.load_state_dict(tensors, assign=True)
        return network


def _blend(neighbour: Tensor, tile: Tensor, width: int, dim: int) -> Tensor:
    width = min(width, neighbour.shape[dim], tile.shape[dim])
    ramp = (torch.arange(width, device=tile.device) / width).view(-1, *(1,) * (3 - dim))
    edge, rest = tile.tensor_split([width], dim)
    return torch.cat([neighbour.narrow(dim, -width, width).lerp(edge, ramp), rest], dim)
