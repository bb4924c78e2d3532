"""Turns prompts, policies and sweeps into a comparison's rows, and into a job for each prompt."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple, cast

from flowgen.caching.policy import uncached
from flowgen.config.options import FLAGS, SECTIONS, Options, parse_value
from flowgen.config.schema import OUTPUT_KEYS, SEEDS, Settings
from flowgen.config.validation import flag, unknown_key
from flowgen.engine.recipe import digest
from flowgen.errors import InputError
from flowgen.io.prompts.file import MAX_SHOWN, PromptFile
from flowgen.listener import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.jobs import BatchOptions, Job, Variant
from flowgen.workflows.batch.plan import BatchPlan
from flowgen.workflows.experiment import (
    Prompts,
    check_policies,
    check_tuning,
    differs,
    policy_options,
    reference_options,
)

Sweep = Mapping[str, Sequence[Any]] | Sequence[str] | str  # values by key, or KEY=A,B,C

PLAIN = "none"
MAX_JOBS, MAX_ROWS = 100_000, 64
# What a prompt's row may not set, since it is what the rows of a comparison differ in.
POLICY_KEYS = ("policy", "speedup", "kv_budget", "kv_bits", "cache", "kv", "engine")
UNSWEPT = ("policy", "seed", "model", "device", "dtype", *OUTPUT_KEYS)


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The options of `flowgen compare` that neither `batch` has nor a video."""

    policies: Sequence[str]
    sweep: Sweep | None
    same_seed: bool
    rivals: bool
    lpips: bool
    keep_videos: bool
    trace: Path | None
    merge: Sequence[Path]
    floor: bool = True
    scores: Sequence[Path] = ()
    scores_within: str | None = None  # under --papers, the folder of this one of the tables


class Row(NamedTuple):
    """A policy at one value of each swept setting, or the reference of some."""

    name: str
    policy: str | None  # None for a reference
    sweep: dict[str, Any]
    reference: str


class Entry(NamedTuple):
    """A row's settings for one kind of prompt, and the name under which its results are stored."""

    variant: Variant
    key: str
    earlier_key: str  # the name up to release bb967e6, whose recipes had no contents


class PromptJob(NamedTuple):
    """All rows' videos of one prompt and seed."""

    first: Job  # of the first reference
    number: int  # its place in the comparison, from 0
    entries: dict[str, Entry]  # by the row's name
    own_negative: bool

    @property
    def name(self) -> str:
        return self.first.name

    def job(self, variant: Variant) -> Job:
        negative = self.first.negative if self.own_negative else variant.settings.negative
        return self.first._replace(variant=variant, negative=negative)


def entry_of(variant: Variant) -> Entry:
    recipe = Job(0, "", "a", "", 0, variant).recipe
    earlier = replace(recipe, contents={})
    return Entry(variant, digest(recipe.of_measurements), digest(earlier.of_measurements))


