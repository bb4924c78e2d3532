"""The Python API: load a model once, and generate many videos."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from flowgen.errors import InputError
from flowgen.listener import Listener
from flowgen.media.destination import Destination, default_stem
from flowgen.media.inputs import Inputs
from flowgen.media.mp4 import Mp4Writer
from flowgen.models import hub
from flowgen.models.contract import Given, Model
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


class Generator:
    """Weights load with the first video, once its settings and destination have been checked."""

    def __init__(
        self,
        model: str = "skyreels",
        *,
        checkpoint: PathLike | None = None,
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise InputError(f"--device cannot be {device!r}: use cpu, cuda or cuda:N.")
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"--dtype cannot be {dtype!r}: use {' or '.join(DTYPES)}.")
        self._device, self._dtype = device, dtype
        self._checkpoint = None if checkpoint is None else expand(checkpoint).absolute()
        self._card = find_model(model)
        self._model: Model[Any] | None = None
        self._has_weights = False
        source = self._checkpoint or self._card.source
        if isinstance(source, Path):
            self._use_weights(source)

    def generate(
        self,
        prompt: str,
        *,
        output: PathLike | None = None,
        report: PathLike | None = None,
        save_latents: PathLike | None = None,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> Report:
        """Write one video and its report, and return the report."""
        started = time.perf_counter()
        request = self._request(prompt, options)
        settings, card = request.settings, self._card
        stem, inputs = default_stem(prompt, settings.seed), request.inputs.paths.values()
        with Destination(stem, output, report, save_latents, inputs) as destination:
            # torch takes seconds to import, so it waits until the request is known to be good.
            from flowgen.engine import device as machine
            from flowgen.engine.run import Run

            device = machine.choose_device(self._device, card.parameters)
            dtype = machine.choose_dtype(self._dtype, device)
            weights = 0 if self._model else card.parameters * dtype.itemsize
            kv_bytes = (card.kv_values(settings) + card.query_values(settings)) * dtype.itemsize
            machine.check_memory(device, weights, kv_bytes, card.less_memory)
            machine.reset_peak(device)
            run = Run(device, dtype, card.head_dim, settings.engine.attention, listener)
            run.warn(request.warnings)
            run.seconds["load"] = time.perf_counter() - started
            with machine.explain_out_of_memory(card.less_memory):
                self._render(request, run, destination)

            result = build_report(
                settings,
                run.forecast,
                run.ledger,
                placement=self._placement(device, dtype),
                inputs=request.described,
                kept_frames=request.kept_frames,
                kv_bytes=run.kv_bytes,
                warnings=run.warnings,
                path=str(destination.video.path),
                seconds={"total": time.perf_counter() - started, **run.seconds},
                device_bytes=machine.peak_device_bytes(device),
                host_bytes=machine.peak_host_bytes(),
                device_name=machine.device_name(device),
                attention=run.kernels.name,
            )
            text = json.dumps(result, indent=2, ensure_ascii=False) + "\n"
            destination.report.write(text.encode(errors="backslashreplace"))
            destination.publish()
        return result

    def dry_run(self, prompt: str, **options: Unpack[Options]) -> Report:
        """The report as far as it can be forecast. Needs no weights, network or GPU."""
        request = self._request(prompt, options)
        settings = request.settings
        from flowgen.engine import device as machine

        if not self._has_weights and (folder := hub.local_folder(self._card)):
            self._use_weights(folder)
        device = machine.choose_device(self._device, self._card.parameters, dry_run=True)
        dtype = machine.choose_dtype(self._dtype, device)
        forecast = self._card.forecast(settings, dtype)
        return build_report(
            settings,
            forecast,
            forecast.expected if forecast.certain else None,
            placement=self._placement(device, dtype),
            kv_bytes=self._card.kv_values(settings) * dtype.itemsize,
            inputs=request.described,
            kept_frames=request.kept_frames,
            warnings=request.warnings + forecast.warnings,
        )

    def _request(self, prompt: str, options: Options) -> Request:
        """The settings are checked before the inputs are decoded, and again with them."""
        settings, warnings = resolve(self._card, prompt, options)
        inputs = Inputs(options)
        if inputs.paths:
            settings, warnings = resolve(self._card, prompt, options, inputs)
        given, described, cropped = inputs.read(settings)
        return Request(settings, inputs, given, described, warnings + cropped)

    def _use_weights(self, folder: Path) -> None:
        self._card, self._has_weights = self._card.with_weights(folder), True

    def _placement(self, device: "torch.device", dtype: "torch.dtype") -> dict[str, str | None]:
        return {
            "checkpoint": None if self._checkpoint is None else str(self._checkpoint),
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
        }

    def _load(self, run: "Run") -> Model[Any]:
        if self._model is None:
            if not self._has_weights:
                run.listener.stage("download")
                self._use_weights(hub.download(self._card))
            self._card = self._card.completed()
            with run.stage("load"):
                self._model = self._card.load(run.device, run.dtype)
        return self._model

    def _render(self, request: Request, run: "Run", destination: Destination) -> None:
        import torch
        from safetensors.torch import save

        settings = request.settings
        shape = (settings.width, settings.height, settings.fps)
        with Mp4Writer(destination.video.partial, *shape, settings.lossless) as writer:
            model = self._load(run)
            if settings.keep_clip:
                with run.stage("write"):
                    for frame in request.inputs.kept_frames(settings):
                        writer.write(frame)
            latents: dict[str, list[torch.Tensor]] = defaultdict(list)
            for segment in model.generate(settings, run, request.given):
                with run.stage("write"):
                    writer.write(segment.frames.numpy().data)
                if destination.latents:
                    latents[f"latents.{segment.window}"].append(segment.latents)
            with run.stage("write"):
                writer.finish()
                if destination.latents:
                    joined = {name: torch.cat(parts, dim=1) for name, parts in latents.items()}
                    destination.latents.write(save(joined))
