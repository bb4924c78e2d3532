"""The state of one run: its clock, its account of work, and whoever is watching."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from flowgen.cache.policy import Iteration, Policy
from flowgen.engine.attention import Kernels
from flowgen.engine.compiling import Compiler, call
from flowgen.engine.device import Stopwatch, wait_for
from flowgen.engine.layers import Execution
from flowgen.engine.ledger import Entry, Ledger
from flowgen.engine.memory import MemoryPlan, Savings
from flowgen.engine.operations import check_operations
from flowgen.engine.transfers import HostBuffers
from flowgen.errors import RunError
from flowgen.kv.store import KVStore, Shape
from flowgen.listener import STAGES, Listener
from flowgen.resume.stateful import State
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    from flowgen.models.contract import Forecast
    from flowgen.resume.journal import Journal


class Run:
    forecast: "Forecast"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        head_dim: int,
        attention: str = "auto",
        listener: Listener | None = None,
        compiles: bool = False,
        fp8: bool = False,
    ) -> None:
        self.device, self.dtype, self.listener = device, dtype, listener or Listener()
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.warnings: list[str] = []

        def warn(message: str) -> None:
            self.warn([message])

        for name, (_, failure) in check_operations(device).items():
            if failure:
                warn(f"{name} do not work here, so torch's usual ones are used: {failure}.")
        self.kernels = Kernels(attention, device, dtype, head_dim, warn)
        self.call = Compiler(warn, fp8, device) if compiles else call
        self.fp8 = fp8
        self.compression = Stopwatch(device)  # a part of `denoise`
        self.ledger = Ledger()
        self.kv_bytes = 0
        self.plan: MemoryPlan | None = None
        self.buffers = HostBuffers(device)
        self.journal: Journal | None = None
        self.earlier: dict[str, float] | None = None  # what a resumed run had done before
        # For a measurement: a run with more steps whose noise this one must get, a policy that
        # replaces the settings' one, and who else hears of each iteration.
        self.noise_of: Settings | None = None
        self.policy: Policy | None = None
        self.on_entry: Callable[[int, Entry], None] = lambda window, entry: None

    @property
    def savings(self) -> Savings:
        return self.plan.savings if self.plan else Savings()

    @property
    def compiled(self) -> bool:
        return isinstance(self.call, Compiler) and self.call.works

    @property
    def execution(self) -> Execution:
        return Execution(self.savings.ffn_slices, self.call)

    @property
    def progress(self) -> float:
        """By forecast FLOPs, since iterations differ a hundredfold in cost."""
        expected = self.forecast.expected
        return expected.totals[len(self.ledger.totals) - 1] / expected.flops

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.listener.stage(name)
        started = time.perf_counter()
        with self.kernels.for_other_attention():
            yield
        wait_for(self.device)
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
        self.ledger.add(window, entry)
        self.on_entry(window, entry)
        self.listener.progress(self.progress)
        if self.journal:
            self.journal.check()

    def store(self, settings: Settings, shape: Shape, chunks: int) -> KVStore:
        bits, offloaded = self.savings.kv_bits or settings.kv.bits, self.savings.offload_kv
        store = KVStore(shape, chunks, self.dtype, self.device, bits, offloaded, self.buffers)
        self.kv_bytes = max(self.kv_bytes, store.nbytes)
        return store

    def save(self, latents: torch.Tensor, state: Callable[[], State], large: bool = False) -> None:
        """A window or chunk is finished, and `state` gives what sampling needs to go on."""
        if self.journal:
            with self.stage("write"):
                own = {"ledger": self.ledger.state(), "kv_bytes": self.kv_bytes}
                own["seconds"] = self.seconds["denoise"]
                self.journal.save(latents, {"run": own, "model": state()}, large)

    def resume(self) -> tuple[list[Callable[[], torch.Tensor]], State | None]:
        """Call it after `begin`. Gives a reader for each saved piece, and the last saved state."""
        journal = self.journal
        if journal is None or journal.state is None:
            return [], None
        own, state, journal.state = journal.state["run"], journal.state["model"], None
        self.ledger.restore(own["ledger"])
        self.kv_bytes = own["kv_bytes"]
        self.seconds["denoise"] += own["seconds"]
        self.earlier = {"fraction": self.progress, "denoise_s": own["seconds"]}
        self.listener.resumed(self.progress)
        return [partial(self._saved, journal, number) for number in range(journal.done)], state

    def _saved(self, journal: "Journal", number: int) -> torch.Tensor:
        return journal.latents(number).to(self.device)


def check_finite(latents: torch.Tensor, iteration: Iteration) -> None:
    if not latents.sum().isfinite().all():  # one pass, where a test of each value takes four
        raise RunError(
            f"The latents became NaN or infinite in iteration {iteration.index + 1} of "
            f"{iteration.count}. Check that the checkpoint is intact; if it is, try a lower "
            "--guidance or --dtype float32."
        )
