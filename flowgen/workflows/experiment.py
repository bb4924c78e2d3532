"""Holds what compare, bench and calibrate share: the settings to run, baselines and progress."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowgen.caching.policy import POLICIES, uncached
from flowgen.config.options import SECTIONS, Options
from flowgen.config.schema import SEEDS, Settings
from flowgen.engine.forecast import forecast
from flowgen.errors import InputError
from flowgen.io.prompts.file import PromptFile
from flowgen.listener import Listener
from flowgen.models.base import ModelSpec
from flowgen.pipeline import Pipeline

if TYPE_CHECKING:
    import torch

Prompts = str | Sequence[str] | os.PathLike[str]  # one prompt, several, or the `Path` of a file

MAX_POLICIES = 16
MAX_PROMPTS = 10_000
WARM_UP_FRAMES = 120  # enough to fill a window of either model


class Experiment:
    """The settings of an uncached reference and of each policy, checked before weights load.

    Every policy gets the reference's `sampler.` values. Prompt n gets the seed plus n.
    """

    def __init__(
        self, pipeline: Pipeline, prompts: Prompts, policies: Sequence[str], options: Options
    ) -> None:
        source = PromptFile(prompts) if isinstance(prompts, os.PathLike) else None
        if source:
            source.check_model(pipeline.family.name)
        if source or isinstance(prompts, str | os.PathLike):
            prompts = source.only_prompts() if source else [str(prompts)]
        if not 1 <= len(prompts) <= MAX_PROMPTS:
            raise InputError(f"Give 1 to {MAX_PROMPTS:,} prompts, not {len(prompts):,}.")
        check_policies(policies, options)
        plain = reference_options(options, policies)
        self.prompts, self.request = prompts, pipeline.request(prompts[0], plain)
        spec = self.request.spec
        self.reference = uncached(self.request.settings)
        self.warnings = [*(source.warnings if source else ()), *self.request.warnings]
        given = [*self.request.inputs.paths.values(), *([source.path] if source else [])]
        self.files = self.request.weights.files_read(given, policies)  # which no output may replace

        self.policies: dict[str, Settings] = {}
        check_tuning(spec, policies, options)
        for policy in policies:
            chosen = policy_options(spec, options, self.reference, policy)
            settings, warnings = spec.resolve(prompts[0], chosen, self.request.inputs)
            name = "none, changed" if settings.policy == "none" else settings.policy
            if differs(settings, self.reference):
                self.policies[name] = settings
            self.warnings += [f"{name}: {w}" for w in warnings if w not in self.request.warnings]

        known = set(self.warnings)
        for number, prompt in enumerate(prompts[1:], start=2):
            try:
                warnings = spec.resolve(prompt, plain, self.request.inputs)[1]
            except InputError as error:
                raise InputError(f"Prompt {number}: {error}") from error
            self.warnings += [f"Prompt {number}: {w}" for w in warnings if w not in known]

    def for_prompt(self, settings: Settings, index: int) -> Settings:
        seed = (settings.seed + index) % SEEDS
        return settings.model_copy(update={"prompt": self.prompts[index], "seed": seed})


def check_policies(policies: Sequence[str], options: Options) -> None:
    if isinstance(policies, str) or not 1 <= len(policies) <= MAX_POLICIES:
        raise InputError(f"--policies takes 1 to {MAX_POLICIES} names, such as flowcache-fast.")
    if stray := [name for name in ("policy", "cache", "keep_clip") if options.get(name)]:
        raise InputError(f"A comparison takes no {stray[0]}. Name its policies in `policies`.")


def check_tuning(spec: ModelSpec[Any], policies: Sequence[str], options: Options) -> None:
    for key in options.get("overrides") or ():
        if key.startswith("cache.") and not any(_takes_setting(spec, p, key) for p in policies):
            raise InputError(f"None of the policies has a setting {key}.")


def reference_options(options: Options, policies: Sequence[str]) -> Options:
    """Return the options whose settings, once `uncached`, are the reference of these policies."""
    given = (options.get("overrides") or {}).items()
    overrides = {key: value for key, value in given if not key.startswith("cache.")}
    return options | {
        "policy": "none",
        "overrides": overrides,
        "speedup": None,
        "compared_with": policies,
    }


def policy_options(
    spec: ModelSpec[Any], options: Options, reference: Settings, policy: str
) -> Options:
    """Return a policy's options: the reference's sampler, and the `cache.` settings that it has."""
    given = (options.get("overrides") or {}).items()
    overrides = {
        key: value
        for key, value in given
        if not key.startswith("cache.") or _takes_setting(spec, policy, key)
    }
    preset = spec.preset(policy)[1]
    method = POLICIES.get(preset.method)
    fixed = preset.cache.get("steps") or (method and not method.can_meet_a_cost())
    return options | {
        "policy": policy,
        "overrides": overrides,
        "sampler": reference.sampler.model_dump(),
        "speedup": None if fixed else options.get("speedup"),
    }


def differs(settings: Settings, reference: Settings) -> bool:
    return any(getattr(settings, name) != getattr(reference, name) for name in SECTIONS)


def _takes_setting(spec: ModelSpec[Any], policy: str, key: str) -> bool:
    """Return whether a policy takes the `cache.` setting `key`."""
    method = POLICIES.get(spec.preset(policy)[1].method)
    return method is None or key.removeprefix("cache.") in method.model_fields


class CombinedProgress(Listener):
    """A listener that forwards several videos' progress as one, and each warning only once."""

    def __init__(self, listener: Listener, videos: int, warns: bool = True) -> None:
        self.listener, self.videos, self.warns = listener, videos, warns
        self.done = 0
        self.warnings: list[str] = []

    def stage(self, name: str) -> None:
        self.listener.stage(name)

    def download(self, repository: str, size: int, folder: Path, free: int) -> None:
        self.listener.download(repository, size, folder, free)

    def progress(self, fraction: float) -> None:
        self.listener.progress((self.done + fraction) / self.videos)

    def warning(self, message: str) -> None:
        if self.warns and message not in self.warnings:
            self.warnings.append(message)
            self.listener.warning(message)


def warm_up(spec: ModelSpec[Any], plain: Settings) -> Settings:
    """Return settings for a brief run with the same shapes, which absorbs the kernels' setup."""
    fewest = next(filter(None, (spec.with_steps(plain, n) for n in range(1, plain.steps + 1))))
    return fewest.model_copy(update={"frames": min(plain.frames, WARM_UP_FRAMES), "prompt_at": []})


class FewerSteps:
    """The equal-cost baseline of a policy: the uncached sampler with fewer steps."""

    def __init__(self, spec: ModelSpec[Any], plain: Settings, dtype: "torch.dtype") -> None:
        variants = (spec.with_steps(plain, steps) for steps in range(1, plain.steps + 1))
        self.choices: list[Settings] = [variant for variant in variants if variant is not None]
        self.cost = cache(lambda index: forecast(spec.plan(self.choices[index], dtype)).no_reuse)

    def at_cost(self, flops: int) -> Settings:
        """Return the settings whose step count costs nearest to `flops`."""
        indices = range(len(self.choices))
        above = bisect_left(indices, flops, key=self.cost)
        near = indices[max(above - 1, 0) : above + 1]
        return self.choices[min(near, key=lambda index: abs(self.cost(index) - flops))]
