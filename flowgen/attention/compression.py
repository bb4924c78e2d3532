"""FlowCache's KV compression keeps the keys that are attended to most and are least redundant.

Each head chooses by itself. Keys are `[heads, L, d]`. Queries are `[heads, Q, g, d]`, where g
query heads share a key head. Scores are float32, since in bfloat16 many would tie.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flowgen.config.schema import KVSettings
from flowgen.optim.compiling import call as plain_call
from flowgen.optim.operations import float32_product

POOL = 7  # a key counts as important as the best of this many neighbours
MAX_LOGITS = 2**24  # held at once; all of them would be billions


def attention_sums(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the attention that each key gets, with a group's heads merged by their largest logit.

    On a GPU, a fused kernel takes its place and does not write the logits out.
    """
    heads, _, group, width = queries.shape
    total = keys.new_zeros(keys.shape[:2], dtype=torch.float32)
    for part in queries.split(max(1, MAX_LOGITS // (heads * group * keys.shape[1])), dim=1):
        logits = float32_product(part.flatten(1, 2), keys.mT).unflatten(1, (-1, group))
        largest = logits.amax(2) if group > 1 else logits[:, :, 0]
        total += largest.mul_(width**-0.5).softmax(-1).sum(1)
    return total


def trial_case(draw: Callable[..., Tensor], tokens: int, group: int, width: int) -> tuple[Any, Any]:
    """Return `attention_sums` with arguments for a trial of its fused kernel."""
    return attention_sums, (draw(2, tokens, group, width), draw(2, 3 * tokens, width)[:, tokens:])


def importance(queries: Tensor, keys: Tensor, call: Callable[..., Any] = plain_call) -> Tensor:
    """Return each key's mean attention, or that of a neighbour if it is higher."""
    mean = call(attention_sums, queries, keys) / queries.shape[1]
    return F.max_pool1d(mean, POOL, stride=1, padding=POOL // 2)


def redundancy(keys: Tensor) -> Tensor:
    """Return a softmax over each key's mean cosine to the others, computed from their sum."""
    units = keys.float()
    units = units / (units.norm(dim=-1, keepdim=True) + 1e-8)
    return (((units * units.sum(1, keepdim=True)).sum(-1) - 1) / keys.shape[1]).softmax(-1)


def scores(
    queries: Tensor,
    keys: Tensor,
    mix_lambda: float,
    run: int,
    call: Callable[..., Any] = plain_call,
) -> Tensor:
    """Return the mean score of each `run` of consecutive keys, `[heads, L / run]`."""
    each = mix_lambda * importance(queries, keys, call) - (1 - mix_lambda) * redundancy(keys)
    return each.unflatten(1, (-1, run)).mean(2)


def survivors(
    settings: KVSettings,
    queries: Tensor,
    keys: Tensor,
    count: int,
    frame_tokens: int,
    chunk_tokens: int,
    call: Callable[..., Any] = plain_call,
) -> Tensor:
    """Return the kept keys' indices `[heads, count]`, best first, which affects later pooling."""
    run = {"token": 1, "frame": frame_tokens, "chunk": chunk_tokens}[settings.key_granularity]
    best = scores(queries, keys, settings.mix_lambda, run, call).topk(count // run).indices
    return (run * best[..., None] + torch.arange(run, device=keys.device)).flatten(1)
