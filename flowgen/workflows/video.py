"""Makes one video: what `generate` and `stream` do."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flowgen.config.cards import CARDS, card_name
from flowgen.config.migrations import BEGUN_WITH
from flowgen.config.options import Options
from flowgen.config.schema import GIGA, OUTPUT_KEYS, SEEDS, Defaults
from flowgen.config.validation import flag
from flowgen.engine.memory import EXACT, ROUNDED, Precisions
from flowgen.engine.outputs import Destination, begun_recipes, default_stem, folder_of
from flowgen.engine.recipe import DEFAULTS, digest
from flowgen.engine.report import Report, to_json
from flowgen.engine.request import Request
from flowgen.engine.steering import Steering
from flowgen.errors import DiskError, InputError, Note
from flowgen.io.mp4 import check_format
from flowgen.listener import Listener
from flowgen.paths import PathLike, expand
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.kept_latents import KeptLatents
from flowgen.workflows.from_earlier.recorded_files import named_files
from flowgen.workflows.playback import Playback, check_stream, is_stream
from flowgen.workflows.rendering import Rendering
from flowgen.workflows.request_builder import RequestBuilder, VideoOptions
from flowgen.workflows.seeds import remembered

if TYPE_CHECKING:
    from torch import Tensor

    from flowgen.engine.run import Run


class VideoFileOptions(VideoOptions, total=False):
    """With the options that name a video's files."""

    output: PathLike | None
    report: PathLike | None
    save_latents: PathLike | None
    trace: PathLike | None


@dataclass(frozen=True)
class OutputPaths:
    video: PathLike | None = None
    report: PathLike | None = None
    latents: PathLike | None = None
    trace: PathLike | None = None

    @classmethod
    def taken_from(cls, options: VideoFileOptions) -> Self:
        """Remove the paths from some options."""
        video, report = options.pop("output", None), options.pop("report", None)
        return cls(video, report, options.pop("save_latents", None), options.pop("trace", None))

    @property
    def streams(self) -> bool:
        return is_stream(self.video)

    @property
    def file(self) -> PathLike | None:
        """The video's file. One that streams is also kept, under a default name."""
        return None if self.streams else self.video


