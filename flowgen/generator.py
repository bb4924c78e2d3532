"""The Python API: load a model once, and generate many videos."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from flowgen.engine.memory import EXACT, ROUNDED
from flowgen.errors import InputError
from flowgen.host import Host, Request
from flowgen.listener import Listener
from flowgen.media.destination import Destination, default_stem
from flowgen.paths import PathLike
from flowgen.report import Report, to_json
from flowgen.resume.recipe import sampling
from flowgen.settings.resolve import Options

if TYPE_CHECKING:
    from flowgen.engine.run import Run


class Generator:
    """Weights load with the first video, once its settings and destination have been checked."""

    def __init__(
        self,
        model: str = "skyreels",
        *,
        checkpoint: PathLike | None = None,
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self._host = Host(model, checkpoint, device, dtype)

    def generate(
        self,
        prompt: str,
        *,
        output: PathLike | None = None,
        report: PathLike | None = None,
        save_latents: PathLike | None = None,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> Report:
        """Write one video and its report, and return the report."""
        started, host = time.perf_counter(), self._host
        request = host.request(prompt, options)
        stem, inputs = default_stem(prompt, request.settings.seed), request.inputs.paths.values()
        recipe = sampling(request.settings, request.given)
        with Destination(stem, recipe, output, report, save_latents, inputs) as destination:
            precisions = destination.unfinished.precisions(recipe) or (*EXACT, *ROUNDED)
            run = host.start(request.settings, listener, precisions=precisions)
            run.warn(request.warnings)
            run.seconds["load"] = time.perf_counter() - started
            try:
                with host.explaining():
                    self._render(request, run, destination)
                seconds = time.perf_counter() - started
                result = host.report(request, run, seconds, destination.video.path)
                destination.report.write(to_json(result))
                destination.publish()
            except BaseException:
                if run.journal and run.journal.done:
                    run.listener.kept(destination.unfinished.path)
                raise
        return result

    def dry_run(self, prompt: str, **options: Unpack[Options]) -> Report:
        """The report as far as it can be forecast. Needs no weights, network or GPU."""
        return self._host.forecast(self._host.request(prompt, options))

    def compare(
        self,
        prompts: str | Sequence[str],
        policies: Sequence[str],
        output_dir: PathLike,
        *,
        lpips: bool = False,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Write compare.json, compare.mp4 and compare.html, and return the first's content."""
        from flowgen.evaluate.folder import ComparisonFolder
        from flowgen.evaluate.plan import Plan

        plan = Plan(
            self._host, [prompts] if isinstance(prompts, str) else prompts, policies, options
        )
        if not plan.policies:
            raise InputError("Every comparison runs `none`. Name another policy to set against it.")
        with ComparisonFolder(output_dir, plan.request.inputs.paths.values()) as folder:
            from flowgen.evaluate.comparison import Comparison

            return Comparison(self._host, plan, folder, listener or Listener()).run(lpips)

    def calibrate(
        self,
        prompts: str | Sequence[str] | None,
        output: PathLike,
        *,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Fit `policy` on the prompts, or on four of our own. Write the preset and return it."""
        from flowgen.calibrate.brief import Brief
        from flowgen.calibrate.preset import PresetFile

        brief = Brief(self._host, [prompts] if isinstance(prompts, str) else prompts, options)
        with PresetFile(output, brief.plan.request.inputs.paths.values()) as file:
            from flowgen.calibrate.calibration import Calibration

            return Calibration(self._host, brief, file, listener or Listener()).run()

    def batch(
        self,
        file: PathLike,
        output_dir: PathLike,
        *,
        report_dir: PathLike | None = None,
        samples: int | None = None,
        layout: str | None = None,
        names: PathLike | None = None,
        inputs: PathLike | None = None,
        dimensions: str | Sequence[str] = (),
        shard: str | None = None,
        workers: int | None = None,
        ray_address: str | None = None,
        overwrite: bool = False,
        dry_run: bool = False,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Make a prompt file's videos that are still missing. Return the shard's summary."""
        from flowgen.batch.batch import Batch
        from flowgen.batch.folder import BatchFolder
        from flowgen.batch.order import Order

        listed = dimensions if isinstance(dimensions, str) else ",".join(dimensions)
        order = Order(
            file=file,
            layout=layout,
            samples=samples,
            names=names,
            inputs=inputs,
            dimensions=tuple(listed.replace(",", " ").lower().split()),
            shard=shard,
            workers=workers,
            ray_address=ray_address,
            overwrite=overwrite,
            dry_run=dry_run,
        )
        folder = BatchFolder(output_dir, report_dir)
        return Batch(self._host, order, options, folder, listener or Listener()).run()

    def bench(
        self,
        policies: Sequence[str],
        *,
        prompt: str | None = None,
        repeats: int = 3,
        random_weights: bool = False,
        scale: bool = False,
        weights_dir: PathLike | None = None,
        peer: bool | None = None,
        mp4: bool = True,
        profile: bool = False,
        report: PathLike | None = None,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Time `none` and the policies side by side. Write the figures as JSON and return them."""
        from flowgen.bench.brief import Brief
        from flowgen.bench.folder import BenchFolder

        brief = Brief(
            policies=policies,
            prompt=prompt,
            repeats=repeats,
            random_weights=random_weights,
            scale=scale,
            weights_dir=weights_dir,
            peer=peer,
            mp4=mp4,
            profile=profile,
            options=options,
        )
        host, plan = self._host, brief.check(self._host)
        with BenchFolder(report, host.card.name) as folder:
            from flowgen.bench.benchmark import Benchmark

            assert folder.scratch is not None
            result = Benchmark(host, brief, plan, folder.scratch, listener or Listener()).run()
            result["path"] = str(folder.report.path)
            folder.report.write(to_json(result))
            folder.publish()
        return result

    def _render(self, request: Request, run: "Run", destination: Destination) -> None:
        from safetensors.torch import save

        from flowgen.render import render

        file = destination.latents
        latents = render(self._host, request, run, destination.unfinished, file is not None)
        if file:
            with run.stage("write"):
                file.write(save(latents))
