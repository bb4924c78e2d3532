"""The `kv.` settings, and the plan of one eviction. Neither needs torch."""

import math
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from flowgen.settings.section import Section

LAST_TOKENS = 50  # the queries that `token` granularity uses
GROUP = 32  # channels that are quantised on one scale


def group_size(head_dim: int) -> int:
    return math.gcd(head_dim, GROUP)


def row_bytes(head_dim: int, bits: int | None, itemsize: int) -> int:
    """Of one head's key or value. A group's scale takes four."""
    if bits is None:
        return head_dim * itemsize
    return head_dim * bits // 8 + 4 * head_dim // group_size(head_dim)


class KVSettings(Section):
    budget: int | None = Field(default=None, ge=1, le=10_000)  # chunks' worth of finished history
    key_granularity: Literal["token", "frame", "chunk"] = "token"  # what is kept or evicted whole
    query_granularity: Literal["token", "frame", "chunk"] = "chunk"  # whose attention counts
    mix_lambda: float = Field(default=0.07, ge=0, le=1)  # importance's share of the score
    bits: int | None = None

    @field_validator("bits")
    @classmethod
    def _can_be_packed(cls, bits: int | None) -> int | None:
        if bits not in (None, 4, 8):
            raise ValueError("it must be 8 or 4; leave it out for the model's own precision")
        return bits

    def queries(self, tokens: int, frame_tokens: int) -> int:
        """How many of a pass's tokens, from its end, score the history."""
        wanted = {"token": LAST_TOKENS, "frame": frame_tokens, "chunk": tokens}
        return min(tokens, wanted[self.query_granularity])


class Eviction(NamedTuple):
    """The history at the front of a store shrinks, and the rest moves up. All in chunks' worth."""

    finished: int
    kept: int
    capacity: int  # of the store afterwards