class ComparisonPlan:
    """A comparison's rows and jobs, all checked before any weights load."""

    def __init__(
        self,
        pipeline: Pipeline,
        prompts: Prompts,
        own: CompareOptions,
        batch: BatchOptions,
        options: Options,
        folder: Path,
        listener: Listener,
    ) -> None:
        check_policies(own.policies, options)
        swept = parse_sweep(own.sweep)
        points = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
        if len(points) * len(own.policies) > MAX_ROWS:
            raise InputError(f"A comparison takes up to {MAX_ROWS} rows. Sweep fewer values.")
        source = _source(prompts, swept)
        _assign_seeds(source, batch, options, own.same_seed)
        first = reference_options(_at(options, points[0]), own.policies)
        self.batch = plan = BatchPlan(pipeline, source, batch, first, folder, listener)
        if len(plan.jobs) > MAX_JOBS:
            raise InputError(f"A comparison takes up to {MAX_JOBS:,} prompts times samples.")

        self.rows: dict[str, Row] = {}
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in plan.groups}
        references = [self._references(_at(options, point), own.policies) for point in points]
        telling = _telling_keys(points, references)
        for point, entries in zip(points, references, strict=True):
            shared = {key: point[key] for key in telling}
            reference = self._add(Row(_name(PLAIN, shared), None, shared, ""), entries)
            check_tuning(plan.weights.spec, own.policies, _at(options, point))
            for policy in own.policies:
                self._add_policy(policy, options, point, reference)
        source.raise_problems()
        if all(row.policy is None for row in self.rows.values()):
            raise InputError(
                "Every comparison runs `none`. Name another policy to set against it, or a setting "
                "such as --kv-bits 8."
            )
        self.jobs = [
            PromptJob(job, number, self.entries[kind], "negative" in plan.values_of(kind))
            for number, (job, kind) in enumerate(zip(plan.jobs, plan.kinds, strict=True))
        ]
        self.warnings = [*dict.fromkeys([*plan.warnings, *self._check_prompts(source)])]
        self.files = plan.weights.files_read([*plan.files, *plan.model_files], own.policies)

    def _references(self, options: Options, policies: Sequence[str]) -> dict[str, Entry]:
        plan, entries = self.batch, {}
        for kind in plan.groups:
            with plan.noting(kind):
                request = plan.request(kind, reference_options(options, policies))
                plain = request.with_settings(uncached(request.settings))
                entries[kind] = entry_of(plan.variant(plain))
        plan.source.raise_problems()
        return entries

    def _add_policy(
        self, policy: str, options: Options, point: dict[str, Any], reference: Row
    ) -> None:
        plan, entries, taken = self.batch, {}, point
        known, changed = set(plan.warnings), False
        for kind in plan.groups:
            plain = self.entries[kind][reference.name].variant.settings
            with plan.noting(kind):
                chosen = policy_options(plan.weights.spec, _at(options, point), plain, policy)
                entries[kind] = entry_of(plan.variant(plan.request(kind, chosen)))
                changed |= differs(entries[kind].variant.settings, plain)
                given = {**chosen, **(chosen["overrides"] or {})}
                taken = {key: v for key, v in point.items() if key in given and given[key] == v}
        label = next(iter(entries.values())).variant.settings.policy if entries else policy
        name = _name(label, taken)
        if label == PLAIN and name == reference.name:
            name = f"{name}, changed"
        for message in [message for message in plan.warnings if message not in known]:
            del plan.warnings[message]
            plan.warnings[f"{label}: {message}"] = None
        if changed:
            self._add(Row(name, label, taken, reference.name), entries)

    def _add(self, row: Row, entries: dict[str, Entry]) -> Row:
        row = self.rows.setdefault(row.name, row._replace(reference=row.reference or row.name))
        for kind, entry in entries.items():
            self.entries[kind].setdefault(row.name, entry)
        return row

    def _check_prompts(self, source: PromptFile) -> list[str]:
        """Refuse any prompt that the model cannot read, since a row with a gap would be useless."""
        warnings, known = [], set(self.batch.warnings)
        for job in {job.line: job for job in self.batch.jobs}.values():
            try:
                found = self.batch.weights.spec.warnings(job.settings)
                warnings += [f"{source.place(job.line)}: {w}" for w in found if w not in known]
            except InputError as error:
                source.note(job.line, error)
        source.raise_problems()
        return warnings[:MAX_SHOWN]


def parse_sweep(sweep: Sweep | None) -> dict[str, list[Any]]:
    if not isinstance(sweep, Mapping):
        texts = [sweep] if isinstance(sweep, str) else sweep or ()
        pairs = [_split(text) for text in texts]
        if len(sweep := dict(pairs)) < len(pairs):
            raise InputError("--sweep names a key twice. List all of its values at once.")
    swept = {}
    for spelled, values in sweep.items():
        key = spelled.lstrip("-").replace("-", "_")
        if key in UNSWEPT:
            other = {"policy": "--policies", "seed": "--samples"}.get(key, "a comparison for each")
            raise InputError(f"--sweep cannot vary the {key}. Use {other}.")
        if key.partition(".")[0] not in SECTIONS and flag(key) not in FLAGS:
            raise InputError(f"--sweep: {unknown_key(key, FLAGS)}")
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"The sweep of {key} needs a list of values, such as [2, 3, 4].")
        swept[key] = list(values)
    return swept


