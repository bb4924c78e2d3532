"""Implements `flowgen analyze`, which repeats the observations of the two caching papers."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

from flowgen.caching.motioncache import MotionCacheSettings
from flowgen.caching.policy import NoCacheSettings
from flowgen.config.options import Options
from flowgen.config.schema import KVSettings
from flowgen.engine.report import to_json
from flowgen.engine.request import Request
from flowgen.engine.sharing import settings_without_paths
from flowgen.errors import InputError
from flowgen.io.files import FileSet
from flowgen.listener import Listener
from flowgen.paths import FolderHider, PathLike, expand
from flowgen.pipeline import Pipeline
from flowgen.version import __version__

if TYPE_CHECKING:
    from numpy import ndarray

    from flowgen.workflows.analyze.statistics import Statistics

SCHEMA = 1
FIGURES = ("distance", "residuals", "motion", "ndcg")  # each has a PDF of that name


def analyze(
    pipeline: Pipeline, prompt: str, folder: PathLike, options: Options, listener: Listener
) -> dict[str, Any]:
    """Run the uncached model, write the analysis and its figures, and return analysis.json."""
    request, shadow = _request(pipeline, prompt, options)
    read = request.weights.files_read(request.inputs.paths.values(), [request.settings.policy])
    with FileSet(read) as files:
        with files.claiming():
            names = ("analysis.json", "analysis.html", *(f"{name}.pdf" for name in FIGURES))
            pending = {name: files.claim(expand(folder) / name) for name in names}
        from flowgen.workflows.analyze.figures import charts, render_page
        from flowgen.workflows.analyze.statistics import Statistics
        from flowgen.workflows.charts import to_pdf

        watched = Statistics(shadow.start, request.settings.steps)
        run = pipeline.start(request, listener, policy=watched, on_iteration=watched.after)
        run.warn(request.warnings)
        frames: dict[tuple[int, int], ndarray] = {}  # the last of each mapped chunk
        last_places: dict[tuple[int, int], int] = {}
        for segment in pipeline.stream(request, run):
            for frame, (chunk, place) in zip(segment.frames, segment.places, strict=True):
                if (key := (segment.window, chunk)) in watched.maps:
                    frames[key], last_places[key] = frame.numpy().copy(), place
        content = {
            "schema": SCHEMA,
            "version": __version__,
            "model": request.settings.model,
            "prompt": prompt,
            "settings": settings_without_paths(request.record().settings),
            **_described(watched, last_places, request.settings.grid),
            "warnings": FolderHider(read).within(run.warnings),
        }
        pictures = [frames[each["window"], each["chunk"]] for each in content["motion"]]
        drawn = charts(content, pictures)
        pending["analysis.json"].write(to_json(content))
        pending["analysis.html"].write(render_page(content, drawn))
        for name in FIGURES:
            pending[f"{name}.pdf"].write(to_pdf(drawn[name]))
        files.publish()
    return content


def _request(
    pipeline: Pipeline, prompt: str, options: Options
) -> tuple[Request, MotionCacheSettings]:
    """Return a request with the uncached arithmetic and MotionCache's signals, and its settings."""
    if pipeline.family.no_step_cache:
        raise InputError(
            f"analyze measures what a step cache could skip, and {pipeline.family.name} takes "
            "none. Use a SkyReels or MAGI model."
        )
    if options.get("speedup") is not None:
        raise InputError(
            "analyze runs every step. Give --set cache.threshold in place of --speedup."
        )
    request = pipeline.request(prompt, options | {"policy": options.get("policy") or "motioncache"})
    settings = request.settings
    if not isinstance(shadow := settings.cache, MotionCacheSettings) or not shadow.reuses:
        raise InputError(
            "In analyze, --policy names the MotionCache whose choice of tokens is shown. Use "
            "motioncache-slow, motioncache-fast or a preset that extends one."
        )
    exact = shadow.model_copy(update=NoCacheSettings().model_dump(exclude={"method"}))
    plain = {"cache": exact, "kv": KVSettings(), "engine": settings.engine.exact, "speedup": None}
    request = request.with_settings(settings.model_copy(update=plain))
    return request.changed("engine.resume", False), exact


def _described(
    watched: "Statistics", places: dict[tuple[int, int], int], grid: tuple[int, int]
) -> dict[str, Any]:
    def of_frame(key: tuple[int, int], values: Any) -> list[list[float]]:
        return values[min(places[key], len(values) - 1)].view(grid).tolist()

    return {
        "distance": [
            {"window": window, "chunk": chunk, "relative_l1": values}
            for (window, chunk), values in watched.distances.items()
        ],
        "residual_between_steps": watched.between_steps.described(),
        "residual_between_frames": watched.between_frames.described(),
        "motion": [
            {
                "window": key[0],
                "chunk": key[1],
                "latent_frame": places[key],
                "maps": {str(step): of_frame(key, each) for step, each in own["motion"].items()},
                "token_steps": own["token_steps"],
                "chosen": of_frame(key, own["chosen"]),
            }
            for key, own in watched.maps.items()
            if key in places  # or the video is trimmed before it
        ],
        "ndcg": [
            {
                "step": step,
                "mean": fmean(own for own, _ in pairs),
                "min": min(own for own, _ in pairs),
                "max": max(own for own, _ in pairs),
                "random": fmean(chance for _, chance in pairs),
            }
            for step, pairs in sorted(watched.rankings.items())
        ],
    }
