"""What MAGI cannot do with valid-looking settings, and what a user should hear of the rest."""

import math
import re
import reprlib
from collections.abc import Iterator

from flowgen.errors import InputError
from flowgen.models.contract import trimmed
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.settings import MagiSettings

DISTILLED_STEPS = (8, 12, 16, 32, 64)


def nearest_known(steps: int) -> int:
    """Among the counts with an even grid."""
    return min((8, 16, 32, 64), key=lambda known: abs(math.log(known / steps)))


def check(settings: MagiSettings) -> list[str]:
    if settings.end_image:
        raise InputError(
            "MAGI makes each chunk without seeing later ones, so it cannot aim at an --end-image. "
            "Use a SkyReels model with --policy none, auto or teacache."
        )
    if settings.negative:
        raise InputError(
            "MAGI takes no --negative prompt. --set sampler.neg_prompt=true turns on its own, "
            "against borders, cuts, logos and captions."
        )
    if settings.engine.decode_tile:
        raise InputError("MAGI's VAE always works in its own tiles. Leave engine.decode_tile out.")
    _check_guidance(settings)
    prompts = settings.prompts.items()
    return [*_check_steps(settings), *(note for pair in prompts for note in _check_prompt(*pair))]


def _check_guidance(settings: MagiSettings) -> None:
    sampler, edges = settings.sampler, settings.sampler.cfg_t_range
    if settings.distilled and settings.guidance != 1:
        raise InputError(
            "A distilled MAGI has its guidance built in. Leave --guidance out, or use --model "
            "magi-base."
        )
    if not len(edges) == len(sampler.text_scales) == len(sampler.prev_chunk_scales):
        raise InputError(
            f"sampler.text_scales and sampler.prev_chunk_scales need one value for each of the "
            f"{len(edges)} times in sampler.cfg_t_range."
        )
    if edges[0] != 0 or edges != sorted(edges):
        raise InputError("sampler.cfg_t_range must start at 0 and rise, as in [0, 0.1, 0.3].")


def _check_steps(settings: MagiSettings) -> Iterator[str]:
    steps, unit = settings.steps, settings.sampler.step_unit
    if extra := steps % unit:
        nearest = " or ".join(str(n) for n in (steps - extra, steps - extra + unit) if n)
        raise InputError(
            f"--steps cannot be {steps}: it must be a multiple of sampler.window_size and of the "
            f"length of sampler.noise2clean_kvrange, such as {nearest}."
        )
    if settings.distilled and (settings.sampler.nominal_steps or steps) not in DISTILLED_STEPS:
        yield (
            f"The distilled model knows 8, 12, 16, 32 and 64 steps; {steps} may look worse. "
            f"--set sampler.nominal_steps={nearest_known(steps)} tells it a count that it knows."
        )
    if (generated := Schedule(settings).frames) != settings.frames:
        yield trimmed(generated, settings.frames)


def _check_prompt(name: str, prompt: str) -> Iterator[str]:
    from bs4 import ParserRejectedMarkup

    from flowgen.models.magi.cleaning import clean

    try:
        cleaned = clean(prompt)
    except ParserRejectedMarkup as error:
        raise InputError(
            "MAGI reads a prompt as HTML, and cannot read this. Remove <![."
        ) from error
    before, after = (re.findall(r"[^\W_]+", text) for text in (prompt.lower(), cleaned))
    if not after:
        raise InputError(
            f"Nothing is left of the {name} after MAGI's cleaning, which removes Chinese "
            "characters, web addresses, tags and symbols. Describe the video in English."
        )
    kept = set(after)
    if lost := [word for word in dict.fromkeys(before) if word not in kept]:
        shown = cleaned if len(cleaned) < 300 else f"{cleaned[:300]}..."
        yield f"MAGI's cleaning alters {reprlib.repr(' '.join(lost))}. The model reads: {shown}"