class VideoJob:
    """Takes one video from its request to its files, with any earlier runs that it must replay."""

    request: Request

    def __init__(self, builder: RequestBuilder) -> None:
        self.builder, self.pipeline, self.started = builder, builder.pipeline, builder.started
        self.draws_seed = builder.draws_seed
        self._reuse: KeptLatents | None = None
        self._adopt(builder.build("current"))

    @property
    def reuse(self) -> KeptLatents:
        if self._reuse is None or not self._reuse.serves(self.request):
            self._reuse = KeptLatents(self.pipeline, self.request)
        return self._reuse

    def generate(
        self,
        paths: OutputPaths,
        listener: Listener | None,
        on_frames: Callable[["Tensor"], None] = lambda frames: None,
        more: Mapping[str, Any] | None = None,
    ) -> Report:
        """Make the video. Its report also gets the fields in `more`."""
        if paths.streams:
            check_stream()
        self._sample_for(paths.trace)
        with self.with_settled_seed(
            [paths.file], lambda j: j.has_state(paths.file), listener
        ) as job:
            return job._generate(paths, listener, on_frames, more or {})

    @property
    def identity(self) -> str:
        """A name for the file that was asked for, whatever the free memory makes of the request."""
        settings = self.request.settings
        latents = self.request.record().latents
        own = settings.model_dump(include={"model", *OUTPUT_KEYS})
        return digest(own | {"latents": latents})

    def has_state(self, output: PathLike | None) -> bool:
        """Return whether a stopped run has saved work on this seed, or on a run to be replayed."""
        settings = self.request.settings
        seeds = {settings.seed, *(each.request.settings.seed for each in self.reuse.replays)}
        stored = begun_recipes(default_stem(settings.prompt, settings.seed), output)
        return any(found and found["seed"] in seeds for found in stored)

    @contextmanager
    def with_settled_seed(
        self, outputs: list[Any], has_work: Callable[["VideoJob"], bool], listener: Listener | None
    ) -> Iterator["VideoJob"]:
        """Yield this job, under `--seed random` with the seed of any stopped run of its command."""
        if not self.draws_seed:
            yield self
            return
        place = list(map(str, [Path.cwd(), *outputs]))
        model, video = self.pipeline.family.name, self.with_seed(0).identity
        command = digest({"model": model, "video": video, "place": place})
        drawn = self.request.settings.seed
        with remembered(command, drawn, lambda seed: has_work(self.with_seed(seed))) as seed:
            (listener or Listener()).random_seed(seed, resumed=seed != drawn)
            yield self.with_seed(seed)

    def _generate(
        self,
        paths: OutputPaths,
        listener: Listener | None,
        on_frames: Callable[["Tensor"], None],
        more: Mapping[str, Any],
    ) -> Report:
        pipeline = self.pipeline
        with self.destination(paths) as destination, ExitStack() as held:
            unfinished = destination.unfinished
            self.request = self.request.resuming(unfinished)
            bits = unfinished.precisions(self.request.recipe.of_latents)
            run = self.start(listener, bits, unfinished.picture)
            playback = held.enter_context(Playback(self.request, run)) if paths.streams else None
            try:
                if run.steering and self.builder.lines is not None:
                    run.steering.follow(self.builder.lines, run.listener)
                if playback:
                    playback.send_clip()
                with pipeline.explain_oom():
                    self._render(run, destination, playback.send if playback else on_frames)
                seconds = time.perf_counter() - self.started
                result = pipeline.report(self.request, run, seconds, destination.video.path)
                result |= more
                self.reuse.add_to_report(result)
                destination.report.write(to_json(result))
                destination.publish()
            except BaseException:
                if (self.reuse.resumable or run.resumable) and not destination.complete:
                    run.listener.kept(unfinished.path)
                raise
            if playback:
                playback.finish()
        return result

    def dry_run(self, paths: OutputPaths, card: str | None) -> Report:
        from flowgen.workflows.dry_run import REFUSED_HERE, dry_run, fits_unrounded

        self._sample_for(paths.trace)
        files = self.destination(paths, dry_run=True)
        if self.request.weights.parts.paths:
            self.request.spec.check_weights()
        if files.unfinished.precisions(self.request.recipe.of_latents) is None:
            self._fit_memory(partial(fits_unrounded, self.pipeline, card=card))
        result = dry_run(self.pipeline, self.request.warned(*self.reuse.warnings), card=card)
        self.reuse.add_to_forecast(result, card)
        try:
            needed = result["memory_plan"]["disk_gb"] * GIGA
            files.unfinished.check_space(needed, self.request.recipe.of_latents)
        except DiskError as refusal:
            result["warnings"].append(f"{REFUSED_HERE} {refusal}")
        return result

    def start(
        self,
        listener: Listener | None,
        bits: Precisions | None = None,
        picture: Path | None = None,
        steerable: bool = False,
    ) -> "Run":
        """Create the run. One that resumes has the `bits` of its saved state."""
        from flowgen.engine.preview import LivePreview

        if bits is None:
            self._fit_memory(self.pipeline.fits)
        request, preview = self.request, None
        if request.settings.engine.preview and (listener or picture):
            preview = LivePreview(listener or Listener(), picture)
        precisions = bits or (*EXACT, *ROUNDED)
        steering = None
        if steerable or request.steered:
            steering = Steering(request.spec, request.settings, paced=request.steered)
        run = self.pipeline.start(
            request,
            listener,
            precisions=precisions,
            preview=preview,
            steering=steering,
            started=self.started,
        )
        run.warn([*request.warnings, *self.reuse.warnings])
        return run

    def destination(self, paths: OutputPaths, dry_run: bool = False) -> Destination:
        self._keep_defaults(paths.file)
        request, settings, stopped = self.request, self.request.settings, self.builder.stopped
        stem = default_stem(settings.prompt, settings.seed)
        earlier = (path for run in settings.earlier_runs for _, path in named_files(run.settings))
        read = [*request.inputs.paths.values(), *self.builder.sources, *earlier]
        inputs = request.weights.files_read(read, [settings.policy])
        named = (paths.file, paths.report, paths.latents, paths.trace)
        begun = [each.request.recipe.of_latents for each in self.reuse.replays]
        if not (request.decodes_only or (stopped and settings.shown_frames)):
            begun.append(request.recipe.of_latents)  # a stopped run keeps its name and its state
        own_folder = paths.file and folder_of(expand(paths.file).resolve())
        if stopped and stopped == own_folder and not request.decodes_only:
            raise InputError(
                f"--from reads the stopped run of {paths.file}, so the new run cannot save its own "
                "state there. Choose another --output."
            )
        destination = Destination(stem, begun, *named, inputs, dry_run)
        with destination.claiming():
            suffix, sound = destination.unfinished.suffix, request.inputs.sound
            notes = check_format(
                suffix, request.file_shape, settings.lossless, sound, request.model_shape
            )
        self.request = request.warned(*notes)
        return destination

    def _render(
        self, run: "Run", destination: Destination, on_frames: Callable[["Tensor"], None]
    ) -> None:
        from safetensors.torch import save

        reused = self.reuse.latents(run, destination.unfinished)
        file = destination.latents
        with run.tracing(destination.trace):
            latents = Rendering(self.pipeline, self.request, run).render(
                destination.unfinished,
                keeps_latents=file is not None,
                reused=reused,
                on_frames=on_frames,
            )
        if file:
            with run.stage("write"):
                file.write(save(latents))

    def _adopt(self, request: Request, *notes: str) -> None:
        self.request = request
        self.request = replace(request, warnings=[*self._taken_files(), *request.warnings, *notes])

    def _sample_for(self, trace: PathLike | None) -> None:
        """A trace is of the sampling, so a video that could be decoded is sampled again for it."""
        if trace is not None and self.request.decodes_only:
            self.request = replace(self.request, repeats=None)

    def _taken_files(self) -> Iterator[str]:
        """Yield a note that names the files which a record, and not the user, has brought in."""
        own = list(named_files(dict(self.request.settings)))
        given = [
            (key, path)
            for key, path in own
            if self.builder.is_new or key in self.builder.given_keys
        ]
        for replay in self.reuse.replays:
            own += named_files(dict(replay.request.settings))
        if taken := [
            f"{flag(key)} {path}" for key, path in dict.fromkeys(own) if (key, path) not in given
        ]:
            yield Note(f"Using the files that the video was made with: {', '.join(taken)}.")

    def _with_defaults(self, defaults: Defaults) -> Request | None:
        """Return this job's request under other defaults, unless its options rule those out."""
        try:
            request = self.builder.build(defaults)
        except InputError:
            return None
        own = self.request.settings
        return request.with_seed(own.seed).changed("engine.resume", own.engine.resume)

    def _keep_defaults(self, output: PathLike | None) -> None:
        """Take the defaults with which this video was begun, if they are not the usual ones."""
        settings = self.request.settings
        stem = default_stem(settings.prompt, settings.seed)
        stored = [found for found in begun_recipes(stem, output) if found]
        if self.request.decodes_only or any(map(self.request.is_begun_in, stored)):
            return
        for found in stored:
            defaults = found.get(DEFAULTS, "former")
            request = self._with_defaults(defaults) if defaults in BEGUN_WITH else None
            if request and request.is_begun_in(found):
                self._adopt(request, Note(f"This video {BEGUN_WITH[defaults]}"))
                return

    def _fit_memory(self, fits: Callable[[Request], bool]) -> None:
        """Do without a KV cache if it does not fit unrounded, unless the user's choices need it."""
        settings, lean = self.request.settings, self.request.spec.lean_settings
        chosen = (
            "policy" in self.builder.given_keys or settings.kv.bits or self.request.decodes_only
        )
        if not (lean and self.builder.is_new) or chosen or fits(self.request):
            return
        request = self._with_defaults("lean")
        if request and not self.request.spec.kv_cache_elements(request.settings):
            own = request.settings
            if self.request.spec.kv_cache_elements(settings) and fits(request):
                note = (
                    "The KV cache does not fit in the memory, so this run takes upstream's "
                    f"sampler, which keeps none: full attention and {own.steps} steps, with "
                    f"{own.policy}. With more memory the same seed gives another video."
                )
                self._adopt(request, note)

    def with_seed(self, seed: int) -> "VideoJob":
        job = copy(self)
        job.request, job.draws_seed = self.request.with_seed(seed % SEEDS), False
        return job

    def restart(self) -> None:
        """Start the clock and read the store anew, since another job may have replayed a run."""
        self.started = time.perf_counter()
        self._reuse = None


def for_card(pipeline: Pipeline, card: str | None, options: Options) -> str | None:
    """Return a GPU's known name, and put its memory into the options of a forecast for it."""
    if not card:
        return None
    card = card_name(card)
    if (options.get("device") or pipeline.own_placement.device) == "cpu":
        raise InputError("--card forecasts a run on a GPU. Leave out --device cpu.")
    options["max_memory"] = options.get("max_memory") or CARDS[card].memory
    return card
