"""Checks the installation, GPU, memory and disk. Each check returns its finding or raises."""

import platform
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING

from flowgen.config.schema import GIGA
from flowgen.engine.memory import EXACT, ROUNDED
from flowgen.errors import FlowgenError, InputError, RunError
from flowgen.io import hub
from flowgen.io.caches import assets
from flowgen.models.base import MODELS
from flowgen.paths import nearest_existing
from flowgen.pipeline import Pipeline
from flowgen.version import __version__

if TYPE_CHECKING:
    import torch


NEW_FFMPEG = "Reinstall imageio-ffmpeg, or set IMAGEIO_FFMPEG_EXE to an ffmpeg with libx264."
SMALLEST_DOWNLOAD = 18 * GIGA  # that of `skyreels`


def check_versions() -> str:
    from packaging.requirements import Requirement

    found, wrong = [], []
    with suppress(metadata.PackageNotFoundError):  # run from a checkout that is not installed
        for needed in map(Requirement, metadata.requires("flowgen") or ()):
            version = _installed(needed.name)
            found += [f"{needed.name} {version}"] if version else []
            if not needed.marker and not (version and needed.specifier.contains(version, True)):
                wrong.append(f'"{needed}"')
    system = f"flowgen {__version__}, Python {platform.python_version()}, {platform.platform()}"
    listed = "; ".join(filter(None, [system, ", ".join(dict.fromkeys(found))]))
    if wrong:
        raise RunError(f"Run: pip install {' '.join(wrong)}. Found {listed}.")
    return f"{listed}."


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_ffmpeg() -> str:
    """Write a short MP4 as a run does, and read it as `--video` does."""
    from imageio_ffmpeg import get_ffmpeg_exe, get_ffmpeg_version

    from flowgen.io.clips import Clip
    from flowgen.io.mp4 import Mp4Writer

    colour, count, side = (40, 180, 60), 4, 32
    name = f"ffmpeg {get_ffmpeg_version()} ({get_ffmpeg_exe()})"
    with TemporaryDirectory() as folder:
        video, preview = Path(folder, "video.mp4"), Path(folder, "preview.mp4")
        try:
            with Mp4Writer(video, side, side, 24, False, preview) as writer:
                writer.write(memoryview(bytes(colour) * count * side * side))
                writer.finish()
            frames = list(Clip(video).frames(range(count), (side, side)))
        except FlowgenError as error:
            cause = str(error).partition(". ")[0]
            raise RunError(f"{name} does not work. {cause}. {NEW_FFMPEG}") from error
    if abs(frames[-1].mean((0, 1)) - colour).max() > 4:
        raise RunError(f"{name} changes the colours of a video. {NEW_FFMPEG}")
    return f"{name} writes and reads H.264."


def check_torch() -> str:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return (
        f"{torch.__version__}, built for {build}; {torch.get_num_threads()} threads ({processor})."
    )


def check_gpu(asked: str | None) -> str:
    import torch

    from flowgen.optim import driver
    from flowgen.optim.device import check_usable, choose_device

    device = choose_device(asked, 0)
    if device.type == "cuda":
        check_usable(device)
        capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
        free, total = (size / GIGA for size in torch.cuda.mem_get_info(device))
        version = "".join(f", driver {card.driver}" for card in driver.listed_cards()[:1])
        return (
            f"{torch.cuda.get_device_name(device)}, compute capability {capability}{version}; "
            f"{free:.1f} of {total:.1f} GB are free."
        )
    if asked:
        return "Not checked, because of --device cpu."
    if not driver.hidden_by_user() and (cause := driver.why_unseen()):
        raise RunError(cause)
    return "None was found. The mini models run on the CPU; the others need an NVIDIA GPU."


def check_memory(device: "torch.device") -> str:
    """Report the host's memory. On a GPU, the default model must fit at its default size."""
    import psutil

    host = psutil.virtual_memory()
    found = f"The host has {host.available / GIGA:.1f} of {host.total / GIGA:.1f} GB available."
    for name in ("skyreels", "magi") if device.type == "cuda" else ():
        model = Pipeline(name, None, str(device), None)
        try:
            plan = model.plan_memory(model.request("a fox", {}), (*EXACT, *ROUNDED))
        except InputError as refusal:
            found += f" {name} does not fit. {refusal}"
            if name == "skyreels":
                raise RunError(found) from refusal
        else:
            found += (
                f" By forecast, {name} takes {plan.device / GIGA:.1f} GB of the GPU and "
                f"{plan.host / GIGA:.1f} GB of the host."
            )
    return found


def check_disk(device: "torch.device") -> str:
    """Report the free space. With a GPU, a full-size model must be on disk or have room."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    existing = nearest_existing(cache)
    for folder in (cache, assets().absolute()):
        if not (nearest := nearest_existing(folder)).is_dir():
            raise RunError(
                f"{nearest} is a file, where the cache must be. Set HF_HOME to a folder."
            )
    free, here = (shutil.disk_usage(folder).free for folder in (existing, Path.cwd()))
    remote = (MODELS[name] for name in MODELS.built_in if isinstance(MODELS[name].source, str))
    stored = [spec.name for spec in remote if spec.located(hub.local_folder)]
    found = (
        f"{cache} has {free / GIGA:,.0f} GB free, and holds {', '.join(stored) or 'no model'}. "
        f"The working folder has {here / GIGA:,.0f} GB free."
    )
    if device.type == "cuda" and not stored:
        if free < SMALLEST_DOWNLOAD:
            needed = f"skyreels needs {SMALLEST_DOWNLOAD / GIGA:.0f} GB."
            raise RunError(f"{found} {needed} {hub.MORE_SPACE}")
        try:
            TemporaryFile(dir=existing).close()
        except OSError as error:
            fix = "Set HF_HOME to a folder that you may write to."
            raise RunError(f"Cannot write to {existing}: {error.strerror}. {fix}") from error
    return found
