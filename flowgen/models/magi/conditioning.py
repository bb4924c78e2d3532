"""What passes read besides the latents, computed once for a video: text keys and gates."""

import torch
from torch import Tensor

from flowgen.models.magi.config import NULL_ROWS, PROMPTED, UNPROMPTED
from flowgen.models.magi.planner import Pass
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.special_tokens import UNWANTED, duration_rows, style_rows
from flowgen.models.magi.transformer import Transformer


class Conditioning:
    """`prompt` is the text encoder's rows, and `special` the table of special tokens."""

    def __init__(
        self, transformer: Transformer, schedule: Schedule, prompt: Tensor, special: Tensor
    ) -> None:
        sampler, self.chunks = schedule.sampler, schedule.chunks
        durations = special[duration_rows(sampler, schedule.chunks)]
        shared = torch.cat([special[style_rows(sampler)], prompt])
        shared = shared[: transformer.config.text_len - sampler.pad_duration]
        null = torch.cat(
            [special[UNWANTED if sampler.neg_prompt else []], transformer.null_caption]
        )
        rows = [durations, shared, null[:NULL_ROWS]]
        keys = transformer.text(torch.cat(rows)[None])
        self.durations, shared, self.null = keys.split([len(part) for part in rows], dim=-2)
        self.prompt = torch.cat([self.durations[..., :1, :], shared], dim=-2)

        steps = range(schedule.settings.steps)
        times = torch.tensor([*schedule.times[:-1], sampler.clean_t])
        codes = torch.tensor([schedule.code(step) for step in (*steps, 0)])
        distilled = schedule.settings.distilled
        self.tables = {
            row: transformer.gates(
                transformer.condition(times, codes if distilled else None, [row] * len(times))
            )
            for row in ((PROMPTED,) if distilled else (PROMPTED, UNPROMPTED))
        }

    def gates(self, job: Pass) -> Tensor:
        """`[layers, 1, 2, D]`"""
        return self.tables[job.null_row][:, -1 if job.step is None else job.step, None]

    def text(self, job: Pass) -> Tensor:
        """`[layers, 2, 1, G, rows, d]`, valid until the next call."""
        if not job.reads_prompt:
            return self.null
        if count := self.durations.shape[-2]:  # only this row differs between chunks
            later = self.chunks - 1 - job.chunk
            self.prompt[..., 0, :] = self.durations[..., min(later, count - 1), :]
        return self.prompt
