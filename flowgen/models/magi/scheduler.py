"""Turns a policy's decisions into MAGI's passes and into changes to its KV cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from flowgen.attention.layout import Eviction
from flowgen.caching.costs import Iteration
from flowgen.caching.policy import Decisions
from flowgen.models.magi.config import CHUNK, PROMPTED, UNPROMPTED
from flowgen.models.magi.schedule import Schedule
from flowgen.models.passes import ChunkScheduler, Needed, Pass, Share, Work

if TYPE_CHECKING:
    from torch import Tensor


# The KV cache's branches. MAIN writes the history: a distilled model's only pass, or a base
# model's without the prompt. GUIDED is a base model's pass with the prompt.
MAIN, GUIDED = 0, 1


class Condition(NamedTuple):
    reads_prompt: bool  # otherwise a pass's text is the null caption
    null_row: int  # the row of the null caption in its adaLN condition


MagiPass: TypeAlias = Pass[Condition]


class MagiScheduler(ChunkScheduler):
    """Schedules a video as one window, in which a few chunks are active and each ends in turn."""

    saved = ("evicted",)

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.settings = schedule, schedule.settings
        self.iterations, self.sigmas = schedule.iterations, schedule.sigmas
        self.outputs = schedule.chunks - schedule.first
        # Every `lag` iterations a chunk enters, and what the others see of the history changes.
        self.anchors = range(0, schedule.iterations, schedule.lag)
        self.compresses = self.settings.kv.budget is not None
        self.evicted = schedule.unseen  # slots by which every chunk lies earlier in the KV cache

    def iteration(self, index: int) -> Iteration:
        return self.schedule.iteration(index)

    def passes(self, iteration: Iteration, decisions: Decisions) -> list[Work]:
        oldest, newest = min(iteration.steps), max(iteration.steps)
        chosen = {  # each chunk that computes, with its tokens if not all
            chunk: None if isinstance(selection := decisions[chunk, 0], bool) else selection
            for chunk, step in iteration.steps.items()
            if decisions[chunk, 0] is not False or step == 0  # it has nothing to reuse yet
        }
        evicts = iteration.steps[newest] == 0 and self._is_full(newest)

        before: list[Work] = list(self._prefix()) if iteration.index == 0 else []
        after: list[Work] = []
        if oldest > self.schedule.first and iteration.index % self.schedule.lag == 0:
            cleans = self.settings.cache.finished_kv != "last_step"
            before += [self._pass(oldest - 1, None, MAIN)] if cleans else []
            guided = any(self._guides(chunk, iteration) for chunk in chosen)
            if guided and cleans and not (evicts and self.compresses):
                # For this one step the reference lets the guided pass see a version of its own.
                before.append(self._pass(oldest - 1, None, GUIDED))
                after += self._share(oldest - 1 - evicts)
            else:
                before += self._share(oldest - 1)
        if evicts:
            before.append(self._evict(oldest))

        passes: list[MagiPass] = []
        for chunk, tokens in chosen.items():
            passes += self._step_passes(chunk, iteration, tokens)
        if self.compresses and self._is_full(newest + 1):
            whole = [n for n, p in enumerate(passes) if p.share and p.tokens is None]
            for last in whole[-1:]:
                passes[last] = replace(passes[last], keeps_queries=True)
        return [*before, *passes, *after]

    def probe(self, iteration: Iteration, chunk: int, layers: int) -> MagiPass:
        return self._pass(chunk, iteration.steps[chunk], MAIN).as_probe(layers)

    def _prefix(self) -> Iterator[Work]:
        for chunk in range(self.schedule.unseen, self.schedule.first):
            if self._is_full(chunk):
                yield self._evict(chunk)
            scores = self.compresses and self._is_full(chunk + 1)
            yield replace(self._pass(chunk, None, MAIN), keeps_queries=scores)
            yield from self._share(chunk)

    def _step_passes(
        self, chunk: int, iteration: Iteration, tokens: "Tensor | None"
    ) -> Iterator[MagiPass]:
        """Yield the passes whose weighted sum is a chunk's velocity."""
        schedule, step = self.schedule, iteration.steps[chunk]
        main = self._pass(chunk, step, MAIN, tokens)
        context, text = schedule.weights(step, oldest=chunk == min(iteration.steps))
        # With nothing else to see, the pass alone would repeat this one.
        if main.seen and len(main.seen) == CHUNK:
            context = 1
        yield replace(main, weight=context - text)
        if self._guides(chunk, iteration):
            yield replace(self._pass(chunk, step, GUIDED, tokens), weight=text)
        if context != 1:  # whole even in a token step, since its keys are not cached
            yield replace(main, seen=None, share=0, weight=1 - context, tokens=None)

    def _guides(self, chunk: int, iteration: Iteration) -> bool:
        """Return whether the guided pass is needed, for its velocity or for its keys."""
        if self.settings.branches == 1:
            return False
        steps = [step for other, step in iteration.steps.items() if other >= chunk]
        stale = self.settings.cache.stale_keys
        if stale == "until_anchor":
            lag = self.schedule.lag
            steps[1:] = [s for step in steps[1:] for s in range(step, step - step % lag + lag)]
        if stale == "any_step":
            followed = self.schedule.sampler.window_size > 1 and chunk < self.schedule.chunks - 1
            steps = list(range(0 if followed else steps[0], self.settings.steps))
        return any(self.schedule.guidance(step)[1] for step in steps)

    def _pass(
        self, chunk: int, step: int | None, branch: int, tokens: "Tensor | None" = None
    ) -> MagiPass:
        prompted, clean = self.settings.distilled or branch == GUIDED, step is None
        first = max(self.schedule.visible(chunk, step).start - self.evicted, 0)
        return Pass(
            chunk=chunk,
            step=step,
            frames=range(CHUNK * chunk, CHUNK * (chunk + 1)),
            condition=Condition(prompted and not clean, PROMPTED if prompted else UNPROMPTED),
            needed=Needed.ALWAYS if clean else Needed.FOR_ITS_CHUNK,
            branches=range(branch, branch + 1),
            tokens=tokens,
            share=1 if branch == MAIN and not clean else 0,
            seen=range(CHUNK * first, CHUNK * (chunk + 1 - self.evicted)),
        )

    def live_slots(self, finished: int) -> range:
        chunks = self.schedule.live_chunks(finished)
        return range(max(chunks.start - self.evicted, 0), max(chunks.stop - self.evicted, 0))

    def _is_full(self, entering: int) -> bool:
        return self.schedule.capacity + self.evicted <= entering < self.schedule.chunks

    def _evict(self, oldest: int) -> Eviction:
        """Make room for one chunk. Those before `oldest` are finished."""
        finished = oldest - self.evicted if self.compresses else 1
        self.evicted += 1
        return Eviction(finished, finished - 1, self.schedule.capacity)

    def _share(self, chunk: int) -> list[Share]:
        slot = chunk - self.evicted
        return [Share(slot)] if self.settings.branches > 1 and slot >= 0 else []
