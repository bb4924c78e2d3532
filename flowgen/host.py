"""One model on one device: from checking a request, through loading, to a run's report."""

import gc
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.engine.fitting import MemoryPlanner
from flowgen.engine.ledger import NEAR, Ledger
from flowgen.engine.memory import EXACT, ROUNDED, MemoryPlan, Precisions
from flowgen.errors import InputError
from flowgen.listener import Listener
from flowgen.media.inputs import Inputs
from flowgen.models import hub
from flowgen.models.contract import Forecast, Given, Model
from flowgen.models.registry import find_model
from flowgen.paths import PathLike, expand
from flowgen.report import Report, build_report
from flowgen.resume.recipe import weights_mark
from flowgen.settings.resolve import Options, resolve
from flowgen.settings.schema import Settings
from flowgen.settings.story import first_frames

if TYPE_CHECKING:
    import torch

    from flowgen.engine.run import Run

DTYPES = ("float32", "bfloat16")


class Request(NamedTuple):
    """A video that has passed every check that needs no weights."""

    settings: Settings
    inputs: Inputs
    given: Given
    described: dict[str, Any]  # the inputs, for the report
    warnings: list[str]

    @property
    def kept_frames(self) -> int:
        return (self.settings.keep_clip and self.inputs.clip_length(self.settings.fps)) or 0


