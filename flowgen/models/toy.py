"""What the bundled mini models can draw, and a hint when a run asks for something else."""

import re

from flowgen.config.schema import Settings

SIZE = 128
COLOURS = ("red", "green", "blue", "yellow", "purple", "white")
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = ("left", "right", "up", "down")
SCENES = ("grass", "sand", "water", "stone")
VERBS = ("moves", "moving", "slides", "sliding", "drifts", "drifting")
PREPOSITIONS = ("over", "on", "across")
WORDS = (*COLOURS, *SHAPES, *DIRECTIONS, *SCENES, *VERBS, *PREPOSITIONS, "a", "the", "to")


def check_toy(settings: Settings) -> list[str]:
    warnings = []
    words = dict.fromkeys(re.findall(r"\w+", " ".join(settings.prompts.values()).lower()))
    unknown = [repr(word) for word in words if word not in WORDS]
    if unknown or not words:
        listed = ", ".join(unknown[:5]) + (" and more" if unknown[5:] else "") or "this prompt"
        pattern = "a <{}> <{}> moves <{}> over <{}>".format(
            *map("|".join, (COLOURS, SHAPES, DIRECTIONS, SCENES))
        )
        warnings.append(f'The mini model is a toy and does not know {listed}. Try "{pattern}".')
    if (settings.width, settings.height) != (SIZE, SIZE):
        warnings.append(f"The mini model was trained at {SIZE}x{SIZE}; other sizes may be garbled.")
    return warnings
