"""Runs the Wan VAE's layers over a video that arrives a few frames at a time.

diffusers' modules supply the weights. Its own loop keeps the whole video and widens every
activation to float32. Here frames are `[T, H, W, C]` in the weights' dtype, the layout in which
convolutions and norms are fastest, and only two frames before each convolution are kept.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

EPSILON = 1e-20  # the model has none, but guards against a zero vector


class CausalStream:
    """The first call takes one frame, and each later one a latent frame's worth."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.layers = list(layers)
        self.history: dict[nn.Module, Tensor] = {}
        self.started = False

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self._apply(layer, x)
        self.started = True
        return x

    def _apply(self, layer: nn.Module, x: Tensor) -> Tensor:
        if isinstance(layer, wan.WanResidualBlock):
            y = self._convolve(layer.conv1, _activate(layer.norm1, x))
            y = _activate(layer.norm2, y)
            return self._convolve(layer.conv2, y).add_(self._apply(layer.conv_shortcut, x))
        if isinstance(layer, wan.WanCausalConv3d):
            return self._convolve(layer, x)
        if isinstance(layer, wan.WanRMS_norm):
            return _activate(layer, x)
        if isinstance(layer, wan.WanResample):
            return self._resample(layer, x)
        if isinstance(layer, wan.WanAttentionBlock):
            return _attend(layer, x)
        return layer(x)

    def _convolve(self, layer: nn.Conv3d, x: Tensor) -> Tensor:
        taps, stride = layer.kernel_size[0], layer.stride[0]
        if taps == 1:
            return F.linear(x, layer.weight.flatten(1), layer.bias)
        if layer not in self.history:
            self.history[layer] = x.new_zeros(taps - 1, *x.shape[1:])
        x = torch.cat([self.history[layer], x])
        self.history[layer].copy_(x[stride - taps :])
        side = layer.kernel_size[1] // 2
        if not x.is_cpu:
            clip = x.permute(3, 0, 1, 2)[None]
            y = F.conv3d(clip, layer.weight, layer.bias, layer.stride, (0, side, side))
            return y[0].permute(1, 2, 3, 0)
        # On a CPU, torch's three-dimensional convolution of one clip is many times slower.
        frames, span = x.permute(0, 3, 1, 2), len(x) - taps + 1
        y = F.conv2d(frames[:span:stride], layer.weight[:, :, 0], layer.bias, padding=side)
        for tap in range(1, taps):
            y += F.conv2d(frames[tap : tap + span : stride], layer.weight[:, :, tap], padding=side)
        return y.permute(0, 2, 3, 1)

    def _resample(self, layer: wan.WanResample, x: Tensor) -> Tensor:
        """A video's first frame is never resampled in time."""
        if layer.mode == "upsample3d" and self.started:
            x = self._convolve(layer.time_conv, x).unflatten(3, (2, -1)).movedim(3, 1).flatten(0, 1)
        frames = x.permute(0, 3, 1, 2)
        if layer.mode.startswith("up"):
            frames = F.interpolate(frames, scale_factor=2)
        else:
            frames = F.pad(frames, (0, 1, 0, 1))
        x = layer.resample[1](frames).permute(0, 2, 3, 1)
        if layer.mode == "downsample3d" and self.started:
            return self._convolve(layer.time_conv, x)
        if layer.mode == "downsample3d":
            self.history[layer.time_conv] = x.clone()
        return x


def _normalise(norm: wan.WanRMS_norm, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.gamma.flatten(), EPSILON)


def _activate(norm: wan.WanRMS_norm, x: Tensor) -> Tensor:
    return F.silu(_normalise(norm, x), inplace=True)


def _attend(layer: wan.WanAttentionBlock, x: Tensor) -> Tensor:
    """One head over each frame."""
    tokens = _normalise(layer.norm, x).flatten(1, 2)[:, None]
    q, k, v = F.linear(tokens, layer.to_qkv.weight.flatten(1), layer.to_qkv.bias).chunk(3, dim=-1)
    attended = F.scaled_dot_product_attention(q, k, v).reshape(x.shape)
    return x + F.linear(attended, layer.proj.weight.flatten(1), layer.proj.bias)
