"""Keys and values as 8-bit or 4-bit steps between the ends of each group of channels.

A token's codes and scales are one row of bytes. So a token step, an eviction or an offload moves
rows as it would unquantised ones, and nothing is ever rounded twice.
"""

import torch
from torch import Tensor

from flowgen.kv.settings import group_size


def quantise(x: Tensor, bits: int) -> Tensor:
    """`[..., d]` to uint8 rows: the codes, then each group's low end and step in bfloat16."""
    groups, top = x.unflatten(-1, (-1, group_size(x.shape[-1]))).float(), 2**bits - 1
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    low = low.bfloat16()
    step = ((high - low) / top).clamp_(min=1e-30).bfloat16()
    codes = (groups - low).div_(step).round_().clamp_(0, top).to(torch.uint8).flatten(-2)
    if bits == 4:
        first, second = codes.chunk(2, dim=-1)
        codes = first | (second << 4)
    scales = torch.cat([low, step], dim=-1).flatten(-2).contiguous().view(torch.uint8)
    return torch.cat([codes, scales], dim=-1)


def dequantise(rows: Tensor, bits: int, width: int, dtype: torch.dtype) -> Tensor:
    codes, scales = rows.tensor_split([width * bits // 8], dim=-1)
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    scales = scales.contiguous().view(torch.bfloat16).to(dtype).unflatten(-1, (-1, 2))
    groups = codes.unflatten(-1, (-1, group_size(width)))
    return torch.addcmul(scales[..., :1], groups, scales[..., 1:]).flatten(-2)