class Host:
    """torch takes seconds to import, so nothing imports it before `start` or `forecast`."""

    def __init__(
        self, model: str, checkpoint: PathLike | None, device: str | None, dtype: str | None
    ) -> None:
        check_device_name(device)
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"--dtype cannot be {dtype!r}: use {' or '.join(DTYPES)}.")
        self.device, self.dtype = device, dtype
        self.checkpoint = None if checkpoint is None else expand(checkpoint).absolute()
        self.card = find_model(model)
        self._model: Model[Any] | None = None
        self._has_weights, self._fp8, self.weights_mark = False, False, ""
        # The plan that the model was loaded for, and the latest run's.
        self._loaded: MemoryPlan | None = None
        self._planned: MemoryPlan | None = None
        source = self.checkpoint or self.card.source
        if isinstance(source, Path):
            self._use_weights(source)

    def request(self, prompt: str, options: Options) -> Request:
        """The settings are checked before the inputs are decoded, and again with them."""
        settings, warnings = resolve(self.card, prompt, options)
        inputs = Inputs(options)
        if inputs.paths:
            settings, warnings = resolve(self.card, prompt, options, inputs)
        given, described, cropped = inputs.read(settings)
        return Request(settings, inputs, given, described, warnings + cropped)

    def start(
        self,
        settings: Settings,
        listener: Listener | None,
        planned: bool = False,
        precisions: Precisions = EXACT,
    ) -> "Run":
        """Refuses a run that the device cannot hold or, unless `planned`, one out of reach.

        Videos that are measured or scored together must not differ by what memory was free, so
        only a video made alone has a choice of `precisions`.
        """
        from flowgen.engine import device as machine
        from flowgen.engine import fp8
        from flowgen.engine.run import Run

        card, engine = self.card, settings.engine
        device, dtype = self._device_and_dtype()
        machine.check_usable(device)
        if engine.fp8:
            fp8.check(device, dtype)
        self._planned = self.plan(settings, precisions)
        if settings.speedup and not planned:  # a refusal must come before any download
            card.forecast(settings, dtype)
        run = Run(
            device, dtype, card.head_dim, engine.attention, listener, engine.compile, engine.fp8
        )
        machine.reset_peak(device)
        run.plan = self._planned
        run.warn(_check_rounding(settings, run.plan, {run.kernels.name, run.kernels.varying}))
        return run

    def plan(self, settings: Settings, precisions: Precisions = EXACT) -> MemoryPlan:
        """Fit a run into the memory that is free now, or refuse it."""
        from flowgen.engine.limits import real_limits

        device, dtype = self._device_and_dtype()
        room = real_limits(settings, device, self._resident)
        return self._planner(device, dtype).choose(settings, room, precisions)

    def load(self, run: "Run") -> Model[Any]:
        """The model, which the first call downloads if need be and loads.

        It loads again only for a run that needs another share of it on the host, or in FP8.
        """
        from flowgen.engine import fp8

        offloaded = run.savings.offload_weights
        if self._model is None or (offloaded, run.fp8) != (self._offloaded, self._fp8):
            if not self._has_weights:
                run.listener.stage("download")
                self._use_weights(hub.download(self.card, run.listener))
            self.card = self.card.completed()
            self.unload()
            with run.stage("load"):
                self.weights_mark = weights_mark(
                    self.card.weight_files, dated=bool(self.checkpoint)
                )
                self._model = self.card.load(run.device, run.dtype, offloaded)
                if run.fp8:
                    fp8.quantise(self._model.blocks)
            self._loaded, self._fp8 = run.plan, run.fp8
        return self._model

    def unload(self) -> None:
        if self._model is not None:
            self._model = self._loaded = None
            gc.collect()  # torchao ties each FP8 layer into a cycle

    def explaining(self) -> AbstractContextManager[None]:
        """Turns running out of memory into a message."""
        from flowgen.engine.limits import explain_out_of_memory

        return explain_out_of_memory(lambda: self._planned)

    def report(self, request: Request, run: "Run", seconds: float, path: Path | None) -> Report:
        from flowgen.engine import device as machine

        run.warn(_check_landing(request.settings, run.forecast, run.ledger))
        return build_report(
            request.settings,
            run.forecast,
            run.ledger,
            placement=self._placement(run.device, run.dtype),
            inputs=request.described,
            kept_frames=request.kept_frames,
            kv_bytes=run.kv_bytes,
            plan=run.plan,
            first_frames=self._first_frames(request.settings),
            resumed=run.earlier,
            warnings=run.warnings,
            path=None if path is None else str(path),
            seconds={"total": seconds + (run.earlier or {}).get("denoise_s", 0), **run.seconds},
            device_bytes=machine.peak_device_bytes(run.device),
            host_bytes=machine.peak_host_bytes(),
            device_name=machine.device_name(run.device),
            kernels=run.kernels.described | {"compiled": run.compiled},
        )

    def forecast(self, request: Request, alone: bool = True) -> Report:
        """Of a video made `alone`, on this machine if it has the device, or else in a batch."""
        from flowgen.engine import device as machine
        from flowgen.engine import fp8, limits

        if not self._has_weights and (folder := hub.local_folder(self.card)):
            self._use_weights(folder)
        device, dtype = self._device_and_dtype(dry_run=True)
        if request.settings.engine.fp8 and device.type == "cpu":  # a GPU may be another machine's
            fp8.check(device, dtype)
        forecast = self.card.forecast(request.settings, dtype)
        ledger = forecast.expected if forecast.certain else None
        settings, planner = request.settings, self._planner(device, dtype)
        warnings = request.warnings + forecast.warnings + _check_landing(settings, forecast, ledger)
        bits = (*EXACT, *ROUNDED) if alone else EXACT
        plan = planner.choose(settings, limits.stated_limits(settings, device), bits)
        if alone and not settings.max_memory and machine.is_present(device):
            try:
                plan = self.plan(settings, bits)
            except InputError as refusal:  # the forecast may be meant for another machine or time
                warnings.append(f"It would be refused here and now. {refusal}")
        return build_report(
            request.settings,
            forecast,
            ledger,
            placement=self._placement(device, dtype),
            kv_bytes=plan.kv,
            plan=plan,
            first_frames=self._first_frames(settings),
            device_bytes=None if plan.on_cpu else plan.device,
            host_bytes=plan.whole_host,
            inputs=request.described,
            kept_frames=request.kept_frames,
            warnings=warnings + _check_rounding(settings, plan, {settings.engine.attention}),
        )

    @property
    def _resident(self) -> int:
        """The device's bytes that the model has already, at the least."""
        return self._loaded.weights // (1 + self._fp8) if self._loaded else 0

    @property
    def _offloaded(self) -> int:
        return self._loaded.savings.offload_weights if self._loaded else 0

    def _device_and_dtype(self, dry_run: bool = False) -> tuple["torch.device", "torch.dtype"]:
        from flowgen.engine.device import choose_device, choose_dtype

        device = choose_device(self.device, self.card.parameters, dry_run)
        return device, choose_dtype(self.dtype, device)

    def _planner(self, device: "torch.device", dtype: "torch.dtype") -> MemoryPlanner:
        return MemoryPlanner(self.card, dtype.itemsize, device.type == "cpu", self._offloaded)

    def _first_frames(self, settings: Settings) -> list[int]:
        return (
            first_frames(settings, self.card.chunk_frames(settings)) if settings.prompt_at else [0]
        )

    def _use_weights(self, folder: Path) -> None:
        self.card, self._has_weights = self.card.with_weights(folder), True

    def _placement(self, device: "torch.device", dtype: "torch.dtype") -> dict[str, str | None]:
        return {
            "checkpoint": None if self.checkpoint is None else str(self.checkpoint),
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
        }


def check_device_name(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"--device cannot be {device!r}: use cpu, cuda or cuda:N.")


def _check_rounding(settings: Settings, plan: MemoryPlan, kernels: set[str]) -> list[str]:
    warnings = []
    if plan.savings.kv_bits != settings.kv.bits:
        warnings.append(
            f"To fit the memory, keys and values are stored in {plan.savings.kv_bits} bits, which "
            "changes the video slightly. More memory, or a smaller size, would leave them exact."
        )
    rounded = {"engine.fp8": settings.engine.fp8, "Sage attention": "sage" in kernels}
    return warnings + [
        f"{name} computes in 8 bits, which changes the video. `flowgen compare` shows how much."
        for name, used in rounded.items()
        if used
    ]


def _check_landing(settings: Settings, forecast: Forecast, ledger: Ledger | None) -> list[str]:
    if settings.speedup is None or ledger is None:
        return []
    gain = forecast.no_reuse / ledger.flops
    if abs(settings.speedup / gain - 1) <= NEAR:
        return []
    return [
        f"{settings.policy} lands on {gain:.2f} times fewer FLOPs, not {settings.speedup:g}: each "
        "step that it computes is too large a share of the budget. More steps land nearer."
    ]
