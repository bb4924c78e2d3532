"""The `kv.` settings, and the plan of one eviction. Neither needs torch."""

from typing import Literal, NamedTuple

from pydantic import Field

from flowgen.settings.section import Section

LAST_TOKENS = 50  # the queries that `token` granularity uses


class KVSettings(Section):
    budget: int | None = Field(default=None, ge=1, le=10_000)  # chunks' worth of finished history
    key_granularity: Literal["token", "frame", "chunk"] = "token"  # what is kept or evicted whole
    query_granularity: Literal["token", "frame", "chunk"] = "chunk"  # whose attention counts
    mix_lambda: float = Field(default=0.07, ge=0, le=1)  # importance's share of the score

    def queries(self, tokens: int, frame_tokens: int) -> int:
        """How many of a pass's tokens, from its end, score the history."""
        wanted = {"token": LAST_TOKENS, "frame": frame_tokens, "chunk": tokens}
        return min(tokens, wanted[self.query_granularity])


class Eviction(NamedTuple):
    """The history at the front of a store shrinks, and the rest moves up. All in chunks' worth."""

    finished: int
    kept: int
    capacity: int  # of the store afterwards
