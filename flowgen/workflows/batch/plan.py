"""A batch's jobs, each checked before any weights load."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from flowgen.config.resolve import Options
from flowgen.config.schema import MAX_PROMPT, NAMES, SEEDS, Settings
from flowgen.errors import InputError
from flowgen.io.files import content_hash, weights_hash
from flowgen.io.inputs import NO_INPUTS, Inputs
from flowgen.io.prompts.file import PromptFile
from flowgen.paths import expand
from flowgen.pipeline import Pipeline, Request
from flowgen.workflows.batch.jobs import BatchOptions, Job, Variant
from flowgen.workflows.batch.layouts import NamedRow, check_names, name_rows

MAX_JOBS = 2_000_000
OWN = ("prompt", "negative", "seed", "output", "dimension", "scenario")  # of a job, not a variant
RIVALS = (("frames", "seconds"), ("image", "video"))  # a row's one replaces both of the options


class BatchPlan:
    """Rows that differ only in their texts and seeds are checked once, by the longest of them."""

    def __init__(
        self, pipeline: Pipeline, order: BatchOptions, options: Options, folder: Path
    ) -> None:
        self.pipeline, self.order, self.options = pipeline, order, options
        self.source = source = PromptFile(order.file)
        self.warnings: dict[str, None] = {}
        self.placement: dict[str, Any] = {}  # the device and the dtype
        if not 0 <= (options.get("seed") or 0) < SEEDS:
            raise InputError(f"--seed cannot be {options['seed']}: use 0 to {SEEDS - 1}.")
        named = self._named()
        for line, problem in check_names({name: d.row.line for name, d in named.items()}, folder):
            source.note(line, problem)
        groups: dict[str, list[NamedRow]] = defaultdict(list)
        for draft in named.values():
            groups[_kind(draft.row.values)].append(draft)
        self.groups, requests = groups, {}
        for kind, group in groups.items():
            with self._noting(kind):
                requests[kind] = self._request(max(group, key=_length).row.values)
        source.raise_problems()  # before torch is imported, which a forecast needs

        self.forecasts: dict[str, dict[str, float | None]] = {}
        self.weights = weights_hash(pipeline.spec.weight_files) if pipeline.checkpoint else None
        variants = {}
        for kind, request in requests.items():
            with self._noting(kind):
                variants[kind] = self._variant(request)
        source.raise_problems()
        self.jobs = [
            self._job(draft, variants[_kind(draft.row.values)]) for draft in named.values()
        ]
        self.warnings = dict.fromkeys(source.warnings) | self.warnings

    def _named(self) -> dict[str, NamedRow]:
        source, named, repeated = self.source, dict[str, NamedRow](), []
        for draft in name_rows(source, self.order, self.options):
            (line, values), first = draft.row, named.setdefault(draft.name, draft)
            if first is not draft and _content(first) != _content(draft):
                source.note(line, f"its video and line {first.row.line}'s are both {draft.name!r}.")
            elif first is not draft:
                repeated.append(line)
            if not 0 <= draft.seed < SEEDS:
                source.note(line, f"its seed cannot be {draft.seed}: use 0 to {SEEDS - 1}.")
            if max(len(values["prompt"]), len(values.get("negative", ""))) > MAX_PROMPT:
                source.note(line, f"a prompt may have up to {MAX_PROMPT:,} characters.")
            if len(named) > MAX_JOBS:
                raise InputError(f"A batch makes up to {MAX_JOBS:,} videos. Split {source.name}.")
        if not named and not source.problems:
            raise InputError(f"{source.name} has no row of take-1.")
        if repeated:
            source.warnings.append(
                f"{len(set(repeated))} rows repeat earlier ones and are made once; the first is on "
                f"line {repeated[0]}."
            )
        return named

    @contextmanager
    def _noting(self, kind: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if kind == _kind({}) and not self.source.problems:
                raise  # of the options, not of a row
            for line in dict.fromkeys(draft.row.line for draft in self.groups[kind]):
                self.source.note(line, error)

    def _request(self, values: dict[str, Any]) -> Request:
        """Without the inputs' pixels, which a job reads when its turn comes."""
        spec, options = self.pipeline.spec, self._merged(values)
        inputs = Inputs(options)
        settings, warnings = spec.resolve(values["prompt"][:MAX_PROMPT], options, inputs)
        general = [each for each in warnings if each not in spec.check(settings)]
        if self.order.layout == "physics-iq":
            settings = self._five_seconds(settings)
        inputs.pictures.clear()
        return Request(settings, inputs, NO_INPUTS, {}, general)

    def _merged(self, values: dict[str, Any]) -> Options:
        own = {key: value for key, value in values.items() if key not in OWN and "." not in key}
        base = self.source.folder if self.order.inputs is None else expand(self.order.inputs)
        for key in own.keys() & {*NAMES, "policy"}:
            # Beside the prompt file, or else as it was typed.
            places = (base / expand(own[key]), self.source.folder / expand(own[key]))
            own[key] = str(next(filter(Path.is_file, places), own[key]))
        replaced = {key: None for keys in RIVALS if own.keys() & {*keys} for key in keys}
        if own.get("policy", "").lower() == "none":
            replaced["speedup"] = None
        dotted = {key: value for key, value in values.items() if "." in key}
        own["overrides"] = {**(self.options.get("overrides") or {}), **dotted}
        own |= {"negative": values["negative"]} if "negative" in values else {}
        return cast(Options, {**self.options, **replaced, **own})

    def _five_seconds(self, settings: Settings) -> Settings:
        if not float(5 * settings.fps).is_integer():
            raise InputError(f"Five seconds at --fps {settings.fps:g} are no whole frames. Use 24.")
        return settings.changed("frames", settings.frames + self._skipped(settings))

    def _skipped(self, settings: Settings) -> int:
        """Physics-IQ scores what follows its picture."""
        return self.pipeline.spec.image_frames * bool(
            self.order.layout == "physics-iq" and settings.image
        )

    def _variant(self, request: Request) -> Variant:
        settings, paths = request.settings, request.inputs.paths
        # Neither a negative prompt's text nor an input's content changes the cost by much.
        like = repr([settings.model_dump(exclude={"prompt", "negative", "seed", *NAMES}), [*paths]])
        if like not in self.forecasts:
            report = self.pipeline.forecast(request, alone=False)
            self.forecasts[like] = {key: report["pflops"][key] for key in ("executed", "no_reuse")}
            self.placement = {key: report["settings"][key] for key in ("device", "dtype")}
            self.warnings |= dict.fromkeys(report["warnings"] + self.pipeline.spec.check(settings))
        marks = {"weights": self.weights, "dtype": self.placement["dtype"]}
        marks |= {name: content_hash(paths[name]) if name in paths else None for name in NAMES}
        skipped = self._skipped(settings)
        return Variant(settings, skipped, marks, self.forecasts[like], request.warnings)

    def _job(self, draft: NamedRow, variant: Variant) -> Job:
        line, values = draft.row
        negative = values.get("negative", variant.settings.negative)
        return Job(line, draft.name, values["prompt"], negative, draft.seed, variant)


def _kind(values: dict[str, Any]) -> str:
    return repr(([item for item in values.items() if item[0] not in OWN], "negative" in values))


def _length(draft: NamedRow) -> int:
    return len(draft.row.values["prompt"][:MAX_PROMPT])


def _content(draft: NamedRow) -> dict[str, Any]:
    return draft.row.values | {"seed": draft.seed, "dimension": None}
