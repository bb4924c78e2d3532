"""The pipeline checks a request, loads the weights once, streams the frames, and reports."""

import gc
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.config.presets import preset_file
from flowgen.config.resolve import Options
from flowgen.config.schema import GIGA, Settings
from flowgen.config.timed_prompts import first_frames
from flowgen.engine.fingerprint import (
    PLANNER_CHOSE_BITS,
    Fingerprint,
    checkpoint_fingerprint,
    latents_fingerprint,
)
from flowgen.engine.forecast import forecast
from flowgen.engine.memory import (
    EXACT,
    MemoryPlan,
    MemoryPlanner,
    Precisions,
    explain_out_of_memory,
    real_limits,
)
from flowgen.engine.outputs import UnfinishedVideo
from flowgen.engine.report import Report, build_report, check_rounding, check_speedup
from flowgen.errors import InputError
from flowgen.io import hub
from flowgen.io.files import weights_hash
from flowgen.io.inputs import InputFrames, Inputs
from flowgen.io.mp4 import Mp4Writer
from flowgen.listener import Listener
from flowgen.models.base import Model, Segment, find_model, model_from
from flowgen.paths import PathLike, expand

if TYPE_CHECKING:
    import torch

    from flowgen.engine.run import Run


DTYPES = ("float32", "bfloat16")


class Request(NamedTuple):
    """A video's settings and inputs, after every check that needs no weights."""

    settings: Settings
    inputs: Inputs
    input_frames: InputFrames
    input_report: dict[str, Any]
    warnings: list[str]

    @property
    def kept_frames(self) -> int:
        return (self.settings.keep_clip and self.inputs.clip_length(self.settings.fps)) or 0

    def writer(self, unfinished: UnfinishedVideo) -> Mp4Writer:
        """Start the writer of the video's MP4 and of its preview."""
        settings = self.settings
        shape = (settings.width, settings.height, settings.fps, settings.lossless)
        return Mp4Writer(unfinished.video, *shape, unfinished.preview, self.inputs.sound)


