"""The state of one run: its timings, FLOP counts, kernels, memory plan and listener."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import torch

from flowgen.attention.cached import CachedAttention, SparedFlops
from flowgen.attention.kernels import Kernels
from flowgen.attention.kv_cache import KVCache
from flowgen.attention.layout import CacheShape
from flowgen.attention.plugged import AttentionKernel
from flowgen.caching.costs import IterationCost, RunStats
from flowgen.caching.policy import Policy
from flowgen.config.schema import Settings
from flowgen.engine.memory import MemoryPlan
from flowgen.engine.recipe import FlatRecipe
from flowgen.engine.saver import StateSaver
from flowgen.engine.steering import Steering
from flowgen.engine.trace import Trace, to_line
from flowgen.io.files import PendingFile
from flowgen.listener import STAGES, Listener
from flowgen.models.network import Model, Segment
from flowgen.models.resources import MemorySavings
from flowgen.optim.compiling import Compiler, Execution
from flowgen.optim.device import Stopwatch, wait_for
from flowgen.optim.fusion import FusedCalls, Fusion, choose, name_of
from flowgen.optim.offload import HostBuffers
from flowgen.optim.operations import check_operations
from flowgen.state import State

if TYPE_CHECKING:
    from flowgen.engine.estimate import Estimate
    from flowgen.engine.forecast import Forecast
    from flowgen.engine.preview import LivePreview

    Estimator = Callable[..., Estimate | None]  # gets the forecast, and whether kernels are `fused`

PRIOR_SHARE = 0.02  # of a run; after this much, its own pace counts as much as the estimate


class Stopped(Exception):
    """Raised at the end of an iteration if the run was asked to stop."""


class RunOptions(TypedDict, total=False):
    """What a workflow may add to a run. The last five are for measurements."""

    started: float  # the `perf_counter` from which its checks and imports count as loading
    bulk: bool  # whether it is one of many, whose latents go to a share of their own
    preview: "LivePreview | None"
    stopping: threading.Event  # which any thread may set
    steering: Steering | None
    noise_of: Settings  # a run with more steps, whose noise this one must get
    policy: Policy | None  # in place of the settings' one
    kernel: AttentionKernel | None  # likewise
    trace: Trace | None
    on_iteration: Callable[[int, IterationCost], None]  # gets the window's number and the cost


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
        fusion: Fusion | None = None,
        memory_plan: MemoryPlan | None = None,
        estimator: "Estimator | None" = None,
        forecast: "Forecast | None" = None,  # of a run that will not `begin` sampling
        **options: Unpack[RunOptions],
    ) -> None:
        self.device, self.dtype, self.listener = device, dtype, listener or Listener()
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.warnings: list[str] = []
        self.memory_plan, self.estimator = memory_plan, estimator
        if forecast:
            self.forecast = forecast
        self.bulk = options.get("bulk", False)
        self.preview, self.trace = options.get("preview"), options.get("trace")
        self.stopping = options.get("stopping") or threading.Event()
        self.steering = options.get("steering")
        self.noise_of, self.policy = options.get("noise_of"), options.get("policy")
        self.on_iteration = options.get("on_iteration", lambda window, cost: None)

        def warn(message: str) -> None:
            self.warn([message])

        for name, (_, failure) in check_operations(device, dtype).items():
            if failure:
                warn(f"{name} do not work here, so torch's usual ones are used: {failure}.")
        self.kernels = Kernels(attention, device, dtype, head_dim, warn)
        self.fused = choose(fusion, device, dtype, warn) if fusion else FusedCalls({}, device, warn)
        self.call = Compiler(warn, fp8, device) if compiles else self.fused
        self.fp8, self.kernel, self.spared = fp8, options.get("kernel"), SparedFlops()
        self.compression = Stopwatch(device)  # a part of `denoise`
        self.stats = RunStats()
        self.kv_bytes, self.real_time = 0, False
        self.first_frame: float | None = None  # the seconds of all stages until it was decoded
        self._texts: list[torch.Tensor] | None = None
        self.estimate: Estimate | None = None
        self.buffers = HostBuffers(device)
        self.saver: StateSaver | None = None  # within `saving`
        self.resumed: dict[str, float] | None = None  # what a resumed run had done before
        self._clock: tuple[float, int] | None = None  # the time and FLOPs after the first iteration
        if "started" in options:
            self.seconds["load"] = time.perf_counter() - options["started"]

    @property
    def savings(self) -> MemorySavings:
        return self.memory_plan.savings if self.memory_plan else MemorySavings()

    @property
    def overlaps(self) -> bool:
        return self.memory_plan is not None and self.memory_plan.overlaps

    @property
    def compiled(self) -> bool:
        return isinstance(self.call, Compiler) and self.call.works

    @property
    def fused_stages(self) -> list[str]:
        """The stages that run on Triton kernels. `torch.compile` takes over those of the layers."""
        stages = self.fused.stages
        return [name_of(s) for s in stages if self.call is self.fused or "." not in s.__qualname__]

    @property
    def execution(self) -> Execution:
        return Execution(self.savings.ffn_slices, self.call)

    @property
    def progress(self) -> float:
        """The share done, in forecast FLOPs, since iterations differ a hundredfold in cost."""
        if not self.stats.totals:  # reused frames come before any sampling
            return 0.0
        expected = self.forecast.expected
        return expected.totals[len(self.stats.totals) - 1] / expected.flops

    @contextmanager
    def stage(self, name: str, waits: bool = True) -> Iterator[None]:
        """Time a part of the run. Unless it `waits`, work on the device may outlast it."""
        self.listener.stage(name)
        started = time.perf_counter()
        with self.kernels.for_other_attention():
            yield
        if waits:
            wait_for(self.device)
        self.seconds[name] += time.perf_counter() - started

    def delivered(self, segment: Segment) -> Segment:
        if self.first_frame is None and len(segment.frames):
            self.first_frame = sum(self.seconds.values())
        return segment

    @contextmanager
    def tracing(self, file: PendingFile | None) -> Iterator[None]:
        """Write the trace to a file, if there is one, within this context."""
        with file.stream() if file else nullcontext() as write:
            self.trace = Trace(lambda line: write(to_line(line))) if write else None
            yield
        if file and self.resumed:
            self.warn([f"This run was resumed, so {file.path} lacks the steps before that."])

    @contextmanager
    def saving(self, folder: Path, recipe: FlatRecipe) -> Iterator[None]:
        """Resume from any state of this recipe in a folder, and save there within this context."""
        with StateSaver(folder, recipe, self.device, lambda note: self.warn([note])) as self.saver:
            yield

    @property
    def resumable(self) -> bool:
        return self.saver is not None and self.saver.resumable

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warnings.append(message)
            self.listener.warning(message)

    @torch.inference_mode()
    def encode_text(self, model: Model, settings: Settings) -> list[torch.Tensor]:
        """Return the embeddings of the run's prompts, which are encoded only once."""
        if self._texts is None:
            with self.stage("text"):
                self.warn(model.check_text(settings))
                self._texts = model.encode_text(settings)
        return self._texts

    def begin(self, forecast: "Forecast", setup_flops: int, real_time: bool = False) -> None:
        self.forecast, self.stats, self.real_time = forecast, RunStats(setup_flops), real_time
        self.warn(forecast.warnings)
        if self.estimator:
            fused = bool(self.fused.stages) or self.call is not self.fused
            self.estimate = self.estimator(forecast, fused=fused)

    def record(self, window: int, cost: IterationCost) -> None:
        self.stats.add(window, cost)
        self.on_iteration(window, cost)
        if self.estimate:
            self.listener.remaining(self._seconds_left(self.estimate))
        self.listener.progress(self.progress)
        if self.saver:
            self.saver.check()
        if self.stopping.is_set():
            raise Stopped

    def _seconds_left(self, estimate: "Estimate") -> float:
        """Start from the estimate, and move to the run's own pace and savings as they show."""
        now, done, expected = time.perf_counter(), self.progress, self.forecast.expected.flops
        self._clock = started, flops = self._clock or (now, self.stats.flops)  # past the set-up
        prior = estimate.seconds_per_flop + estimate.decode / (estimate.share * expected)
        weight = PRIOR_SHARE * estimate.share * expected
        pace = (now - started + prior * weight) / (self.stats.flops - flops + weight)
        # A cache computes all of its first steps, so only a good part of the run tells its savings.
        share = estimate.share * (1 - done) + self.stats.flops / expected
        return (1 - done) * expected * share * pace

    def attention(self, settings: Settings, shape: CacheShape, chunks: int) -> CachedAttention:
        """Allocate a KV cache of `chunks` as the memory plan says, and return attention over it."""
        bits, offloaded = self.savings.kv_bits or settings.kv.bits, self.savings.offload_kv
        cache = KVCache(shape, chunks, self.dtype, self.device, bits, offloaded, self.buffers)
        self.kv_bytes = max(self.kv_bytes, cache.nbytes)
        return CachedAttention(
            cache, self.kernels, settings, self.compression, self.fused, self.spared, self.kernel
        )

    def save(self, latents: torch.Tensor, state: Callable[[], State], large: bool = False) -> None:
        """Save a finished window's or chunk's latents, with the `state` needed to resume."""
        if not self.saver:
            return
        with self.stage("write"):
            own: State = {"kv_bytes": self.kv_bytes, "seconds": self.seconds["denoise"]}
            if self.real_time:  # a whole ledger with every chunk would slow a long video down
                own |= {"iterations": len(self.stats.totals), "flops": self.stats.flops}
                own["prompts"] = self.steering and self.steering.state()
                self.saver.save_in_background(latents, {"run": own, "model": state()})
                return
            own["ledger"] = self.stats.state()
            fits = not large or not self.memory_plan or self.memory_plan.keeps_snapshots
            self.saver.save(latents, {"run": own, "model": state()} if fits else None, large)

    def restore_prompts(self) -> bool:
        """Give the steering the prompts of an interrupted run, and return whether there was one."""
        if not (self.steering and self.saver and self.saver.state):
            return False
        self.steering.restore(self.saver.state["run"]["prompts"], self.listener)
        return True

    def resume(self) -> tuple[list[Callable[[], torch.Tensor]], State]:
        """Return a reader for each saved piece, and the last saved state. Call it after `begin`."""
        saver = self.saver
        if saver is None or saver.state is None:
            return [], {}
        own, state, saver.state = saver.state["run"], saver.state["model"], None
        if self.real_time:  # nothing is skipped, so the forecast is the record
            self.stats = self.forecast.expected.until(own["iterations"])
            self.stats.flops = own["flops"]
        else:
            self.stats.restore(own["ledger"])
        self.kv_bytes = own["kv_bytes"]
        self.seconds["denoise"] += own["seconds"]
        self.resumed = {"fraction": self.progress, "denoise_s": own["seconds"]}
        self.listener.resumed(self.progress)
        return [partial(self._read_latents, saver, number) for number in range(saver.done)], state

    def _read_latents(self, saver: StateSaver, number: int) -> torch.Tensor:
        return saver.latents(number).to(self.device)
