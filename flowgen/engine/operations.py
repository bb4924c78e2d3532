"""Operations that one kind of device does better in another way than torch's usual one."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine import onednn


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if onednn.LEADS and onednn.repays(x, weight):
        return onednn.linear(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`[B, m, k] @ [B, k, n]` in float32.

    A GPU multiplies bfloat16 exactly and sums in float32, so asking it for the unrounded sum gives
    the float32 product at the speed of bfloat16. torch offers that on CUDA only.
    """
    if not left.is_cpu and left.dtype == torch.bfloat16:
        return torch.bmm(left, right, out_dtype=torch.float32)
    if left.is_cpu and len(left) == 1:
        return linear(left.float(), right[0].T.float())
    return torch.bmm(left.float(), right.float())


def gelu_of(layer: nn.Module, x: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    """torch's own GELU takes as long on a CPU as the product before it."""
    assert isinstance(layer, nn.Linear)
    if onednn.repays(x, layer.weight):
        return onednn.linear(x, layer.weight, layer.bias, approximate)
    return F.gelu(layer(x), approximate=approximate)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last axis. torch fuses it only on a GPU, and on a CPU takes twice as long."""
    if not onednn.takes(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)
