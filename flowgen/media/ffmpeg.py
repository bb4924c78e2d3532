"""Starting ffmpeg."""

import subprocess
from typing import Any

from flowgen.errors import RunError


def start_ffmpeg(*arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
    from imageio_ffmpeg import get_ffmpeg_exe

    try:
        return subprocess.Popen([get_ffmpeg_exe(), "-xerror", *arguments], **streams)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Cannot start ffmpeg ({error}). Reinstall imageio-ffmpeg, or set "
            "IMAGEIO_FFMPEG_EXE to an ffmpeg with libx264."
        ) from error
