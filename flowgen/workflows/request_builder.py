"""Turns the arguments of `generate` into a request: a new video, or one from an earlier run."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from flowgen.config.options import Options
from flowgen.config.schema import FILE_KEYS, Defaults
from flowgen.config.timed_prompts import parse_time
from flowgen.engine.request import Request
from flowgen.engine.steering import open_length
from flowgen.errors import InputError
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.changes import Aim, repeat
from flowgen.workflows.from_earlier.drafts import as_draft, within_reach
from flowgen.workflows.from_earlier.records import Source, read_record
from flowgen.workflows.from_earlier.stopped import finished_part
from flowgen.workflows.seeds import is_random, random_seed


class VideoOptions(Options, total=False):
    """With the options that build on an earlier run, or make a draft."""

    from_: Source | None  # a video, its report or that report's file, or a stopped run's folder
    redo_from: float | str | None
    draft: bool
    final: bool


class RequestBuilder:
    """Reads any earlier run once, and builds the video's request under any set of defaults."""

    def __init__(
        self,
        pipeline: Pipeline,
        prompt: str | None,
        options: VideoOptions,
        several_seeds: bool = False,
        lines: Iterable[str] | None = None,
    ) -> None:
        """With `lines`, the video is steered: each is a new prompt, and the last ends it."""
        given: dict[str, Any] = dict(options)
        source, redo_from = given.pop("from_", None), given.pop("redo_from", None)
        draft, final = given.pop("draft", False), given.pop("final", False)
        if source is None and redo_from is not None:
            raise InputError("--redo-from needs the video to redo. Give it with --from.")
        if final and (source is None or draft):
            raise InputError("--final makes a draft's final video. Give it --from, and no --draft.")
        if source is None and prompt is None:
            raise InputError("Give a prompt, or an earlier video with --from.")
        self.pipeline, self.started = pipeline, time.perf_counter()
        self.prompt, self.draft, self.lines, self.is_new = prompt, draft, lines, source is None
        self.given_keys = {key for key, value in given.items() if value is not None}
        self.draws_seed = is_random(given.get("seed"))
        if self.draws_seed:
            given["seed"] = random_seed()

        record, self.sources, state = (None, [], None) if source is None else read_record(source)
        self.stopped = state and state.parent.resolve()  # the folder of a run that it builds on
        if record and state:
            files = {key: given[key] for key in self.given_keys & {*FILE_KEYS}}
            record = finished_part(pipeline, record, state, files)
        cut = None if redo_from is None else parse_time(redo_from, "--redo-from")
        self.record, self.aim = record, Aim(options, cut, final, several_seeds, state is not None)

        runs = [record, *record.earlier_runs] if record else []
        is_draft = runs and all(run.settings["draft_of"] is not None for run in runs)
        if draft and (not is_draft or self.given_keys & {"policy", "speedup"}):
            given = as_draft(given)
        self.options = given

    def build(self, defaults: Defaults) -> Request:
        options = self.options | {"defaults": defaults}
        request = self._request(options) if self.lines is None else self._steered(options)
        _check_reuse(request)
        return request

    def _steered(self, options: dict[str, Any]) -> Request:
        plain = self._request(options | {"prompt_at": None})  # which may lie past the usual length
        longest = open_length(plain.spec, plain.settings)
        if not self.given_keys & {"frames", "seconds"}:
            options = options | {"frames": longest}
        request = self._request(options)
        if request.settings.shown_frames:
            raise InputError("--interactive has nothing left to steer. Give a greater length.")
        return replace(request, steered=True, repeats=None)

    def _request(self, options: dict[str, Any]) -> Request:
        if self.record is not None:
            record = self.record.model_copy(deep=True)
            return repeat(self.pipeline, record, options | {"prompt": self.prompt}, self.aim)
        assert self.prompt is not None
        request = self.pipeline.request(self.prompt, cast(Options, options))
        return within_reach(request, self.aim.options) if self.draft else request


def _check_reuse(request: Request) -> None:
    settings, spec = request.settings, request.spec
    if settings.reused_frames or settings.earlier_runs:
        stops = spec.chunk_ends(settings)[:-1]
        named = settings.earlier_runs and all(run.latents for run in settings.earlier_runs)
        if settings.reused_frames not in stops or not named or spec.layout_keys is None:
            raise InputError(
                "reused_frames and earlier_runs fit only the settings that they came with. To "
                "change a video that was extended or redone, give its report as `from_`."
            )
