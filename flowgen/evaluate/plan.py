"""What a comparison or a benchmark will run, checked before any weights load."""

from collections.abc import Sequence

from flowgen.cache.methods import METHODS
from flowgen.errors import InputError
from flowgen.host import Host
from flowgen.settings.presets import find_preset
from flowgen.settings.resolve import SECTIONS, Options, resolve
from flowgen.settings.schema import SEEDS, Settings

MAX_POLICIES = 16
MAX_PROMPTS = 10_000


class Plan:
    """Every row has the plain run's `sampler.` values. Prompt n has the seed plus n."""

    def __init__(
        self, host: Host, prompts: Sequence[str], policies: Sequence[str], options: Options
    ) -> None:
        if not 1 <= len(prompts) <= MAX_PROMPTS:
            raise InputError(f"Give 1 to {MAX_PROMPTS:,} prompts, not {len(prompts):,}.")
        if isinstance(policies, str) or not 1 <= len(policies) <= MAX_POLICIES:
            raise InputError(f"--policies takes 1 to {MAX_POLICIES} names, such as flowcache-fast.")
        if stray := [name for name in ("policy", "cache", "keep_clip") if options.get(name)]:
            raise InputError(f"A comparison takes no {stray[0]}. Name its policies in `policies`.")
        overrides = dict(options.get("overrides") or {})
        tuning = {key: overrides.pop(key) for key in list(overrides) if key.startswith("cache.")}
        plain: Options = options | {"policy": "none", "overrides": overrides, "speedup": None}
        self.prompts, self.request = prompts, host.request(prompts[0], plain)
        self.reference = self.request.settings.without_savings()
        self.warnings = list(self.request.warnings)

        shared: Options = plain | {"sampler": self.reference.model_dump()["sampler"]}
        self.policies: dict[str, Settings] = {}
        unused = set(tuning)
        for policy in policies:
            own = {key: value for key, value in tuning.items() if _has(host, policy, key)}
            unused -= own.keys()
            chosen: Options = shared | {"policy": policy, "overrides": overrides | own}
            chosen["speedup"] = None if policy.lower() == "none" else options.get("speedup")
            settings, warnings = resolve(host.card, prompts[0], chosen, self.request.inputs)
            name = "none, changed" if settings.policy == "none" else settings.policy
            if any(getattr(settings, s) != getattr(self.reference, s) for s in SECTIONS):
                self.policies[name] = settings
            self.warnings += [f"{name}: {w}" for w in warnings if w not in self.request.warnings]
        if unused:
            raise InputError(f"None of the policies has a setting {min(unused)}.")

        for number, prompt in enumerate(prompts[1:], start=2):
            try:
                warnings = resolve(host.card, prompt, plain, self.request.inputs)[1]
            except InputError as error:
                raise InputError(f"Prompt {number}: {error}") from error
            self.warnings += [f"Prompt {number}: {w}" for w in warnings if w not in self.warnings]

    def for_prompt(self, settings: Settings, index: int) -> Settings:
        seed = (settings.seed + index) % SEEDS
        return settings.model_copy(update={"prompt": self.prompts[index], "seed": seed})


def _has(host: Host, policy: str, key: str) -> bool:
    """A `cache.` setting goes to the policies that have it."""
    method = METHODS.get(str(find_preset(host.card.presets, policy)[1].cache.get("method")).lower())
    return method is None or key.removeprefix("cache.") in method.model_fields