class Pipeline:
    """Runs one model on one device. It delays torch's slow import until `start`."""

    def __init__(
        self, model: str, checkpoint: PathLike | None, device: str | None, dtype: str | None
    ) -> None:
        check_device_name(device)
        if dtype is not None and dtype not in DTYPES:
            fp8 = " For FP8, add --set engine.fp8=true." * ("8" in str(dtype))
            names = "the text " * (not isinstance(dtype, str)) + " or ".join(DTYPES)
            raise InputError(f"--dtype cannot be {dtype!r}: use {names}.{fp8}")
        self.device, self.dtype = device, dtype
        self.checkpoint = None if checkpoint is None else expand(checkpoint).absolute()
        self.spec = find_model(model)
        self._model: Model | None = None
        self._has_weights, self._fp8, self.weights_hash = False, False, ""
        # The plan that the model was loaded for, and the latest run's.
        self._loaded: MemoryPlan | None = None
        self._planned: MemoryPlan | None = None
        self._loaded_checkpoint: Fingerprint = {}
        if checkpoint and not expand(checkpoint).exists() and (own := model_from(str(checkpoint))):
            raise InputError(f"{checkpoint} is not on this machine. --model {own} downloads it.")
        source = self.checkpoint or self.spec.source
        if isinstance(source, Path):
            self._use_weights(source)

    def request(self, prompt: str, options: Options) -> Request:
        """Build a request. Its settings are checked before the inputs are read, and again after."""
        settings, warnings = self.spec.resolve(prompt, options)
        inputs = Inputs(options, self.host_limit(settings))
        if inputs.paths:
            settings, warnings = self.spec.resolve(prompt, options, inputs)
        given, described, cropped = inputs.read(settings)
        return Request(settings, inputs, given, described, warnings + cropped)

    def files_read(self, inputs: Iterable[Path], policies: Iterable[str]) -> list[Path]:
        """Return the files that runs with these inputs and policies read, the model's included."""
        spec = self.spec
        presets = (path for policy in policies for path in preset_file(spec.presets, policy))
        return [*inputs, *presets, *spec.weight_files, *spec.other_files]

    def host_limit(self, settings: Settings) -> float:
        """Return the bytes of host memory that the user allows. This does not import torch."""
        bundled = isinstance(self.spec.source, Path)  # a toy, which most often runs on a CPU
        on_cpu = self.device == "cpu" or (self.device is None and bundled)
        limits = (settings.engine.host_memory, settings.max_memory if on_cpu else None)
        return GIGA * min(filter(None, limits), default=math.inf)

    def start(
        self,
        settings: Settings,
        listener: Listener | None,
        planned: bool = False,
        precisions: Precisions = EXACT,
    ) -> "Run":
        """Create a run, unless it does not fit in memory or its speedup is out of reach.

        `planned` skips the check of the speedup. Only a video made alone gets several `precisions`,
        since videos that are measured or scored together must not depend on the free memory.
        """
        from flowgen.engine.estimate import estimate
        from flowgen.engine.rates import measured_rates
        from flowgen.engine.run import Run
        from flowgen.optim import device as machine
        from flowgen.optim import fp8, fusion

        spec, engine = self.spec, settings.engine
        device, dtype = self._device_and_dtype()
        machine.check_usable(device)
        if engine.fp8:
            fp8.check(device, dtype)
        self._planned = self.plan_memory(settings, precisions)
        if settings.speedup and not planned:  # a refusal must come before any download
            forecast(spec.plan(settings, dtype))
        fused = spec.fusion() if engine.fused and fusion.has_triton(device) else None
        options = (engine.attention, listener, engine.compile, engine.fp8, fused)
        run = Run(device, dtype, spec.head_dim, *options)
        run.estimator = partial(
            estimate,
            spec,
            settings,
            self._planned,
            measured_rates(device, dtype),
            itemsize=dtype.itemsize,
            fused=bool(run.fused.stages) or engine.compile,
            loaded=bool(self._model),
        )
        machine.reset_peak(device)
        run.memory_plan = self._planned
        run.warn(
            check_rounding(settings, run.memory_plan, {run.kernels.name, run.kernels.token_kernel})
        )
        return run

    def plan_memory(self, settings: Settings, precisions: Precisions = EXACT) -> MemoryPlan:
        """Fit a run into the memory that is free now, or refuse it."""
        device, dtype = self._device_and_dtype()
        room = real_limits(settings, device, self._resident)
        return self.planner(device, dtype).choose(settings, room, precisions)

    def load(self, run: "Run", settings: Settings | None = None) -> Model:
        """Return the model, downloading and loading it on the first call.

        It is reloaded only for a run with another number of offloaded layers or FP8 setting. On a
        GPU, the prompts of any `settings` are encoded while the transformer's weights are read.
        """
        from flowgen.optim import fp8

        offloaded = run.savings.offload_weights
        if self._model is None or (offloaded, run.fp8) != (self._offloaded, self._fp8):
            if not self._has_weights:
                run.listener.stage("download")
                self._use_weights(hub.download(self.spec, run.listener))
            self.spec = self.spec.with_extra_files()
            self.unload()
            with run.stage("load"):
                self.weights_hash = weights_hash(
                    self.spec.weight_files, dated=bool(self.checkpoint)
                )
                self._loaded_checkpoint = checkpoint_fingerprint(self.spec)
                model, read_weights = self.spec.begin_loading(run.device, run.dtype, offloaded)
            if settings and run.device.type == "cuda":
                read_weights = _in_background(read_weights)
                run.encode_text(model, settings)
            with run.stage("load"):
                read_weights()
                if run.fp8:
                    fp8.quantise(model.blocks)
            self._model = model
            self._loaded, self._fp8 = run.memory_plan, run.fp8
        return self._model

    def stream(self, request: Request, run: "Run") -> Iterator[Segment]:
        """Yield the video's new frames as they finish, until `run.stopping` is set."""
        from flowgen.engine.generate import generate
        from flowgen.engine.run import Stopped

        with self.explain_oom(), suppress(Stopped):
            for segment in generate(
                self.load(run, request.settings), request.settings, run, request.input_frames
            ):
                yield segment
                if run.stopping.is_set():
                    return

    def write(
        self, request: Request, run: "Run", writer: Mp4Writer, skipped: int = 0
    ) -> Iterator[Segment]:
        """Stream the video into `writer`, after a kept clip and less the first `skipped` frames."""
        with run.stage("write"):
            for frame in request.inputs.kept_frames(request.settings):
                writer.write(frame)
        for segment in self.stream(request, run):
            frames, skipped = segment.frames[skipped:], max(skipped - len(segment.frames), 0)
            if len(frames):
                with run.stage("write"):
                    writer.write(frames.numpy().data)
            yield segment

    def render(
        self,
        request: Request,
        run: "Run",
        unfinished: UnfinishedVideo,
        *,
        keeps_latents: bool,
        mp4: bool = True,
    ) -> dict[str, "torch.Tensor"]:
        """Make the video in its unfinished folder, and return each window's latents if asked to."""
        import torch

        announced = not mp4
        latents: dict[str, list[torch.Tensor]] = defaultdict(list)
        with ExitStack() as held:
            held.enter_context(self.saving(request, run, unfinished))
            writer = held.enter_context(request.writer(unfinished)) if mp4 else None
            for segment in (
                self.write(request, run, writer) if writer else self.stream(request, run)
            ):
                if not announced and run.progress < 1:
                    announced = True
                    run.listener.preview(unfinished.preview)
                if keeps_latents:
                    latents[f"latents.{segment.window}"].append(segment.latents)
            if writer:
                with run.stage("write"):
                    writer.finish()
        return {name: torch.cat(parts, dim=1) for name, parts in latents.items()}

    @contextmanager
    def saving(self, request: Request, run: "Run", unfinished: UnfinishedVideo) -> Iterator[None]:
        """Load the model, and let the run save and resume its state inside this context."""
        from flowgen.engine.saver import StateSaver

        assert run.memory_plan is not None
        settings, bits = request.settings, run.savings.kv_bits
        fingerprint = latents_fingerprint(settings, request.input_frames)
        fingerprint |= {"kv.bits": bits, PLANNER_CHOSE_BITS: bits != settings.kv.bits}
        unfinished.check_space(run.memory_plan.disk, fingerprint)
        self.load(run, settings)
        fingerprint |= {"weights": self.weights_hash, **vars(self.spec.config)}
        fingerprint |= self._loaded_checkpoint
        fingerprint["dtype"] = str(run.dtype).removeprefix("torch.")
        with ExitStack() as stack:
            stack.callback(run.buffers.held.clear)  # pinned memory must not wait for the collector
            if settings.engine.resume:
                folder, warnings = unfinished.state_folder(fingerprint)
                run.warn(warnings)
                saver = StateSaver(folder, fingerprint, run.device, lambda note: run.warn([note]))
                run.saver = stack.enter_context(saver)
            elif unfinished.has_state:
                unused = f"With engine.resume=false, the state in {unfinished.path} is not used."
                run.warn([f"{unused} It is kept until this video is complete."])
            yield

    def unload(self) -> None:
        if self._model is not None:
            self._model = self._loaded = None
            gc.collect()  # torchao ties each FP8 layer into a cycle

    def explain_oom(self) -> AbstractContextManager[None]:
        """Return a context that turns an out-of-memory error into a message with a remedy."""
        return explain_out_of_memory(lambda: self._planned)

    def report(self, request: Request, run: "Run", seconds: float, path: Path | None) -> Report:
        from flowgen.optim import device as machine

        run.warn(check_speedup(request.settings, run.forecast, run.stats))
        return build_report(
            request.settings,
            run.forecast,
            run.stats,
            placement=self.placement(run.device, run.dtype),
            inputs=request.input_report,
            kept_frames=request.kept_frames,
            kv_bytes=run.kv_bytes,
            plan=run.memory_plan,
            first_frames=self.first_frames(request.settings),
            resumed=run.resumed,
            estimate=run.estimate,
            warnings=run.warnings,
            path=None if path is None else str(path),
            seconds={"total": seconds + (run.resumed or {}).get("denoise_s", 0), **run.seconds},
            device_bytes=machine.peak_device_bytes(run.device),
            host_bytes=machine.peak_host_bytes(),
            device_name=machine.device_name(run.device),
            kernels=run.kernels.described | {"compiled": run.compiled, "fused": run.fused_stages},
        )

    def find_weights(self) -> bool:
        """Use the model's weights if they are already downloaded, and return whether it has any."""
        if not self._has_weights and (folder := hub.local_folder(self.spec)):
            self._use_weights(folder)
        return self._has_weights

    @property
    def _resident(self) -> int:
        """A lower bound on the device bytes that the loaded model already holds."""
        return self._loaded.weights // (1 + self._fp8) if self._loaded else 0

    @property
    def _offloaded(self) -> int:
        return self._loaded.savings.offload_weights if self._loaded else 0

    def _device_and_dtype(self) -> tuple["torch.device", "torch.dtype"]:
        from flowgen.optim.device import choose_device, choose_dtype

        device = choose_device(self.device, self.spec.parameters)
        return device, choose_dtype(self.dtype, device)

    def planner(self, device: "torch.device", dtype: "torch.dtype") -> MemoryPlanner:
        return MemoryPlanner(self.spec, dtype.itemsize, device.type == "cpu", self._offloaded)

    def first_frames(self, settings: Settings) -> list[int]:
        return (
            first_frames(settings, self.spec.chunk_frames(settings)) if settings.prompt_at else [0]
        )

    def _use_weights(self, folder: Path) -> None:
        self.spec, self._has_weights = self.spec.with_weights(folder), True

    def placement(self, device: "torch.device", dtype: "torch.dtype") -> dict[str, str | None]:
        return {
            "checkpoint": None if self.checkpoint is None else str(self.checkpoint),
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
        }


def _in_background(function: Callable[[], None]) -> Callable[[], None]:
    """Start a function in a thread that Ctrl-C need not wait for, and return what waits for it."""
    ended: Future[None] = Future()

    def work() -> None:
        try:
            function()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=work, name="load", daemon=True).start()
    return ended.result


def check_device_name(device: str | None) -> None:
    if device is not None and not isinstance(device, str):
        raise InputError(f'device must be text, such as "cuda:0", not {device!r}.')
    if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"--device cannot be {device!r}: use cpu, cuda or cuda:N.")
