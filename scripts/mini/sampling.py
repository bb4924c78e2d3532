"""Clips from a mini model, as frames in memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.models.registry import MODELS
from flowgen.settings.resolve import Options, resolve


class Mini:
    def __init__(self, name: str, folder: Path | None = None) -> None:
        card = MODELS[name]
        self.card = card.with_weights(folder or Path(card.source))
        self.model: Any = self.card.load(torch.device("cpu"), torch.float32)

    def start(self, prompt: str, options: Options) -> tuple[Any, Run]:
        run = Run(torch.device("cpu"), torch.float32, self.card.head_dim)
        return resolve(self.card, prompt, options)[0], run

    def clip(self, prompt: str, options: Options) -> tuple[Tensor, Run]:
        """uint8 `[T, H, W, 3]`, and the run that made it."""
        settings, run = self.start(prompt, options)
        return torch.cat([segment.frames for segment in self.model.generate(settings, run)]), run
