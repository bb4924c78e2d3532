"""What a calibration will fit, checked before any weights load."""

from collections.abc import Sequence

from flowgen.errors import InputError
from flowgen.evaluate.plan import Plan
from flowgen.host import Host
from flowgen.settings.resolve import Options, resolve

MAX_PROMPTS, MAX_CHARACTERS = 256, 200_000  # the preset holds them, and must stay readable
# For a user who gives none: a face, fast motion, a moving camera, and fine texture.
PROMPTS = (
    "A close-up of an old fisherman who laughs and turns his head, in soft window light",
    "A brown dog runs along a beach and leaps after a ball, spray flying from its paws",
    "The camera glides down a busy city street at night, past neon signs and wet asphalt",
    "Wind moves through a field of tall wheat under slowly drifting clouds",
)
TOY_PROMPTS = (
    "a red circle moves left over grass",
    "a blue square moves up over sand",
    "a yellow triangle moves right over water",
    "a white circle moves down over stone",
)


class Brief:
    """The policy has the plain run's `sampler.` values, as in a comparison."""

    def __init__(self, host: Host, prompts: Sequence[str] | None, options: Options) -> None:
        if prompts is None:
            prompts = TOY_PROMPTS if host.card.name.endswith("-mini") else PROMPTS
        if len(prompts) > MAX_PROMPTS or sum(map(len, prompts)) > MAX_CHARACTERS:
            raise InputError(
                f"Give at most {MAX_PROMPTS} prompts, with {MAX_CHARACTERS:,} characters in all: "
                "each is made about ten times. Four to eight unlike ones are enough."
            )
        shared = options.copy()
        policy = shared.pop("policy", None) or "auto"
        overrides = {
            f"cache.{key}": value for key, value in (shared.pop("cache", None) or {}).items()
        }
        overrides |= shared.get("overrides") or {}
        if "cache.threshold" in overrides:
            raise InputError("A calibration fits cache.threshold. Give its cost with --speedup.")
        # What the user set is not fitted.
        self.fixed = {*overrides, *(f"kv.{key}" for key in shared.get("kv") or {})}
        self.fixed |= {"kv.budget"} if shared.get("kv_budget") is not None else set()
        # A preset's own budget shapes the history, so the uncached run must know of it too.
        own = resolve(host.card, "a", shared | {"policy": policy, "overrides": overrides})[0]
        shared["kv_budget"] = own.kv.budget
        if own.cache.method == "none" and own.kv.budget is None:
            raise InputError("none has nothing to fit without --kv-budget. Name another --policy.")
        self.plan = Plan(host, prompts, [policy], shared | {"overrides": overrides})
        (self.start,) = self.plan.policies.values()
