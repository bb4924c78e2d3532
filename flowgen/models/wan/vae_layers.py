"""The Wan VAE's layers, for a video that arrives a few frames at a time.

Frames are `[T, H, W, C]` in the weights' dtype, the layout in which convolutions and norms are
fastest, and only two frames before each convolution are kept. Tensors have diffusers' names.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.optim.operations import rms_norm

EPSILON = 1e-20  # the model has none, but guards against a zero vector

Step = Callable[[Tensor, "CausalStream"], Tensor]


class CausalStream:
    """Runs layers and keeps their history. It takes one frame, then a latent frame's worth."""

    def __init__(self, layers: Iterable[Step]) -> None:
        self.layers = list(layers)
        self.history: dict[nn.Module, Tensor] = {}
        self.started = False

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self)
        self.started = True
        return x


class Convolution(nn.Conv3d):
    def forward(  # type: ignore[override]
        self, x: Tensor, stream: CausalStream, norm: "Norm | None" = None
    ) -> Tensor:
        """Convolve `x`, or `silu(norm(x))`, which is written directly after the history."""
        taps, stride, side = self.kernel_size[0], self.stride[0], self.kernel_size[1] // 2
        if taps == 1:
            return F.linear(x, self.weight.flatten(1), self.bias)
        if self not in stream.history:
            stream.history[self] = x.new_zeros(taps - 1, *x.shape[1:])
        history, new = stream.history[self], x
        x = new.new_empty(len(history) + len(new), *new.shape[1:])
        x[: len(history)] = history
        if norm is None:
            x[len(history) :] = new
        else:
            torch.ops.aten.silu.out(norm(new), out=x[len(history) :])
        history.copy_(x[stride - taps :])
        if not x.is_cpu:
            clip = x.permute(3, 0, 1, 2)[None]
            y = F.conv3d(clip, self.weight, self.bias, self.stride, (0, side, side))
            return y[0].permute(1, 2, 3, 0)
        # On a CPU, torch's three-dimensional convolution of one clip is many times slower.
        frames, span = x.permute(0, 3, 1, 2), len(x) - taps + 1
        y = F.conv2d(frames[:span:stride], self.weight[:, :, 0], self.bias, padding=side)
        for tap in range(1, taps):
            y += F.conv2d(frames[tap : tap + span : stride], self.weight[:, :, tap], padding=side)
        return y.permute(0, 2, 3, 1)


class Norm(nn.Module):
    """An RMS norm over channels. The checkpoint's gain has `axes` trailing axes of size 1."""

    def __init__(self, width: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width, *[1] * axes))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gamma.flatten(), EPSILON)


class Residual(nn.Module):
    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(in_dim), Convolution(in_dim, out_dim, 3)
        self.norm2, self.conv2 = Norm(out_dim), Convolution(out_dim, out_dim, 3)
        self.conv_shortcut = Convolution(in_dim, out_dim, 1) if in_dim != out_dim else None

    def forward(self, x: Tensor, stream: CausalStream) -> Tensor:
        y = self.conv2(self.conv1(x, stream, self.norm1), stream, self.norm2)
        return y.add_(self.conv_shortcut(x, stream) if self.conv_shortcut else x)


class Attention(nn.Module):
    """Single-head self-attention within each frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Norm(width, axes=2)
        self.to_qkv, self.proj = nn.Conv2d(width, 3 * width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, _: object) -> Tensor:
        tokens = self.norm(x).flatten(1, 2)[:, None]
        q, k, v = F.linear(tokens, self.to_qkv.weight.flatten(1), self.to_qkv.bias).chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(q, k, v).reshape(x.shape)
        return x + F.linear(attended, self.proj.weight.flatten(1), self.proj.bias)


class Downsample(nn.Module):
    """Halves the resolution. Here and in `Upsample`, the first frame is not resampled in time."""

    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": nn.Conv2d(width, width, 3, stride=2)})
        self.time_conv = Convolution(width, width, (3, 1, 1), (2, 1, 1)) if in_time else None

    def forward(self, x: Tensor, stream: CausalStream) -> Tensor:
        x = self.resample["1"](F.pad(x.permute(0, 3, 1, 2), (0, 1, 0, 1))).permute(0, 2, 3, 1)
        if self.time_conv and stream.started:
            return self.time_conv(x, stream)
        if self.time_conv:
            stream.history[self.time_conv] = x.clone()
        return x


class Upsample(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": nn.Conv2d(width, width // 2, 3, padding=1)})
        self.time_conv = Convolution(width, 2 * width, (3, 1, 1)) if in_time else None

    def forward(self, x: Tensor, stream: CausalStream) -> Tensor:
        if self.time_conv and stream.started:
            x = self.time_conv(x, stream).unflatten(3, (2, -1)).movedim(3, 1).flatten(0, 1)
        frames, bias = x.permute(0, 3, 1, 2), self.resample["1"].get_parameter("bias")
        y = F.conv_transpose2d(frames, self.kernel, bias, stride=2, padding=1)
        return y.permute(0, 2, 3, 1)

    @cached_property
    def kernel(self) -> Tensor:
        """Fuse 2x nearest upsampling and the 3x3 convolution into one transposed convolution.

        Pairs of taps meet the same pixel, so summing them leaves 4 products in place of 9.
        """
        taps = self.resample["1"].get_parameter("weight")
        sums = F.avg_pool2d(F.pad(taps.float(), (1, 1, 1, 1)), 2, stride=1) * 4
        kernel = sums.flip(2, 3).transpose(0, 1).to(taps.dtype)
        return kernel.contiguous(memory_format=torch.channels_last)
