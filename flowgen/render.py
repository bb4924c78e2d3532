"""From a started run to the MP4 in its unfinished folder."""

from collections import defaultdict
from contextlib import ExitStack

import torch

from flowgen.engine.run import Run
from flowgen.host import Host, Request
from flowgen.media.mp4 import Mp4Writer
from flowgen.resume.folder import Unfinished
from flowgen.resume.saving import saving


def render(
    host: Host,
    request: Request,
    run: Run,
    unfinished: Unfinished,
    keeps_latents: bool,
    writes: bool = True,
) -> dict[str, torch.Tensor]:
    """Returns each window's latents, if it `keeps_latents`. Unless it `writes`, there is no MP4."""
    settings, announced, writer = request.settings, False, None
    latents: dict[str, list[torch.Tensor]] = defaultdict(list)
    with ExitStack() as held:
        held.enter_context(saving(host, request, run, unfinished))
        if writes:
            shape = (settings.width, settings.height, settings.fps, settings.lossless)
            writer = held.enter_context(Mp4Writer(unfinished.video, *shape, unfinished.preview))
        if writer and settings.keep_clip:
            with run.stage("write"):
                for frame in request.inputs.kept_frames(settings):
                    writer.write(frame)
        for segment in host.load(run).generate(settings, run, request.given):
            if writer:
                with run.stage("write"):
                    writer.write(segment.frames.numpy().data)
                if not announced and run.progress < 1:
                    announced = True
                    run.listener.preview(unfinished.preview)
            if keeps_latents:
                latents[f"latents.{segment.window}"].append(segment.latents)
        if writer:
            with run.stage("write"):
                writer.finish()
    return {name: torch.cat(parts, dim=1) for name, parts in latents.items()}
