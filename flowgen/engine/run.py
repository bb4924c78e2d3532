"""The state of one run: its clock, its account of work, and whoever is watching."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from flowgen.cache.policy import Iteration, Policy
from flowgen.engine.attention import Kernels
from flowgen.engine.ledger import Entry, Ledger
from flowgen.errors import RunError
from flowgen.listener import STAGES, Listener
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    from flowgen.models.contract import Forecast


class Run:
    forecast: "Forecast"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        head_dim: int,
        attention: str = "auto",
        listener: Listener | None = None,
    ) -> None:
        self.device, self.dtype, self.listener = device, dtype, listener or Listener()
        self.kernels = Kernels(attention, device, dtype, head_dim)
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.warnings: list[str] = []
        self.ledger = Ledger()
        self.kv_bytes = 0
        # For a measurement: a run with more steps whose noise this one must get, a policy that
        # replaces the settings' one, and who else hears of each iteration.
        self.noise_of: Settings | None = None
        self.policy: Policy | None = None
        self.on_entry: Callable[[int, Entry], None] = lambda window, entry: None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.listener.stage(name)
        started = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[name] += time.perf_counter() - started

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warnings.append(message)
            self.listener.warning(message)

    def begin(self, forecast: "Forecast", setup_flops: int) -> None:
        self.forecast, self.ledger = forecast, Ledger(setup_flops)
        self.warn(forecast.warnings)

    def steering(self, window: int) -> Policy | None:
        """The window's policy, if it is not the one that the settings start."""
        budget = self.forecast.budget
        return budget.policy(window, self.ledger) if budget else self.policy

    def record(self, window: int, entry: Entry) -> None:
        """Progress goes by forecast FLOPs, since iterations differ a hundredfold in cost."""
        self.ledger.add(window, entry)
        self.on_entry(window, entry)
        expected = self.forecast.expected
        self.listener.progress(expected.totals[len(self.ledger.totals) - 1] / expected.flops)


def check_finite(latents: torch.Tensor, iteration: Iteration) -> None:
    if not latents.isfinite().all():
        raise RunError(
            f"The latents became NaN or infinite in iteration {iteration.index + 1} of "
            f"{iteration.count}. Check that the checkpoint is intact; if it is, try a lower "
            "--guidance or --dtype float32."
        )