def _split(text: str) -> tuple[str, list[Any]]:
    """Split `KEY=A,B,C` at the commas that lie outside a list's brackets."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values: list[Any] = []
    for item in filter(None, map(str.strip, re.findall(r"(?:\[[^\]]*\]|[^,])+", listed))):
        values.append(parse_value(key, item))
        with suppress(ValueError):
            values[-1] = json.loads(item, parse_constant=str)
    if not values:
        raise InputError(f"--sweep takes KEY=A,B,C, such as speedup=2,3,4, not {text!r}.")
    return key, values


def _at(options: Options, point: Mapping[str, Any]) -> Options:
    dotted = {key: value for key, value in point.items() if "." in key}
    plain = {key: value for key, value in point.items() if key not in dotted}
    length = dict.fromkeys(("frames", "seconds")) if plain.keys() & {"frames", "seconds"} else {}
    overrides = {**(options.get("overrides") or {}), **dotted}
    return cast(Options, {**options, **length, **plain, "overrides": overrides})


def _telling_keys(points: list[dict[str, Any]], references: list[dict[str, Entry]]) -> list[str]:
    """Return the swept keys that change the reference too, so that each value needs its own."""

    def keys(entries: dict[str, Entry]) -> list[tuple[str, str]]:
        return [(entry.key, entry.variant.settings.negative) for entry in entries.values()]

    telling = set()
    for (a, ours), (b, theirs) in combinations(zip(points, references, strict=True), 2):
        if len(apart := [key for key in a if a[key] != b[key]]) == 1 and keys(ours) != keys(theirs):
            telling.update(apart)
    return [key for key in points[0] if key in telling]


def _name(label: str, point: Mapping[str, Any]) -> str:
    values = (
        f"{k}={v if isinstance(v, str) else json.dumps(v, default=str)}" for k, v in point.items()
    )
    return ", ".join([label, *values])


def _source(prompts: Prompts, swept: Mapping[str, Any]) -> PromptFile:
    if not isinstance(prompts, os.PathLike):
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if not 1 <= len(listed) <= MAX_JOBS:
            raise InputError(f"Give 1 to {MAX_JOBS:,} prompts, not {len(listed):,}.")
        return PromptFile(listed)
    source = PromptFile(prompts)
    for line, values in source.rows:
        if own := [key for key in values if key.partition(".")[0] in POLICY_KEYS or key in swept]:
            source.note(line, f"a comparison sets {own[0]} itself, for all prompts. Remove it.")
    source.raise_problems()
    return source


def _assign_seeds(source: PromptFile, batch: BatchOptions, options: Options, same: bool) -> None:
    """Give each row without a seed the next unused one. A benchmark's layout has its own rule."""
    seed = BatchPlan.first_seed(options)
    if same or batch.layout is None:
        for number, (_, values) in enumerate(source.rows):
            offset = 0 if same else number * (batch.samples or 1)
            values.setdefault("seed", (seed + offset) % SEEDS)


def rival_variant(reference: Variant, steps: int, sampler: Mapping[str, Any]) -> Variant:
    """Return the uncached sampler with fewer steps, which gets the reference's noise."""
    plain: Settings = reference.settings
    if steps == plain.steps:
        return reference
    settings = plain.changed("steps", steps).changed(
        "sampler", plain.sampler.model_copy(update=sampler)
    )
    recipe = reference.recipe.adding(noise_of_steps=plain.steps)
    return reference._replace(settings=settings, recipe=recipe)


def rival_name(row: str) -> str:
    return f"fewer-steps@{row}"


def with_rivals(rows: Mapping[str, Row], rivals: bool) -> Iterator[tuple[str, Row]]:
    """Yield each name of the results in order, with its row. A rival has its policy's."""
    for reference in (row for row in rows.values() if row.policy is None):
        yield reference.name, reference
        own = [row for row in rows.values() if row.policy and row.reference == reference.name]
        order = list(dict.fromkeys(row.policy for row in own))
        for row in sorted(own, key=lambda row: order.index(row.policy)):
            yield row.name, row
            if rivals:
                yield rival_name(row.name), row
