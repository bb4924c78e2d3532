"""Turns a prompt file into a batch's jobs, each checked before any weights load."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from flowgen.config.options import Options, chosen_keys
from flowgen.config.parts import PART_KEYS, Parts
from flowgen.config.schema import INPUT_KEYS, MAX_PROMPT, SEEDS, Settings
from flowgen.config.timed_prompts import prompt_changes
from flowgen.config.unused import check_syntax
from flowgen.engine.request import Request
from flowgen.errors import InputError, Note, messages_of
from flowgen.io.files import content_hash
from flowgen.io.inputs import Inputs
from flowgen.io.prompts.file import PromptFile
from flowgen.listener import Listener
from flowgen.models.base import ModelSpec
from flowgen.paths import expand
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.campaign import VideoCost
from flowgen.workflows.batch.jobs import BatchOptions, Job, Queue, Variant
from flowgen.workflows.batch.layouts import NamedRow, check_names, name_rows
from flowgen.workflows.from_earlier.drafts import as_draft, within_reach
from flowgen.workflows.from_earlier.kept_latents import KeptLatents
from flowgen.workflows.from_earlier.records import read_record
from flowgen.workflows.request_builder import RequestBuilder, VideoOptions
from flowgen.workflows.seeds import is_random
from flowgen.workflows.video import VideoJob

MAX_JOBS = 2_000_000
JOB_KEYS = ("prompt", "negative", "seed", "output", "dimension", "scenario")  # not in a variant
EXCLUSIVE = (("frames", "seconds"), ("image", "video"))  # a row's key overrides both options


class BatchPlan:
    """A batch's jobs. Of rows that differ only in prompts and seeds, the longest is checked."""

    jobs: list[Job]
    files: list[Path]  # that the batch reads, and no output may replace
    groups: dict[str, list[NamedRow]]
    _open: Callable[..., Inputs]
    _hash: Callable[[Path], str]

    def __init__(
        self,
        pipeline: Pipeline,
        source: PromptFile,
        batch: BatchOptions,
        options: Options,
        folder: Path,
        listener: Listener,
    ) -> None:
        self.pipeline, self.batch, self.options = pipeline, batch, options
        self.source = source
        self.warnings: dict[str, None] = {}
        self.placement: dict[str, Any] = {}  # the device and the dtype
        self.first_seed(options)
        self.sources: list[Path] = []  # the videos and reports that rows are made from
        self._check_sources()
        source.check_model(pipeline.family.name)
        named = self._named(folder)
        for line, problem in check_names({name: v.row.line for name, v in named.items()}, folder):
            source.note(line, problem)
        groups: dict[str, list[NamedRow]] = defaultdict(list)
        for video in named.values():
            groups[_variant_key(video.row.values)].append(video)
        self.groups, requests = groups, {}
        # Many rows may share an input, which is then decoded and hashed once.
        self._open, self._hash = cache(self._open_inputs), cache(content_hash)
        for number, kind in enumerate(groups):
            listener.planning(number / len(groups) / 2)
            with self.noting(kind):
                requests[kind] = self.request(kind, options)
        source.raise_problems()  # before torch is imported, which a forecast needs

        self.forecasts: dict[str, tuple[dict[str, float | None], VideoCost, dict[str, Any]]] = {}
        self.model_files: set[Path] = set()
        variants = {}
        for number, (kind, request) in enumerate(requests.items()):
            listener.planning((1 + number / len(groups)) / 2)
            with self.noting(kind):
                variants[kind] = self.variant(request)
        source.raise_problems()
        parts = {Parts().updated(dict(each.settings)) for each in variants.values()}
        if len(parts) > 1 or any("from" in self.values_of(kind) for kind in groups):
            variants = {kind: own._replace(shares_weights=False) for kind, own in variants.items()}
        self.kinds = [sys.intern(_variant_key(video.row.values)) for video in named.values()]
        self.jobs = list(map(self._job, named.values(), map(variants.__getitem__, self.kinds)))
        self.warnings = dict.fromkeys([*source.warnings, *self._check_rows()]) | self.warnings
        given = [
            source.path,
            *self.sources,
            *([] if batch.names is None else [expand(batch.names)]),
        ]
        given += [path for request in requests.values() for path in request.inputs.paths.values()]
        policies = {request.settings.policy for request in requests.values()}
        self.weights = next(iter(requests.values())).weights  # whose presets apply to all rows
        self.files = self.weights.files_read([*given, *self.model_files], policies)

    @staticmethod
    def first_seed(options: Options) -> int:
        if not isinstance(seed := options.get("seed") or 0, Integral) or not 0 <= seed < SEEDS:
            fixed = ", so that a rerun finds the same videos" if is_random(seed) else ""
            raise InputError(f"--seed cannot be {seed!r}: use 0 to {SEEDS - 1}{fixed}.")
        return int(seed)

    def _check_sources(self) -> None:
        """Refuse the rows whose `from` cannot be used, and note the models of the others."""
        source, queue = self.source, self.batch.queue
        for line, values in source.rows:
            if "from" not in values:
                if "redo_from" in values or (queue and queue.final):
                    source.note(
                        line,
                        "it names no earlier video. Give it a `from` column, or give the folder "
                        "of the drafts in place of the file.",
                    )
            elif queue is None or self.batch.layout:
                source.note(line, "only `batch` takes a `from`, and not with --layout.")
            else:
                try:
                    found = read_record(self._locate(values["from"], Path.exists))
                except InputError as error:
                    source.note(line, error)
                    continue
                source.models.setdefault(found.record.settings["model"], line)
                self.sources += found.read
        source.raise_problems()

    def _check_rows(self) -> Iterator[str]:
        """Warn about what only a look at every row shows."""
        rows = self.source.rows
        found = ((line, check_syntax({"prompt": values["prompt"]})) for line, values in rows)
        if marked := [(line, notes[0]) for line, notes in found if notes]:
            yield (
                f"{len(marked):,} prompts have another tool's syntax, the first on line "
                f"{marked[0][0]}. {marked[0][1]}"
            )
        named = any(
            values.keys() & {*INPUT_KEYS, *PART_KEYS, "lora", "policy", "from"}
            for _, values in rows
        )
        if self.batch.inputs is not None and self.batch.layout != "physics-iq" and not named:
            yield "--inputs has no effect, since no row names an image, end_image or video."
        if self.options.get("seed") and self.source.seeded:
            yield "--seed has no effect, since every row has its own."

    def _named(self, folder: Path) -> dict[str, NamedRow]:
        source, named, repeated = self.source, dict[str, NamedRow](), []
        for video in name_rows(source, self.batch, self.options):
            if not video.name.endswith(".mp4"):
                video = self._as_begun(video, folder)
            (line, values), first = video.row, named.setdefault(video.name, video)
            if first is not video and _content(first) != _content(video):
                source.note(line, f"its video and line {first.row.line}'s are both {video.name!r}.")
            elif first is not video:
                repeated.append(line)
            if not 0 <= video.seed < SEEDS:
                source.note(line, f"its seed cannot be {video.seed}: use 0 to {SEEDS - 1}.")
            if max(len(values["prompt"]), len(values.get("negative", ""))) > MAX_PROMPT:
                source.note(line, f"a prompt may have up to {MAX_PROMPT:,} characters.")
            if len(named) > MAX_JOBS:
                raise InputError(f"A batch makes up to {MAX_JOBS:,} videos. Split {source.name}.")
        if not named and not source.problems:
            raise InputError(f"{source.name} has no row of take-1.")
        if repeated:
            source.warnings.append(
                Note(
                    f"{len(set(repeated))} rows repeat earlier ones and are made once; the first "
                    f"is on line {repeated[0]}."
                )
            )
        for name in (name for name in named if f"{name}.mp4" in named and name[-4:] != ".mp4"):
            source.note(named[name].row.line, f"{name} and {name}.mp4 would share one report.")
        return named

    def _as_begun(self, video: NamedRow, folder: Path) -> NamedRow:
        """Keep the name `a.webm.mp4` of a video that an earlier release made for `a.webm`."""
        number = f"-{video.sample}" if (self.batch.samples or 1) > 1 else ""
        name = f"{video.row.values.get('output')}{number}.mp4"
        names_format = name.lower().endswith(f"{video.name[-4:]}{number}.mp4")
        is_old = names_format and os.path.exists(folder / name)  # noqa: PTH110
        return video._replace(name=name) if is_old else video

    @contextmanager
    def noting(self, kind: str) -> Iterator[None]:
        """Record an `InputError` as a problem on the line of every row in the group."""
        try:
            yield
        except InputError as error:
            if kind == _variant_key({}) and not self.source.problems:
                raise  # the options are at fault, not a row
            for line in dict.fromkeys(video.row.line for video in self.groups[kind]):
                self.source.note(line, error)

    def values_of(self, kind: str) -> dict[str, Any]:
        return self.groups[kind][0].row.values

    def request(self, kind: str, shared: Options) -> Request:
        """Return a group's request without the inputs' pixels, which are read when a job runs."""
        values = max(self.groups[kind], key=_prompt_length).row.values
        options, queue = self._merged(values, shared), self.batch.queue
        if queue and "from" in values:
            return self._built_on(self.groups[kind][0], options, queue)
        asked, is_draft = options, bool(queue and queue.draft)
        if is_draft:
            options = cast(Options, as_draft(dict(options)))
        weights = self.pipeline.weights_for(options)
        spec, placement = weights.spec, self.pipeline.placement_for(options)
        prompt = values["prompt"][:MAX_PROMPT]
        if "story" in values:
            options = _with_story(spec, options, [prompt, *values["story"]])
        given: dict[str, Any] = dict(options)
        paths = tuple((key, expand(given[key])) for key in INPUT_KEYS if given.get(key) is not None)
        limit = math.inf
        if paths:
            limit = Request(spec.resolve(prompt, options)[0], weights, placement).host_limit
        inputs = self._open(paths, limit)
        settings, warnings = spec.resolve(prompt, options, inputs)
        own = spec.warnings(settings)  # which each job gets for its own prompt
        if self.batch.layout == "physics-iq":
            settings = self._five_seconds(settings)
        inputs.check_kept(settings)
        warnings = [warning for warning in warnings if warning not in own]
        chosen = chosen_keys(options, settings)
        request = Request(settings, weights, placement, warnings, inputs, chosen=chosen)
        return within_reach(request, asked) if is_draft else request

    def _built_on(self, video: NamedRow, options: Options, queue: Queue) -> Request:
        """Return the request of a row's first sample, as `generate --from` would make it."""
        values = video.row.values
        if "story" in values:
            raise InputError("it has both a list of prompts and a `from`. Use prompt_at.")
        if "seed" in values or options.get("seed") is not None:
            options = options | {"seed": video.seed}
        source, several = self._locate(values["from"], Path.exists), (self.batch.samples or 1) > 1
        own = {"from_": source, "redo_from": values.get("redo_from")}
        given = cast(VideoOptions, {**options, **own, "draft": queue.draft, "final": queue.final})
        builder = RequestBuilder(self.pipeline, values["prompt"] or None, given, several)
        return VideoJob(builder).request

    def _locate(self, path: str, found: Callable[[Path], bool] = Path.is_file) -> str:
        """Look in --inputs and beside the prompt file, or else keep the value as typed."""
        base = self.source.folder if self.batch.inputs is None else expand(self.batch.inputs)
        places = (base / expand(path), self.source.folder / expand(path))
        return str(next(filter(found, places), path))

    def _open_inputs(self, paths: tuple[tuple[str, Any], ...], memory: float) -> Inputs:
        inputs = Inputs(dict(paths), memory)
        inputs.pictures.clear()
        return inputs

    def _merged(self, values: dict[str, Any], shared: Options) -> Options:
        not_options = (*JOB_KEYS, "story", "from", "redo_from")
        own = {k: v for k, v in values.items() if k not in not_options and "." not in k}
        locate = self._locate
        own |= {key: locate(own[key]) for key in own.keys() & {*INPUT_KEYS, "policy"}}
        own |= {key: locate(own[key], Path.exists) for key in own.keys() & {*PART_KEYS}}
        if "lora" in own:
            own["lora"] = [(locate(path), strength) for path, strength in own["lora"]]
        if "aspect" in own or {"width", "height"} <= own.keys():
            own = dict.fromkeys(("aspect", "width", "height")) | own
        replaced = {key: None for keys in EXCLUSIVE if own.keys() & {*keys} for key in keys}
        if own.get("policy", "").lower() == "none":
            replaced["speedup"] = None
        dotted = {key: value for key, value in values.items() if "." in key}
        own["overrides"] = {**(shared.get("overrides") or {}), **dotted}
        own |= {"negative": values["negative"]} if "negative" in values else {}
        return cast(Options, {**shared, **replaced, **own})

    def _five_seconds(self, settings: Settings) -> Settings:
        if not float(5 * settings.fps).is_integer():
            raise InputError(f"Five seconds at --fps {settings.fps:g} are no whole frames. Use 24.")
        return settings.changed("frames", settings.frames + self._skipped(settings))

    def _skipped(self, settings: Settings) -> int:
        """Return the leading frames to drop, since Physics-IQ scores what follows its image."""
        drops = self.batch.layout == "physics-iq" and settings.image
        return self.pipeline.family.image_frames if drops else 0

    def variant(self, request: Request) -> Variant:
        weights, settings, paths = request.weights, request.settings, request.inputs.paths
        # Neither a prompt's text nor an input's content changes the cost by much.
        costly = settings.model_dump(
            exclude={"prompt", "prompt_at", "negative", "seed", "lora", *INPUT_KEYS}
        )
        changes = prompt_changes(settings, request.spec.chunk_frames(settings))
        frames = [frame for frame, _ in changes]
        cost_key = repr([costly, [*paths], frames, request.placement, request.decodes_only])
        if cost_key not in self.forecasts:
            from flowgen.workflows.dry_run import dry_run  # which imports torch

            batch = self.batch
            report = dry_run(self.pipeline, request, False, batch.card, timed=batch.dry_run)
            if batch.dry_run:
                KeptLatents(self.pipeline, request).add_to_forecast(report, batch.card)
            counts = {key: report["pflops"][key] for key in ("executed", "no_reuse")}
            placement = {key: report["settings"][key] for key in ("device", "dtype")}
            self.forecasts[cost_key] = counts, VideoCost.of(report), placement
            self.warnings |= dict.fromkeys(messages_of(report))
            if self.batch.dry_run and weights.parts.paths:
                request.spec.check_weights()
        counts, cost, self.placement = self.forecasts[cost_key]
        self.warnings |= dict.fromkeys(request.spec.check(settings))
        self.model_files.update(weights.files_read((), ()))
        # A batch hashes its inputs' files, since it decodes them only when their job runs.
        hashes = {name: self._hash(paths[name]) if name in paths else None for name in INPUT_KEYS}
        skipped, dtype = self._skipped(settings), self.placement["dtype"]
        recipe = replace(request.recipe, inputs=hashes)
        recipe = recipe.adding(**weights.identity, dtype=dtype, skipped_frames=skipped)
        return Variant(
            settings,
            skipped,
            recipe,
            request.placement,
            counts,
            request.warnings,
            cost,
            request.file_shape,
            request.repeats,
            request.chosen,
        )

    def _job(self, video: NamedRow, variant: Variant) -> Job:
        (line, values), own = video.row, variant.settings
        if "from" in values:
            variant = variant._replace(repeats=None) if video.sample else variant
            seed = (own.seed + video.sample) % SEEDS
            return Job(line, video.name, own.prompt, own.negative, seed, variant)
        negative = values.get("negative", variant.settings.negative)
        return Job(line, video.name, values["prompt"], negative, video.seed, variant)


def _with_story(spec: ModelSpec[Any], options: Options, prompts: list[str]) -> Options:
    """Give each prompt an equal share of the length, or the default length if none is given."""
    if blank := [number for number, prompt in enumerate(prompts, 1) if not prompt.strip()]:
        raise InputError(f"Prompt {blank[0]} of its `prompts` is empty. Fill it in or remove it.")
    plain = spec.resolve(prompts[0], options | {"prompt_at": None})[0]
    if options.get("frames") is None and options.get("seconds") is None:
        frames = plain.frames * len(prompts)
        options = options | {"frames": frames}
    else:
        frames = plain.frames
    share = frames / len(prompts) / plain.fps
    spans = [(f"{number * share:f}", prompt) for number, prompt in enumerate(prompts) if number]
    return options | {"prompt_at": spans}


def _variant_key(values: dict[str, Any]) -> str:
    shared = [item for item in values.items() if "from" in values or item[0] not in JOB_KEYS]
    return repr((shared, "negative" in values))


def _prompt_length(video: NamedRow) -> int:
    return len(video.row.values["prompt"][:MAX_PROMPT])


def _content(video: NamedRow) -> dict[str, Any]:
    return video.row.values | {"seed": video.seed, "dimension": None}
