"""Operations that one kind of device does better in another way than torch's usual one."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`[B, m, k] @ [B, k, n]` in float32.

    A GPU multiplies bfloat16 exactly and sums in float32, so asking it for the unrounded sum gives
    the float32 product at the speed of bfloat16. torch offers that on CUDA only.
    """
    if not left.is_cpu and left.dtype == torch.bfloat16:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def _is_plain_cpu(x: Tensor, weight: Any) -> bool:
    """On a CPU, and neither training nor compiling, which need torch's usual operators."""
    trains = x.requires_grad or weight.requires_grad
    return x.is_cpu and not trains and not torch.compiler.is_compiling()


def gelu_of(layer: nn.Module, x: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    """oneDNN applies it to each tile of the product, where torch's own takes as long as that."""
    if ONEDNN and x.dtype == torch.float32 and _is_plain_cpu(x, layer.weight):
        return torch.ops.mkldnn._linear_pointwise(
            x.contiguous(), layer.weight, layer.bias, "gelu", [], approximate
        )
    return F.gelu(layer(x), approximate=approximate)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last axis. torch fuses it only on a GPU, and on a CPU takes twice as long."""
    if not _is_plain_cpu(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)
