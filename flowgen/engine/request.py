"""A checked request for a video, and the record from which a later run repeats or builds on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flowgen.config.parts import PART_KEYS
from flowgen.config.schema import INPUT_KEYS, EarlierRun, Settings
from flowgen.engine.fingerprint import (
    Fingerprint,
    canonical_json,
    files_fingerprint,
    latents_fingerprint,
)
from flowgen.engine.outputs import UnfinishedVideo
from flowgen.io.inputs import InputFrames, Inputs
from flowgen.io.mp4 import Mp4Writer
from flowgen.version import __version__

SCHEMA = 1  # of the record in a video's metadata
# The `engine.` settings that change rounding. The others only suit a run to one machine.
ROUNDING = ("attention", "fused", "compile", "fp8")


class Placement(NamedTuple):
    """The device and the dtype that a user asked for. None leaves the choice to flowgen."""

    device: str | None = None
    dtype: str | None = None


class Request(NamedTuple):
    """A video's settings and inputs, after every check that needs no weights."""

    settings: Settings
    inputs: Inputs
    input_frames: InputFrames
    input_report: dict[str, Any]
    warnings: list[str]
    files: Mapping[str, Any]  # the name and hash of each file that the user gave, by its setting
    placement: Placement

    @property
    def kept_frames(self) -> int:
        return (self.settings.keep_clip and self.inputs.clip_length(self.settings.fps)) or 0

    @property
    def fingerprint(self) -> Fingerprint:
        """All that determines the latents, as far as it is known before the model loads."""
        own = latents_fingerprint(self.settings, self.input_frames)
        return own | files_fingerprint(self.settings, self.files)

    def writer(self, unfinished: UnfinishedVideo, record: EarlierRun) -> Mp4Writer:
        """Start the writer of the video's file and of its preview."""
        settings = self.settings
        shape = (settings.width, settings.height, settings.fps, settings.lossless)
        shared = {"schema": SCHEMA, "flowgen": __version__, "prompt": settings.prompt}
        comment = canonical_json(shared | without_paths(record.model_dump()))
        return Mp4Writer(
            unfinished.video,
            *shape,
            unfinished.preview,
            self.inputs.sound,
            comment if settings.metadata else None,
            unfinished.suffix,
        )


def without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """Return a run's record with files' names for their paths, and nothing else of this machine."""
    settings = record["settings"] | {"device": None, "max_memory": None}
    for key in (*INPUT_KEYS, *PART_KEYS, "policy"):
        settings[key] = settings.get(key) and Path(settings[key]).name
    settings["lora"] = [x | {"path": Path(x["path"]).name} for x in settings.get("lora", ())]
    settings["engine"] = {k: v for k, v in settings.get("engine", {}).items() if k in ROUNDING}
    settings["earlier_runs"] = list(map(without_paths, settings.get("earlier_runs", ())))
    return record | {"settings": settings}
