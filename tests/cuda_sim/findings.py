"""What the simulated device has noticed, and at which line of flowgen."""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import flowgen

PACKAGE = f"{Path(flowgen.__file__).parent}/"


class Finding(NamedTuple):
    kind: str  # "fault", "wait", or "unfused" for attention that only the math kernel would take
    what: str
    where: str
    in_layers: bool  # whether a pass was going through the transformer


_findings = Counter()


def note(kind, what):
    """Record a finding at the innermost line of flowgen that is running."""
    frame, frames, where = sys._getframe(1), [], "outside flowgen"
    while frame:
        frames += [frame] * frame.f_code.co_filename.startswith(PACKAGE)
        frame = frame.f_back
    if frames:
        where = f"{frames[0].f_code.co_filename.removeprefix(PACKAGE)}:{frames[0].f_lineno}"
    in_layers = any(frame.f_code.co_qualname == "Transformer.forward" for frame in frames)
    _findings[Finding(kind, what, where, in_layers)] += 1


def take_findings():
    """Return how often each finding was made since the last call."""
    taken = _findings.copy()
    _findings.clear()
    return taken
