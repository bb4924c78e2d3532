"""The Wan 2.1 VAE from diffusers, between normalised latents and pixels in [-1, 1]."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from flowgen.engine.convolution import FramewiseConvolutions
from flowgen.errors import InputError
from flowgen.models.geometry import LATENT_CHANNELS
from flowgen.models.skyreels.names import vae_name
from flowgen.models.tensor_files import TensorFiles


class Vae:
    """`config` is None in the original layout, whose VAE is diffusers' default at some width."""

    def __init__(
        self,
        paths: list[Path],
        config: dict[str, Any] | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        files = TensorFiles(paths, vae_name if config is None else str)
        if config is None:
            config = {"base_dim": files.shape("encoder.conv_in.weight", rank=5)[0]}
        try:
            with torch.device("meta"):
                self.network = AutoencoderKLWan.from_config(config).eval().requires_grad_(False)
            stored, shape = self.network.config, (2, LATENT_CHANNELS, 1, 1, 1)
            statistics = torch.tensor([stored.latents_mean, stored.latents_std]).view(shape)
            if stored.patch_size or tuple(stored.temperal_downsample) != (False, True, True):
                raise ValueError("it does not compress 8 times in space and 4 times in time")
        except Exception as error:  # diffusers does not check a config before using it
            raise InputError(
                f"The config beside {files.place} is not a Wan 2.1 VAE's ({error}). Use the one "
                "that came with the checkpoint."
            ) from error
        files.check({name: tensor.shape for name, tensor in self.network.state_dict().items()})
        tensors = {name: files.read(name, torch.float32, device) for name in files.shapes}
        self.network.load_state_dict(tensors, assign=True)
        self.mean, self.std = statistics.to(device)
        self.dtype = dtype

    def encode(self, pixels: Tensor) -> Tensor:
        """`[3, 4F - 3, H, W]` to the posterior mean `[16, F, h, w]`."""
        with self._arithmetic():
            latents = self.network.encode(pixels[None]).latent_dist.mode()[0]
        return (latents.float() - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        """`[16, F, h, w]` to `[3, 4F - 3, H, W]`, clamped."""
        with self._arithmetic():
            return self.network.decode((latents * self.std + self.mean)[None]).sample[0].float()

    def _arithmetic(self) -> AbstractContextManager[object]:
        """On a GPU, bfloat16 convolutions as upstream has them, or true float32 without TF32."""
        if not self.mean.is_cuda:
            return FramewiseConvolutions()
        if self.dtype == torch.bfloat16:
            return torch.autocast("cuda", torch.bfloat16)
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
