"""FlowCache's KV compression keeps the keys that are attended to most and are least redundant.

Each head chooses by itself. Keys are `[heads, L, d]`. Queries are `[heads, Q, g, d]`, where g
query heads share a key head. Scores are float32, since in bfloat16 many would tie.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from flowgen.config.schema import KVSettings
from flowgen.optim.operations import float32_product

POOL = 7  # a key counts as important as the best of this many neighbours
MAX_LOGITS = 2**24  # held at once; all of them would be billions


def importance(queries: Tensor, keys: Tensor) -> Tensor:
    """Return each key's mean attention, with a group's heads merged by their largest logit."""
    heads, count, group, width = queries.shape
    total = keys.new_zeros(keys.shape[:2], dtype=torch.float32)
    for part in queries.split(max(1, MAX_LOGITS // (heads * group * keys.shape[1])), dim=1):
        logits = float32_product(part.flatten(1, 2), keys.mT).unflatten(1, (-1, group))
        total += logits.amax(2).mul_(width**-0.5).softmax(-1).sum(1)
    return F.max_pool1d(total / count, POOL, stride=1, padding=POOL // 2)


def redundancy(keys: Tensor) -> Tensor:
    """Return a softmax over each key's mean cosine to the others, computed from their sum."""
    units = keys.float()
    units = units / (units.norm(dim=-1, keepdim=True) + 1e-8)
    return (((units * units.sum(1, keepdim=True)).sum(-1) - 1) / keys.shape[1]).softmax(-1)


def scores(queries: Tensor, keys: Tensor, mix_lambda: float, run: int) -> Tensor:
    """Return the mean score of each `run` of consecutive keys, `[heads, L / run]`."""
    each = mix_lambda * importance(queries, keys) - (1 - mix_lambda) * redundancy(keys)
    return each.unflatten(1, (-1, run)).mean(2)


def survivors(
    settings: KVSettings,
    queries: Tensor,
    keys: Tensor,
    count: int,
    frame_tokens: int,
    chunk_tokens: int,
) -> Tensor:
    """Return the kept keys' indices `[heads, count]`, best first, which affects later pooling."""
    run = {"token": 1, "frame": frame_tokens, "chunk": chunk_tokens}[settings.key_granularity]
    best = scores(queries, keys, settings.mix_lambda, run).topk(count // run).indices
    return (run * best[..., None] + torch.arange(run, device=keys.device)).flatten(1)
