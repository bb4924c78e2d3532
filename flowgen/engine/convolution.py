"""Three-dimensional convolutions that are fast on a CPU.

For one small clip, torch passes over oneDNN and runs a fallback that is many times slower, and
decoding then takes longer than sampling. Its two-dimensional convolution has no such gap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FramewiseConvolutions(TorchFunctionMode):
    """Within this context, `nn.Conv3d` modules convolve frame by frame."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.conv3d and len(args) == 7 and args[4:] == ((0, 0, 0), (1, 1, 1), 1):
            return _convolve(*args[:4])  # no padding, dilation or groups
        return func(*args, **(kwargs or {}))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    """The frames under the kernel become channels, and the output frames a batch."""
    # (batch, channel, frame, y, x, tap) -> (batch and frame, y, x, tap and channel)
    taps = x.unfold(2, weight.shape[2], stride[0]).permute(0, 2, 3, 4, 5, 1)
    frames = taps.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
    result = F.conv2d(frames, weight.transpose(1, 2).flatten(1, 2), bias, tuple(stride[1:]))
    return result.unflatten(0, (len(x), -1)).transpose(1, 2)
