"""The transformer's matrix products, at two FLOPs per multiply-add, and a video's forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from flowgen.cache.auto import Planned
from flowgen.cache.budget import Budget
from flowgen.cache.policy import Decisions, Iteration
from flowgen.cache.rehearsal import Course
from flowgen.engine.ledger import Entry, Ledger, TokenPass
from flowgen.kv.settings import Eviction
from flowgen.models.contract import Forecast
from flowgen.models.geometry import PATCH_VALUES
from flowgen.models.magi.config import CHUNK, FREQUENCIES, NULL_ROWS, TransformerConfig
from flowgen.models.magi.planner import MAIN, Pass, Planner, Work
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.special_tokens import duration_rows, special_count


@dataclass(frozen=True)
class Cost:
    config: TransformerConfig
    schedule: Schedule
    prompt_rows: Sequence[int]  # from the text encoder, for each span of time

    @property
    def tokens(self) -> int:
        return CHUNK * self.schedule.settings.frame_tokens

    @cached_property
    def text_rows(self) -> list[int]:
        special = special_count(self.schedule.sampler)
        return [min(special + rows, self.config.text_len) for rows in self.prompt_rows]

    def setup(self) -> int:
        """What a video computes once: its text keys and values, and each step's gates."""
        config, settings = self.config, self.schedule.settings
        durations = duration_rows(settings.sampler, self.schedule.chunks)
        rows = NULL_ROWS + len(durations)
        if settings.distilled or settings.branches > 1:  # or no pass reads a prompt
            rows += sum(own - bool(durations) for own in self.text_rows)
        text = rows * config.dim * (config.text_dim + 2 * config.layers * config.kv_dim)
        time = (1 + settings.distilled) * (FREQUENCIES + config.cond_dim)
        gate = config.cond_dim * (time + config.text_dim + 2 * config.layers * config.dim)
        return 2 * (text + (settings.steps + 1) * (2 - settings.distilled) * gate)

    def entry(self, iteration: Iteration, work: list[Work]) -> Entry:
        shares = dict.fromkeys(iteration.steps, 0.0)
        prices = dict.fromkeys(shares, 0)
        flops, partial = len(shares) * self.tokens * self._patch, []
        for job in work:
            if isinstance(job, Eviction):
                flops += self._scoring(job)
            elif isinstance(job, Pass):
                tokens = self.tokens if job.tokens is None else len(job.tokens)
                flops += (price := tokens * self._token(job))
                if job.step is not None:
                    prices[job.chunk] += price
                if job.branch == MAIN and job.step is not None:
                    shares[job.chunk] = tokens / self.tokens
                    if job.tokens is not None:
                        partial.append(TokenPass(job.chunk, job.tokens, self.tokens, 1))
        return Entry(flops, shares, prices, flops - sum(prices.values()), partial)

    def forecast(self) -> Forecast:
        """What a published cache reuses depends on the video, so it is planned as reusing none."""
        settings = self.schedule.settings
        plain = replace(self, schedule=Schedule(settings.without_savings()))
        no_reuse = plain.setup() + sum(entry.flops for entry in plain._entries())
        entries, expected, budget = list(self._entries()), Ledger(self.setup()), None
        if settings.speedup:
            budget = Budget(settings, [self._course(entries)], self.setup(), no_reuse)
            if isinstance(policy := budget.policy(0, expected), Planned):
                entries = list(self._entries(policy))
        for entry in entries:
            expected.add(0, entry)
        return Forecast(
            expected=expected,
            certain=settings.cache.signal_source is None,
            no_reuse=no_reuse,
            paper_baseline=sum(self._reference_passes()),
            warnings=[],
            budget=budget,
        )

    def _entries(self, plan: Planned | None = None) -> Iterator[Entry]:
        planner = Planner(self.schedule)
        for iteration in map(self.schedule.iteration, range(self.schedule.iterations)):
            everything: Decisions = dict.fromkeys(iteration.pairs(), True)
            decisions = plan.decide(iteration) if plan else everything
            yield self.entry(iteration, planner.work(iteration, decisions))

    def _course(self, entries: list[Entry]) -> Course:
        schedule = self.schedule
        return Course(
            iterations=list(map(schedule.iteration, range(schedule.iterations))),
            entries=entries,
            change=schedule.usual_change,
            frames=CHUNK,
            levels=schedule.levels,
            # With each stage a chunk enters, and what the others see of the history changes.
            anchors=range(0, schedule.iterations, schedule.lag),
            repeats=schedule.settings.cache.repeats == "increment",
        )

    def _reference_passes(self) -> Iterator[int]:
        """Every denoising pass of the reference. The papers leave out clean passes and the text."""
        config, schedule = self.config, self.schedule
        linear = 2 * self.tokens * config.layers * config.token_weights
        pair = 4 * self.tokens**2 * config.layers * config.dim
        for iteration in map(schedule.iteration, range(schedule.iterations)):
            for chunk, step in iteration.steps.items():
                whole = linear + pair * len(schedule.visible(chunk, step))
                if not schedule.settings.distilled:
                    yield 2 * whole + linear + pair
                else:
                    twice = chunk == min(iteration.steps) and schedule.nearly_clean(step)
                    yield whole + twice * (linear + pair)

    def _token(self, job: Pass) -> int:
        config = self.config
        text = self.text_rows[self.schedule.span(job.chunk)] if job.reads_prompt else NULL_ROWS
        keys = len(job.slots) * self.tokens + text
        layer = 2 * config.token_weights + 4 * config.dim * keys
        last = 4 * config.dim * config.kv_dim if job.keys_only else layer
        ends = (job.step is None) + bool(job.weight)  # a clean chunk's embedding, and the head
        return (config.layers - 1) * layer + last + ends * self._patch

    def _scoring(self, eviction: Eviction) -> int:
        settings = self.schedule.settings
        if settings.kv.budget is None:
            return 0
        queries = settings.kv.queries(self.tokens, settings.frame_tokens)
        return 2 * queries * eviction.finished * self.tokens * self.config.dim * self.config.layers

    @property
    def _patch(self) -> int:
        """One token through the embedding, or through the head."""
        return 2 * PATCH_VALUES * self.config.dim
