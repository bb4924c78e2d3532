"""`auto`: its predictions and plans without a network, then its videos on the mini models."""

import random
from itertools import pairwise

import pytest
import torch

from flowgen import Generator, InputError
from flowgen.caching.predictors import Trajectory
from flowgen.engine import forecast as engine
from flowgen.models.base import MODELS
from flowgen.models.magi.runner import Euler
from flowgen.models.skyreels.schedule import flow_sigmas
from flowgen.models.skyreels.solver import UniPC
from tests.support import PROMPT, assert_close, settings_for

SHAPE, STEPS = (16, 2, 2, 2), 12
SIGMAS = flow_sigmas(STEPS, 8)[0]
TIMES = [1 - sigma for sigma in SIGMAS]
SOLVERS = {"unipc": lambda: UniPC(SIGMAS), "euler": lambda: Euler(TIMES, torch.zeros(16, 0, 2, 2))}


def tensors(count):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(0))


def walk(velocity, computed, solver="euler", regimes=(), **settings):
    """The end of a trajectory that is told `velocity(step)` on the `computed` steps only."""
    trajectory = Trajectory(SOLVERS[solver](), SIGMAS, regimes, **settings)
    x = torch.ones(SHAPE)
    for step in range(STEPS):
        x = trajectory.step(x, velocity(step) if step in computed else None)
    return x


@pytest.mark.parametrize("solver", SOLVERS)
def test_with_every_step_computed_it_is_the_solver(solver):
    velocities, plain, x = tensors(STEPS), SOLVERS[solver](), torch.ones(SHAPE)
    for velocity in velocities:
        x = plain.step(x, velocity)
    assert torch.equal(walk(velocities.__getitem__, range(STEPS), solver), x)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("computed", [(0, 5, 11), (0, 3, 7)])
def test_a_velocity_that_is_linear_in_the_noise_is_followed_exactly(solver, computed):
    base, slope = tensors(2)

    def velocity(step):
        return base + slope * SIGMAS[step]

    exact = walk(velocity, range(STEPS), solver)
    assert_close(walk(velocity, computed, solver), exact, 1e-5)
    held = walk(velocity, computed, solver, extrapolate=False, correct=False)
    assert (held - exact).abs().max() > 0.1


def test_a_slope_is_dropped_only_where_it_did_not_come_true():
    slope, settles = tensors(1)[0], torch.tensor([True, False])

    def velocity(step):
        return slope * torch.where(settles, SIGMAS[min(step, 3)], SIGMAS[step])

    assert_close(walk(velocity, (0, 3, 7)), walk(velocity, range(STEPS)), 1e-5)


def test_no_line_is_drawn_across_a_change_of_guidance():
    velocities, regimes = tensors(2), [step // 6 for step in range(STEPS)]

    def velocity(step):
        return velocities[regimes[step]]

    exact = walk(velocity, range(STEPS))
    assert_close(walk(velocity, (0, 2, 6), regimes=regimes), exact, 1e-5)
    assert (walk(velocity, (0, 2, 6)) - exact).abs().max() > 0.01


def forecast(model, **options):
    plan = MODELS[model].plan(settings_for(model, policy="auto", **options), torch.bfloat16)
    return engine.forecast(plan)


@pytest.mark.parametrize("seed", range(24))
def test_a_plan_meets_its_cost_in_step_and_under_the_cap(seed):
    rng = random.Random(seed)
    model = rng.choice(["skyreels", "skyreels-14b", "magi", "magi-base"])
    speedup, cap = rng.uniform(1.1, 4), rng.randint(6, 12)
    overrides = {"cache.max_reuses": cap}
    if model.startswith("skyreels"):
        overrides["sampler.ar_step"] = rng.choice([0, 2, 5, 20])
        overrides["sampler.attention"] = rng.choice(["block_causal", "block_causal", "full"])
    options = {"steps": 4 * rng.randint(10, 20), "frames": rng.randint(40, 300)}
    plan = forecast(model, speedup=speedup, overrides=overrides, **options)
    stats = plan.expected
    assert plan.certain and plan.no_reuse / stats.flops == pytest.approx(speedup, rel=0.05)

    computed = {
        key: {stats.starts[key] + step: share for step, share in enumerate(row)}
        for key, row in stats.shares.items()
    }
    for (window, chunk), row in computed.items():
        steps = [step for step, share in enumerate(row.values()) if share]
        assert max(b - a - 1 for a, b in pairwise([-1, *steps, len(row)])) <= cap
        earlier = computed.get((window, chunk - 1), {})
        assert all(earlier.get(index, 1) >= share for index, share in row.items())


def test_the_emphasis_moves_the_computed_steps():
    def early(emphasis):
        rows = forecast("magi", overrides={"cache.emphasis": emphasis}, frames=24).expected.shares
        return sum(sum(row[:32]) for row in rows.values())

    assert early([100, 1, 1]) > early([1]) > early([1, 1, 100])


def test_the_cap_bounds_the_speedup():
    with pytest.raises(InputError, match=r"speedup of 3 is out of reach.* to [12]\.\d\d, comp"):
        forecast("skyreels", overrides={"cache.max_reuses": 1})


@pytest.mark.parametrize(
    ("model", "options"),
    [("skyreels-mini", {"frames": 37, "steps": 30}), ("magi-mini", {"frames": 48, "steps": 32})],
)
def test_it_stays_nearer_to_the_plain_video_than_its_rivals(model, options):
    options = options | {"width": 48, "height": 48, "speedup": 2, "seed": 3000}
    rows = Generator(model).compare(PROMPT, ["auto", "flowcache"], "out", **options)["rows"]
    auto, fewer_steps, flowcache = (row["psnr"] for row in rows[1:4])
    assert auto > max(fewer_steps, flowcache) + 3


@pytest.mark.parametrize("model", ["skyreels-mini", "magi-mini"])
def test_at_a_speedup_of_one_it_is_the_plain_sampler(model):
    options = {"frames": 37, "steps": 8, "width": 32, "height": 32, "speedup": 1}
    rows = Generator(model).compare(PROMPT, ["auto"], "out", **options)["rows"]
    assert (rows[1]["psnr"], rows[1]["fewer_flops"]) == (100, 1)
