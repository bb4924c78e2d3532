"""Clips from a mini model, as frames in memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowgen.config.options import Options
from flowgen.engine.generate import generate
from flowgen.engine.run import Run
from flowgen.engine.trace import Trace
from flowgen.models.base import MODELS


class Mini:
    def __init__(self, name: str, folder: Path | None = None) -> None:
        spec = MODELS[name]
        self.spec = spec.with_weights(folder or Path(spec.source))
        self.model: Any = self.spec.load(torch.device("cpu"), torch.float32)

    def start(self, prompt: str, options: Options) -> tuple[Any, Run]:
        run = Run(torch.device("cpu"), torch.float32, self.spec.head_dim)
        return self.spec.resolve(prompt, options)[0], run

    def clip(self, prompt: str, options: Options, trace: Trace | None = None) -> tuple[Tensor, Run]:
        """uint8 `[T, H, W, 3]`, and the run that made it."""
        settings, run = self.start(prompt, options)
        run.trace = trace
        return torch.cat([segment.frames for segment in generate(self.model, settings, run)]), run
