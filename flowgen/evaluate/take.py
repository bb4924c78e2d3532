"""One video of a comparison, with its frames on disk and an account of each token."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowgen.cache.policy import Policy
from flowgen.engine.ledger import Entry, Ledger
from flowgen.host import Host, Request
from flowgen.listener import Listener
from flowgen.report import Report
from flowgen.settings.schema import Settings


@dataclass(frozen=True)
class Take:
    report: Report
    ledger: Ledger
    frames: np.ndarray  # uint8 [T, H, W, 3]
    # float32 [T, rows, columns]: the share of its steps on which each token was computed.
    computed: np.ndarray

    @property
    def seconds(self) -> float:
        """From the prompt to the frames."""
        return sum(self.report["latency_s"][stage] for stage in ("text", "denoise", "decode"))

    @property
    def steps(self) -> int:
        return self.report["settings"]["steps"]


def record(
    host: Host,
    request: Request,
    plain: Settings,
    file: Path,
    listener: Listener | None,
    policy: Policy | None = None,
) -> Take:
    """Run `request` on the noise that `plain` gets. The frames are a view of `file`."""
    started, settings = time.perf_counter(), request.settings
    run = host.start(settings, listener)
    run.noise_of, run.policy = plain, policy
    entries: list[tuple[int, Entry]] = []
    run.on_entry = lambda window, entry: entries.append((window, entry))
    places: list[tuple[int, int, int]] = []
    with file.open("wb") as stream:  # not through the map, where a full disk would kill us
        for segment in host.load(run).generate(settings, run, request.given):
            stream.write(segment.frames.numpy().data)
            places += [(segment.window, *place) for place in segment.places]

    # For each window and chunk, how far each token's computes lie from the chunk's mean.
    uneven: dict[tuple[int, int], Any] = defaultdict(float)
    for window, entry in entries:
        for chunk, tokens, size, weight in entry.token_passes:
            counts = torch.bincount(tokens.cpu(), minlength=size).float() * weight
            uneven[window, chunk] += counts - counts.mean()

    def share(window: int, chunk: int, frame: int) -> Tensor:
        total = torch.full(settings.grid, sum(run.ledger.shares.get((window, chunk), [0.0])))
        if (window, chunk) in uneven:
            total += uneven[window, chunk].view(-1, *settings.grid)[frame]
        return total / settings.steps

    shape = (settings.frames, settings.height, settings.width, 3)
    return Take(
        report=host.report(request, run, time.perf_counter() - started, None),
        ledger=run.ledger,
        frames=np.memmap(file, np.uint8, "r", shape=shape),
        computed=torch.stack([share(*place) for place in places]).numpy(),
    )
