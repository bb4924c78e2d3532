"""Operations that one kind of device does better in another way than torch's usual one."""

from functools import cache, partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine import onednn, trials

# The GPUs that failed the trial of `_unrounded_product`, as those before Ampere do.
_without_unrounded_products: set[torch.device] = set()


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
    offered = not left.is_cpu and left.device not in _without_unrounded_products
    if offered and left.dtype == torch.bfloat16:
        return _unrounded_product(left, right)
    if left.is_cpu and len(left) == 1:
        return linear(left.float(), right[0].T.float())
    return torch.bmm(left.float(), right.float())


def _unrounded_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right, out_dtype=torch.float32)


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


@cache
@torch.inference_mode()
def check_operations(device: torch.device) -> dict[str, trials.Verdict]:
    """Try the device's own operations on small tensors, and turn off those that fail."""
    if device.type == "cuda":
        left, right = trials.random_tensors(device, torch.bfloat16)(2, 2, 72, 64)
        case = (partial(_unrounded_product, left, right.mT), left.float() @ right.float().mT)
        if (verdict := trials.attempt([case], device)).failure:
            _without_unrounded_products.add(left.device)
        return {"bfloat16 products with a float32 result": verdict}
    if device.type == "cpu" and onednn.PRESENT:
        x, weight = trials.random_tensors(device, torch.float32)(2, 72, 64)
        case = (partial(onednn.linear, x, weight, None, "none"), F.gelu(x @ weight.T))
        if (verdict := trials.attempt([case], device)).failure:
            onednn.PRESENT = False
        return {"oneDNN's products": verdict}
    return {}
