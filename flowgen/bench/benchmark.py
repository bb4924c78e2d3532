"""Times whole videos under each policy, and the peer, in turns."""

import gc
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from flowgen.bench import figures
from flowgen.bench.brief import Brief
from flowgen.bench.figures import PEER, PLAIN, TERA, Lap
from flowgen.bench.profile import Profile
from flowgen.bench.rate import matrix_rate
from flowgen.bench.weights import random_checkpoint
from flowgen.engine import device as machine
from flowgen.engine.memory import GIGA
from flowgen.errors import is_out_of_memory
from flowgen.evaluate.baseline import warm_up
from flowgen.evaluate.plan import Plan
from flowgen.evaluate.relay import Relay
from flowgen.host import Host
from flowgen.listener import Listener
from flowgen.paths import expand
from flowgen.render import render
from flowgen.resume.folder import Unfinished
from flowgen.settings.schema import Settings
from flowgen.version import __version__

SCHEMA = 1


class Benchmark:
    """`scratch` takes the videos and their saved state, and by default the random weights."""

    def __init__(self, host: Host, brief: Brief, plan: Plan, scratch: Path, listener: Listener):
        self.brief, self.scratch = brief, scratch
        if brief.weights != "real":
            host = self._with_random_weights(host, plan, listener)
            plan = brief.plan(host)
        self.host, self.plan = host, plan
        self.rows = {PLAIN: plan.reference, **plan.policies}
        for settings in reversed(self.rows.values()):  # each must fit the device
            self.first = host.start(settings, listener if settings is plan.reference else None)
        self.peer = brief.peer is not False and not host.card.check_peer(plan.reference)
        # Compiling meets shapes that only a whole run of each policy has.
        self.untimed = int(plan.reference.engine.compile)
        rounds = self.untimed + brief.repeats + brief.profile
        self.relay = Relay(listener, rounds * len(self.rows) + self.peer * brief.repeats)
        self.latents: dict[str, torch.Tensor] = {}

    def run(self) -> dict[str, Any]:
        brief, host, first = self.brief, self.host, self.first
        # What a preset was tuned for says nothing of random weights.
        for message in (self.plan if brief.weights == "real" else self.plan.request).warnings:
            self.relay.warning(message)
        laps: dict[str, list[Lap]] = {name: [] for name in [*self.rows, *[PEER] * self.peer]}
        rates = []
        with host.explaining():
            host.load(first)
            self._lap(warm_up(host.card, self.plan.reference), None)
            for settings in [*self.rows.values()] * self.untimed:
                self._lap(settings, self.relay)
            for _ in range(brief.repeats):  # in turns, so that a slow spell hits every row
                for name in list(laps):
                    rates.append(matrix_rate(first.device, first.dtype))
                    if lap := self._contender(name):
                        laps[name].append(lap)
                        self.relay.listener.timed(name, lap.seconds["denoise"])
                    else:
                        del laps[name]
            profiles = {
                name: self._profile(own) for name, own in self.rows.items() if brief.profile
            }

        rate = figures.spread(each / TERA for each in rates)
        rows = figures.rows(laps, rate["median"] * TERA)
        return {
            "schema": SCHEMA,
            "version": __version__,
            "model": host.card.name,
            "weights": brief.weights,
            "repeats": brief.repeats,
            "settings": rows[0]["settings"],
            "hardware": rows[0]["hardware"],
            "matrix_tflops_per_s": rate,
            "load_s": first.seconds["load"],
            "rows": [row | {"profile": profiles.get(row["policy"])} for row in rows],
            "peer_difference": self._difference(),
            "warnings": self.relay.warnings,
        }

    def _with_random_weights(self, host: Host, plan: Plan, listener: Listener) -> Host:
        brief = self.brief
        if not brief.scale:  # what does not fit is refused before its weights are written
            for settings in (*plan.policies.values(), plan.reference):
                host.start(settings, None, planned=True)
        device = machine.choose_device(host.device, 0)
        parent = self.scratch if brief.weights_dir is None else expand(brief.weights_dir)
        listener.stage("weights")
        folder = random_checkpoint(host.card, brief.scale, device, parent)
        return Host(host.card.name, folder, str(device), host.dtype)

    def _contender(self, name: str) -> Lap | None:
        if name != PEER:
            return self._lap(self.rows[name], self.relay)
        try:
            return self._peer()
        except Exception as error:  # another library's failure must not cost our own figures
            machine.check_alive(self.first.device, error)
            cause = f"failed ({type(error).__name__}: {error!s:.200})"
            if is_out_of_memory(error):
                cause = "ran out of memory, of which fewer --frames need less,"
        self.peer = False
        self.relay.warning(f"diffusers {cause} and is left out.")
        return None

    def _lap(self, settings: Settings, listener: Listener | None) -> Lap:
        host, request = self.host, self.plan.request._replace(settings=settings)
        gc.collect()
        run = host.start(settings, listener)
        encoder = host.load(run).text_encoder
        machine.reset_peak(run.device)
        anew, passes = machine.reset_host_peak(), []
        run.on_entry = lambda _, entry: passes.append(len(entry.token_passes))
        compared = self.peer and settings is self.plan.reference
        with TemporaryDirectory(dir=self.scratch) as folder, encoder.afresh():
            started = time.perf_counter()
            latents = render(host, request, run, Unfinished(Path(folder)), compared, self.brief.mp4)
            report = host.report(request, run, time.perf_counter() - started, None)
        if compared:
            self.latents[PLAIN] = latents["latents.0"]
        self.relay.done += listener is not None

        peaks = report["peak_memory_gb"] | {"device_forecast": None}
        if run.plan and not run.plan.on_cpu:
            peaks["device_forecast"] = run.plan.device / GIGA
        return Lap(
            seconds={k: v for k, v in report["latency_s"].items() if k != "load"},
            peak_memory_gb=peaks if anew else peaks | {"host": None},
            flops=run.ledger.flops,
            compression=run.compression.seconds,
            token_passes=sum(passes),
            report=report,
        )

    @torch.inference_mode()
    def _peer(self) -> Lap:
        """Our model makes room for it, so that each side's peak is its own."""

        def goes_on(fraction: float) -> bool:
            self.relay.progress(fraction)
            return True

        device = self.first.device
        self.host.unload()
        peer = self.host.card.peer(self.plan.reference, device, self.first.dtype)
        peer.sample(lambda _: False)  # one iteration, to warm up
        machine.reset_peak(device)
        anew, clock = machine.reset_host_peak(), machine.Stopwatch(device)
        self.relay.stage("denoise")
        with clock:
            self.latents[PEER] = peer.sample(goes_on).cpu()
        self.relay.done += 1
        peaks = {"device": machine.peak_device_bytes(device), "host": machine.peak_host_bytes()}
        sizes = {name: size and size / GIGA for name, size in peaks.items()}
        return Lap({"denoise": clock.seconds}, sizes if anew else sizes | {"host": None})

    def _profile(self, settings: Settings) -> dict[str, float]:
        with Profile(self.first.device) as profile:
            self._lap(settings, profile)
        return profile.shares()

    def _difference(self) -> float | None:
        if not self.peer:
            return None
        return float((self.latents[PEER] - self.latents[PLAIN]).norm() / self.latents[PLAIN].norm())
