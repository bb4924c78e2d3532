"""Try each candidate for `auto` on a mini model, one change at a time and at one cost.

    python -m scripts.mini.ablate magi-mini [PART OF A NAME ...] [--speedup 4] [--steps 32]

The candidates that are not settings are patched in here, so that the package need not hold them.
"""

import argparse
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from statistics import fmean, stdev
from unittest.mock import patch

import torch
import torch.nn.functional as F

from flowgen.cache.auto import AutoSettings, Planned
from flowgen.cache.motioncache import MotionCache
from flowgen.cache.placement import Placement
from flowgen.cache.signals import latent_motion, scale_per_frame
from flowgen.cache.trajectory import Trajectory
from flowgen.models.magi.sampler import Sampler
from flowgen.models.patches import from_patches
from flowgen.models.skyreels.sampler import WindowSampler
from scripts.mini.check import FIRST_SEED, balanced_subjects, psnr
from scripts.mini.sampling import Mini

PROMPTS, FRAMES = 8, {"skyreels-mini": 57, "magi-mini": 72}


def around(owner, name):
    """Makes a patch of a function that takes the original method first."""

    def make(function):
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *arguments: function(original, *arguments))

    return make


def whole_slope():
    @around(Trajectory, "step")
    def step(original, self, x, velocity):
        self.trust = 1
        return original(self, x, velocity)

    return [step]


def quadratic():
    @around(Trajectory, "step")
    def step(original, self, x, velocity):
        known, index = vars(self).setdefault("known", []), self.index
        if velocity is not None:
            x = original(self, x, velocity)
            self.known = [*known[-2:], self.points[-1]] if len(self.points) == 2 else self.points[:]
            return x
        if len(known) < 3:
            return original(self, x, None)
        self.index += 1
        self.resume = self.resume or (index, x.clone(), copy(self.solver))
        levels, curve = [self.levels[point.step] for point in known], 0
        for level, point in zip(levels, known, strict=True):
            a, b = (other for other in levels if other != level)
            weight = (self.levels[index] - a) * (self.levels[index] - b) / (level - a) / (level - b)
            curve = curve + weight * point.velocity
        return self.solver.step(x, known[-1].velocity.lerp(curve, self.trust))

    return [step]


def equal_effects():
    return [patch.object(AutoSettings, "effects", lambda self, levels: [1.0] * (len(levels) - 1))]


def even_beats():
    def plan(self, flops):
        def spaced(count):
            beats = {round(n * (self.count - 1) / count) for n in range(count + 1)}
            return [len(chunks) * (n in beats) for n, chunks in enumerate(self.chunks)]

        return min(map(spaced, range(1, self.count)), key=lambda d: abs(self.cost(d) - flops))

    return [patch.object(Placement, "plan", plan)]


def out_of_step():
    """Every chunk computes the same steps of its own: those with the least error."""
    own = set()

    @around(Placement, "plan")
    def plan(original, self, flops):
        steps, error = self.gaps.steps, self.gaps.error
        idle = sum(prices[0] for prices in self.prices)
        paths = {0: (0, [0])}
        for _ in range(round(steps * (flops - idle) / (self.most - idle))):
            paths = {
                after: min((e + error(at, after), [*p, after]) for at, (e, p) in before)
                for after in range(steps + 1)
                if (before := [(at, path) for at, path in paths.items() if at < after])
            }
        own.clear()
        own.update(paths[steps][1])
        return original(self, flops)

    def decide(self, iteration, probe=None):
        return {(c, branch): iteration.steps[c] in own for c, branch in iteration.pairs()}

    return [plan, patch.object(Planned, "decide", decide)]


def halved_beats(plan, iteration):
    """Whether this is a second beat in a row of a run in which every active chunk has computed."""
    state = vars(plan).setdefault("state", {})
    if iteration.index == 0:
        state.update(seen=set(), last=False)
    if plan.depths[iteration.index] < len(iteration.steps):
        return False
    state["last"] = not state["last"] and state["seen"] >= iteration.steps.keys()
    state["seen"] |= iteration.steps.keys()
    return state["last"]


