"""The pipeline checks a request, loads the weights once, streams the frames, and reports."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, cast

from flowgen.config.options import Options, chosen_keys
from flowgen.config.parts import Parts
from flowgen.config.schema import INPUT_KEYS, EarlierRun
from flowgen.engine.forecast import forecast, no_sampling
from flowgen.engine.latent_store import Piece
from flowgen.engine.memory import (
    EXACT,
    MemoryPlan,
    MemoryPlanner,
    Precisions,
    explain_out_of_memory,
    real_limits,
)
from flowgen.engine.recipe import FlatRecipe
from flowgen.engine.report import Report, build_report, check_rounding, check_speedup
from flowgen.engine.request import Placement, Request, check_placement
from flowgen.engine.weights import Weights
from flowgen.errors import InputError
from flowgen.io.files import weights_hash
from flowgen.io.inputs import Inputs
from flowgen.listener import Listener
from flowgen.models.base import find_model
from flowgen.models.network import Decode, DecodesAlone, Model, Segment
from flowgen.optim.host import peak_host_bytes
from flowgen.paths import PathLike

if TYPE_CHECKING:
    import torch

    from flowgen.engine.run import Run, RunOptions

OPENED_WEIGHTS = 4  # how many choices of files keep their headers and hashes in memory


class LoadedFor(NamedTuple):
    """All that a loaded model depends on."""

    weights: Weights
    device: "torch.device"
    dtype: "torch.dtype"
    offloaded: int
    fp8: bool


class Loaded(NamedTuple):
    model: Model
    key: LoadedFor
    identity: FlatRecipe  # of the files that were read, for the recipe of saved state
    resident: int  # a lower bound on the bytes that it holds on its device


class Pipeline:
    """Runs one model on one device. It delays torch's slow import until `start`.

    Its own weights and placement are those of every request that names no others. It holds the
    loaded model, and nothing else of any request.
    """

    def __init__(
        self,
        model: str,
        checkpoint: PathLike | None,
        device: str | None,
        dtype: str | None,
        text_encoder: PathLike | None = None,
        vae: PathLike | None = None,
    ) -> None:
        self.own_placement = check_placement(device, dtype)
        named = {"checkpoint": checkpoint, "text_encoder": text_encoder, "vae": vae}
        self.own_parts, self.family = Parts().updated(named), find_model(model)
        self._opened = deque([Weights(self.family, self.own_parts)], maxlen=OPENED_WEIGHTS)
        self._loaded: Loaded | None = None
        self._latest_plan: MemoryPlan | None = None  # to explain running out of memory

    def weights_for(self, values: Mapping[str, Any]) -> Weights:
        """Return the weights that some options or settings name. Only their headers are read."""
        parts = self.own_parts.updated(values)
        loaded = [self._loaded.key.weights] if self._loaded else []
        for weights in (*loaded, *self._opened):
            if weights.parts == parts and weights.is_current():
                return weights
        self._opened.appendleft(Weights(self.family, parts))
        return self._opened[0]

    def placement_for(self, options: Mapping[str, Any]) -> Placement:
        asked = check_placement(options.get("device"), options.get("dtype"))
        own, family = self.own_placement, self.family
        if (dtype := asked.dtype or own.dtype) not in (None, *family.dtypes):
            raise InputError(
                f"{family.name} cannot run in {dtype}. Use --dtype "
                f"{' or '.join(family.dtypes)}, or leave it out."
            )
        return Placement(asked.device or own.device, dtype)

    def checked(self, options: Options) -> Options:
        """Refuse options for another model or a bad placement. Return them with arrays as files."""
        if options.get("model") not in (None, name := self.family.name):
            model = options["model"]
            raise InputError(
                f"These settings are for {model}, not {name}. Use Generator({model!r})."
            )
        self.placement_for(options)
        spec, taken = self.weights_for(options).spec, dict[str, Any](options)
        for key in INPUT_KEYS:
            if not isinstance(taken.get(key), str | os.PathLike | None):
                from flowgen.io.arrays import as_file

                fps = spec.resolve("a", {"fps": options.get("fps"), "policy": "none"})[0].fps
                taken[key] = as_file(key, taken[key], fps)
        return cast(Options, taken)

    def request(self, prompt: str, options: Options) -> Request:
        """Build a request. Its settings are checked before the inputs are read, and again after."""
        options = self.checked(options)
        weights, placement = self.weights_for(options), self.placement_for(options)
        settings, warnings = weights.spec.resolve(prompt, options)
        inputs = Inputs(options, Request(settings, weights, placement).host_limit)
        if inputs.paths:
            settings, warnings = weights.spec.resolve(prompt, options, inputs)
        frames, described, cropped = inputs.read(settings)
        warnings += cropped
        chosen = chosen_keys(options, settings)
        request = Request(settings, weights, placement, warnings, inputs, frames, described, chosen)
        return request.with_hashed_files()

    def start(
        self,
        request: Request,
        listener: Listener | None,
        planned: bool = False,
        precisions: Precisions = EXACT,
        **options: "Unpack[RunOptions]",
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

        spec, settings, engine = request.spec, request.settings, request.settings.engine
        device, dtype = request.device_and_dtype()
        machine.check_usable(device)
        if engine.fp8:
            fp8.check(device, dtype)
        plan = self._latest_plan = self.plan_memory(request, precisions)
        # A refusal must come before any download.
        if settings.speedup and not (planned or request.decodes_only):
            forecast(spec.plan(settings, dtype))
        fused = spec.fusion() if engine.fused and fusion.has_triton(device) else None
        rates, loaded = measured_rates(device, dtype), self._loaded is not None
        run = Run(
            device,
            dtype,
            spec.head_dim,
            engine.dense_kernel,
            listener,
            compiles=engine.compile,
            fp8=engine.fp8,
            fusion=fused,
            memory_plan=plan,
            estimator=partial(
                estimate, spec, settings, plan, rates, itemsize=dtype.itemsize, loaded=loaded
            ),
            forecast=no_sampling(settings) if request.decodes_only else None,
            **options,
        )
        machine.reset_peak(device)
        run.warn(plan.warnings)
        run.warn(check_rounding(settings, {run.kernels.name, run.kernels.token_kernel}))
        return run

    def plan_memory(self, request: Request, precisions: Precisions = EXACT) -> MemoryPlan:
        """Fit a run into the memory that is free now, or refuse it."""
        device, dtype = request.device_and_dtype()
        planner = self.planner(request, device, dtype)
        room = real_limits(
            request.settings, device, 0 if planner.only_vae else self._resident(device)
        )
        return planner.choose(request.settings, room, precisions)

    def fits(self, request: Request) -> bool:
        """Return whether a run fits into the memory that is free now, with nothing rounded."""
        from flowgen.optim.device import check_usable

        device, dtype = request.device_and_dtype()
        check_usable(device)
        room = real_limits(request.settings, device, self._resident(device))
        return (
            self.planner(request, device, dtype).first_fitting(request.settings, room) is not None
        )

    def load(self, request: Request, run: "Run", encodes_text: bool = False) -> Model:
        """Return the model, downloading and loading it on the first call.

        It is reloaded for a run with other weights, LoRAs, placement, offloading or FP8 setting.
        With `encodes_text`, a GPU encodes the prompts while the DiT's weights are read.
        """
        from flowgen.optim import fp8

        weights, offloaded = request.weights, run.savings.offload_weights
        wanted = LoadedFor(weights, run.device, run.dtype, offloaded, run.fp8)
        if self._loaded is None or wanted != self._loaded.key:
            weights.fetch(run.listener)
            self.unload()
            with run.stage("load"):
                spec, dated = weights.spec, bool(weights.parts.checkpoint)
                identity = {"weights": weights_hash(spec.weight_files, dated), **vars(spec.config)}
                identity |= weights.checkpoint_values()
                model, read_weights = spec.begin_loading(run.device, run.dtype, offloaded)
            if encodes_text and run.device.type == "cuda":
                read_weights = _in_background(read_weights)
                run.encode_text(model, request.settings)
            with run.stage("load"):
                read_weights()
                if run.fp8:
                    fp8.quantise(model.blocks)
            resident = run.memory_plan.weights // (1 + run.fp8) if run.memory_plan else 0
            self._loaded = Loaded(model, wanted, identity, resident)
        return self._loaded.model

    def stream(
        self, request: Request, run: "Run", reused: Iterable[Piece] = ()
    ) -> Iterator[Segment]:
        """Yield the video's frames as they finish, until `run.stopping` is set.

        `reused` has the latents of the last of the request's earlier runs, or all of them if it
        only decodes.
        """
        import torch

        from flowgen.engine.generate import decode, generate
        from flowgen.engine.run import Stopped

        settings = request.settings
        with self.explain_oom(), suppress(Stopped):
            if request.decodes_only:
                with torch.inference_mode():
                    decoder = self._decoder(request, run)
                segments = decode(decoder, settings.length, run, reused)
            else:
                model = self.load(request, run, encodes_text=True)
                segments = generate(model, settings, run, request.input_frames, reused)
            for segment in segments:
                yield segment
                if run.stopping.is_set():
                    return

    def _decoder(self, request: Request, run: "Run") -> Decode:
        """Return what decodes a video. If the family can, it loads only its VAE for that."""
        request.weights.fetch(run.listener)
        spec, settings, inputs = request.spec, request.decoded_settings, request.input_frames
        if not isinstance(spec, DecodesAlone):
            model = self.load(request, run, encodes_text=True)
            return model.begin(settings, run.encode_text(model, settings), run, inputs).decode
        if self._loaded and self._loaded.key[:3] == (request.weights, run.device, run.dtype):
            vae = cast(Any, self._loaded.model).vae
        else:
            with run.stage("load"):
                vae = spec.load_vae(run.device, run.dtype)
        with run.stage("decode"):
            return spec.decoder(vae, settings, run, inputs)

    @property
    def loaded_identity(self) -> FlatRecipe:
        """What identifies the files that the loaded model was read from."""
        assert self._loaded is not None
        return self._loaded.identity

    def unload(self) -> None:
        if self._loaded is not None:
            self._loaded = None
            gc.collect()  # torchao ties each FP8 layer into a cycle

    def explain_oom(self) -> AbstractContextManager[None]:
        """Return a context that turns an out-of-memory error into a message with a remedy."""
        return explain_out_of_memory(lambda: self._latest_plan)

    def report(self, request: Request, run: "Run", seconds: float, path: Path | None) -> Report:
        from flowgen.optim import device as machine

        predicted, asked, request = run.forecast, request.settings, as_made(request, run)
        outdated: set[str] = set()
        if request.settings != asked:
            spec = request.spec
            predicted = forecast(spec.plan(request.settings, run.dtype))
            outdated = {*spec.warnings(asked)} - {*spec.warnings(request.settings)}
        run.warn(check_speedup(request.settings, predicted, run.stats))
        return build_report(
            request,
            record_of(request, run),
            predicted,
            run.stats,
            kv_bytes=run.kv_bytes,
            plan=run.memory_plan,
            resumed=run.resumed,
            first_frame=run.first_frame,
            # A paced video's frames are decoded while it waits, and so outside every stage.
            has_rate=not (run.overlaps and run.steering and run.steering.paced),
            estimate=run.estimate if request.settings.frames == asked.frames else None,
            warnings=[message for message in run.warnings if message not in outdated],
            path=None if path is None else str(path),
            seconds={"total": seconds + (run.resumed or {}).get("denoise_s", 0), **run.seconds},
            device_bytes=machine.peak_device_bytes(run.device),
            host_bytes=peak_host_bytes(),
            device_name=machine.device_name(run.device),
            kernels=run.kernels.described | {"compiled": run.compiled, "fused": run.fused_stages},
        )

    def _resident(self, device: "torch.device") -> int:
        """Return a lower bound on the bytes that the loaded model already holds on a device."""
        if self._loaded is None:
            return 0
        held = self._loaded.key.device
        same = (held.type, held.index or 0) == (device.type, device.index or 0)
        return self._loaded.resident if same else 0

    def planner(
        self, request: Request, device: "torch.device", dtype: "torch.dtype"
    ) -> MemoryPlanner:
        """Return a planner that knows which layers are on the host, if the model is loaded."""
        import torch

        offloaded, key = 0, self._loaded.key if self._loaded else None
        if key and (key.weights, key.device, key.dtype) == (request.weights, device, dtype):
            offloaded = key.offloaded
        on_cpu, half = device.type == "cpu", dtype == torch.float16
        only_vae = request.decodes_only and isinstance(request.spec, DecodesAlone)
        return MemoryPlanner(request.spec, dtype.itemsize, on_cpu, offloaded, half, only_vae)


def record_of(request: Request, run: "Run") -> EarlierRun:
    return request.record(run.memory_plan, (run.device, run.dtype))


def as_made(request: Request, run: "Run") -> Request:
    """Return the request that makes a run's video without any steering."""
    return (
        replace(request, settings=run.steering.settings, steered=False) if run.steering else request
    )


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
