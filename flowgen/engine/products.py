"""Matrix products whose result must not be rounded to bfloat16."""

import torch
from torch import Tensor


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`[B, m, k] @ [B, k, n]` in float32.

    A GPU multiplies bfloat16 exactly and sums in float32, so asking it for the unrounded sum gives
    the float32 product at the speed of bfloat16. torch offers that on CUDA only.
    """
    if not left.is_cpu and left.dtype == torch.bfloat16:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
