"""One model on one device: from checking a request, through loading, to a run's report."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.engine.ledger import NEAR, Ledger
from flowgen.errors import InputError
from flowgen.listener import Listener
from flowgen.media.inputs import Inputs
from flowgen.models import hub
from flowgen.models.contract import Forecast, Given, Model
from flowgen.models.registry import find_model
from flowgen.paths import PathLike, expand
from flowgen.report import Report, build_report
from flowgen.settings.resolve import Options, resolve
from flowgen.settings.schema import Settings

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
        if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise InputError(f"--device cannot be {device!r}: use cpu, cuda or cuda:N.")
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"--dtype cannot be {dtype!r}: use {' or '.join(DTYPES)}.")
        self._device, self._dtype = device, dtype
        self.checkpoint = None if checkpoint is None else expand(checkpoint).absolute()
        self.card = find_model(model)
        self._model: Model[Any] | None = None
        self._has_weights = False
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

    def start(self, settings: Settings, listener: Listener | None, planned: bool = False) -> "Run":
        """Refuses a run that the device cannot hold or, unless `planned`, one out of reach."""
        from flowgen.engine import device as machine
        from flowgen.engine.run import Run

        card = self.card
        device = machine.choose_device(self._device, card.parameters)
        dtype = machine.choose_dtype(self._dtype, device)
        weights = 0 if self._model else card.parameters * dtype.itemsize
        kv_bytes = (card.kv_values(settings) + card.query_values(settings)) * dtype.itemsize
        machine.check_memory(device, weights, kv_bytes, card.less_memory)
        if settings.speedup and not planned:  # a refusal must come before any download
            card.forecast(settings, dtype)
        machine.reset_peak(device)
        return Run(device, dtype, card.head_dim, settings.engine.attention, listener)

    def load(self, run: "Run") -> Model[Any]:
        """The model, which the first call downloads if need be and loads."""
        if self._model is None:
            if not self._has_weights:
                run.listener.stage("download")
                self._use_weights(hub.download(self.card))
            self.card = self.card.completed()
            with run.stage("load"):
                self._model = self.card.load(run.device, run.dtype)
        return self._model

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
            warnings=run.warnings,
            path=None if path is None else str(path),
            seconds={"total": seconds, **run.seconds},
            device_bytes=machine.peak_device_bytes(run.device),
            host_bytes=machine.peak_host_bytes(),
            device_name=machine.device_name(run.device),
            attention=run.kernels.name,
        )

    def forecast(self, request: Request) -> Report:
        from flowgen.engine import device as machine

        if not self._has_weights and (folder := hub.local_folder(self.card)):
            self._use_weights(folder)
        device = machine.choose_device(self._device, self.card.parameters, dry_run=True)
        dtype = machine.choose_dtype(self._dtype, device)
        forecast = self.card.forecast(request.settings, dtype)
        ledger = forecast.expected if forecast.certain else None
        missed = _check_landing(request.settings, forecast, ledger)
        return build_report(
            request.settings,
            forecast,
            ledger,
            placement=self._placement(device, dtype),
            kv_bytes=self.card.kv_values(request.settings) * dtype.itemsize,
            inputs=request.described,
            kept_frames=request.kept_frames,
            warnings=request.warnings + forecast.warnings + missed,
        )

    def _use_weights(self, folder: Path) -> None:
        self.card, self._has_weights = self.card.with_weights(folder), True

    def _placement(self, device: "torch.device", dtype: "torch.dtype") -> dict[str, str | None]:
        return {
            "checkpoint": None if self.checkpoint is None else str(self.checkpoint),
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
        }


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