def rare_negative():
    now = {}

    @around(Planned, "decide")
    def decide(original, self, iteration, probe=None):
        now["skips"] = halved_beats(self, iteration)
        return {k: v and not (k[1] and now["skips"]) for k, v in original(self, iteration).items()}

    def velocity(self, chunk):
        video, timestep = self.video, self.window.timestep(chunk, self.index)
        positive, negative = video.transformer.velocity(
            self.denoiser.hidden(self.window.span(chunk)),
            video.times.embedding(timestep),
            video.settings.grid[0],
        )
        known = vars(self).setdefault("differences", {}).setdefault(chunk, [])
        if not now["skips"]:
            known.append((timestep, positive - negative))
        (t0, d0), (t1, d1) = known[-2:][0], known[-1]
        difference = d1 + (d1 - d0) * (timestep - t1) / (t1 - t0 or 1) / 2
        return positive + (video.settings.guidance - 1) * difference

    return [decide, patch.object(WindowSampler, "_velocity", velocity)]


def clean_motion(clean):
    motion = latent_motion(clean, 2)
    return scale_per_frame(torch.cat([motion[:1], motion]))


def token_steps():
    """Every second beat computes only the half of the tokens that move most."""
    masks = {}

    @around(Planned, "decide")
    def decide(original, self, iteration, probe=None):
        decisions, halved = original(self, iteration), halved_beats(self, iteration)
        for chunk in iteration.steps if halved else ():
            trajectory = getattr(probe, "trajectories", {}).get(chunk)
            if trajectory is None:  # a dry run
                continue
            motion = clean_motion(trajectory.clean)
            mask = motion >= motion.median(dim=1, keepdim=True).values
            frames, height, width = trajectory.clean.shape[1:]
            grid = mask.view(frames, height // 2, width // 2)
            masks[trajectory] = grid.repeat_interleave(2, 1).repeat_interleave(2, 2)
            tokens = mask.flatten().nonzero()[:, 0]
            decisions |= {(chunk, branch): tokens for branch in range(iteration.branches)}
        return decisions

    @around(Trajectory, "step")
    def step(original, self, x, velocity):
        """The tokens that were left out follow a second trajectory, of the whole beats alone."""
        if self.index == 0:
            self.coarse, self.mask = copy(self), None
            self.coarse.solver = copy(self.solver)
        mask, whole = masks.pop(self, None), velocity
        if mask is not None:
            self.mask, whole = mask, None
            held = self.points[-1].velocity
            velocity = velocity.where(mask, held.lerp(self._on_line(self.index), self.trust))
        if whole is not None:
            self.clean = x - self.levels[self.index] * whole * (-1 if self.regimes else 1)
        fine, coarse = original(self, x, velocity), original(self.coarse, x, whole)
        x = coarse if self.mask is None else fine.where(self.mask, coarse)
        self.mask = self.mask if whole is None else None
        return x

    @around(Sampler, "_velocities")
    def scattered(original, self, work):
        velocities = original(self, work)
        for chunk, (tokens, part) in velocities.items():
            if tokens is not None:
                whole = part.new_zeros(self.latents[chunk].numel() // part.shape[1], part.shape[1])
                velocities[chunk] = None, whole.index_copy(0, tokens, part)
        return velocities

    return [decide, step, scattered]


def predicted_clean():
    @around(Sampler, "_advance")
    def advance(original, self, chunk, step):
        original(self, chunk, step)
        last = from_patches(self.residual(chunk), self.schedule.settings.grid[0])[0]
        rest = self.schedule.levels[step + 1] / self._step_size(step)
        vars(self).setdefault("clean", {})[chunk] = self.latents[chunk] + rest * last

    @around(WindowSampler, "_velocity")
    def velocity(original, self, chunk):
        span, result = self.window.span(chunk), original(self, chunk)
        level = self.window.timestep(chunk, self.index) / 1000
        clean = self.latents[:, span.start : span.stop] - level * result
        vars(self).setdefault("clean", {})[chunk] = clean
        return result

    def motion(self, chunk, branch):
        return clean_motion(self.clean[chunk])

    return [advance, velocity, *(patch.object(s, "motion", motion) for s in SAMPLERS)]


def soft_gate():
    """Motion counts more and more over two thirds of the steps, instead of all at once."""

    @around(MotionCache, "decide")
    def decide(original, self, iteration, probe):
        self.gates = {c: min(1.5 * s / iteration.last_step, 1) for c, s in iteration.steps.items()}
        return original(self, iteration, probe)

    @around(MotionCache, "_select")
    def select(original, self, key, motion, distance, threshold):
        return original(self, key, 1 - self.gates[key[0]] * (1 - motion), distance, threshold)

    return [decide, select, patch.object(MotionCache, "_in_chunk_phase", lambda *_: False)]


def threshold_per_chunk():
    """Lower for the early chunks, which the later ones build on."""

    @around(MotionCache, "decide")
    def decide(original, self, iteration, probe):
        decisions, totals = {}, self.token_totals
        for chunk, step in iteration.steps.items():
            threshold = self.settings.threshold_at(iteration) * 1.4**chunk
            self.token_totals = totals
            alone = replace(iteration, steps={chunk: step}, threshold=threshold)
            decisions |= original(self, alone, probe)
        self.token_totals = totals
        return decisions

    return [decide]


def smoothed(carried=False):
    def motion(original, self, chunk, branch):
        maps, now = vars(self).setdefault("maps", {}), original(self, chunk, branch)
        now = F.avg_pool1d(now.T[None], 3, 1, 1, count_include_pad=False)[0].T
        earlier = maps.get((chunk - 1, branch)) if carried else None
        before = maps.get((chunk, branch), now if earlier is None else earlier[-1:])
        maps[chunk, branch] = now.lerp(before.expand_as(now), 0.7)
        return scale_per_frame(maps[chunk, branch])

    return [around(sampler, "motion")(motion) for sampler in SAMPLERS]


SAMPLERS = (Sampler, WindowSampler)
# Name, the policy, and its settings or patches. Each is set against its policy's first row.
ROWS = [
    ("auto", "auto", {}),
    ("hold the last velocity", "auto", {"extrapolate": False, "correct": False}),
    ("no correction", "auto", {"correct": False}),
    ("no extrapolation", "auto", {"extrapolate": False}),
    ("the whole slope everywhere", "auto", whole_slope),
    ("quadratic", "auto", quadratic),
    ("even beats", "auto", even_beats),
    ("equal effects", "auto", equal_effects),
    ("out of step", "auto", out_of_step),
    ("no cap", "auto", {"max_reuses": 1000}),
    ("a cap of 3", "auto", {"max_reuses": 3}),
    ("rare negative", "auto", rare_negative),
    ("token steps", "auto", token_steps),
    ("motioncache", "motioncache", {}),
    ("rescaled increment", "motioncache", {"residual": "velocity"}),
    ("motion of the predicted clean latent", "motioncache", predicted_clean),
    ("soft gate", "motioncache", soft_gate),
    ("threshold per chunk", "motioncache", threshold_per_chunk),
    ("smoothed map", "motioncache", smoothed),
    ("smoothed and carried map", "motioncache", lambda: smoothed(carried=True)),
]
ONLY = {"rare negative": "skyreels-mini", "rescaled increment": "magi-mini"}


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FRAMES)
    parser.add_argument("wanted", nargs="*")
    parser.add_argument("--speedup", type=float, default=3)
    parser.add_argument("--steps", type=int)
    model, wanted, target, steps = vars(parser.parse_args()).values()
    mini, bases = Mini(model), {}
    jobs = [
        (subject.prompt, {"seed": seed, "frames": FRAMES[model], "steps": steps})
        for seed, subject in enumerate(balanced_subjects(PROMPTS), FIRST_SEED)
    ]
    plain = [mini.clip(prompt, options | {"policy": "none"}) for prompt, options in jobs]
    for name, policy, change in ROWS:
        chosen = not wanted or name == "auto" or any(part in name for part in wanted)
        if ONLY.get(name, model) != model or not chosen:
            continue
        settings = {"policy": policy, "cache": {} if callable(change) else change}

        def clip(index, speedup, settings=settings):
            prompt, options = jobs[index]
            frames, run = mini.clip(prompt, options | settings | {"speedup": speedup})
            return psnr(frames, plain[index][0]), plain[index][1].ledger.flops / run.ledger.flops

        with ExitStack() as patches:
            for each in change() if callable(change) else ():
                patches.enter_context(each)
            asked = target  # a patch may save more than the plan knows of
            for _ in range(4 if policy == "auto" and callable(change) else 0):
                if abs((gain := clip(0, asked)[1]) / target - 1) < 0.02:
                    break
                asked *= target / gain
            decibels, gains = zip(*(clip(n, asked) for n in range(PROMPTS)), strict=True)
        leads = [a - b for a, b in zip(decibels, bases.setdefault(policy, decibels), strict=True)]
        print(
            f"| {name} | {fmean(gains):.2f}x | {fmean(decibels):.1f} | "
            f"{fmean(leads):+.1f} ± {stdev(leads) / PROMPTS**0.5:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
