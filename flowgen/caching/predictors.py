"""Predictors stand in for skipped work: they repeat the last result, or extrapolate it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from flowgen.state import State, Stateful, restored, state_of

if TYPE_CHECKING:
    from torch import Tensor


EPSILON = 1e-12


class Solver(Protocol):
    """One chunk's solver. It changes no tensor in place, so a shallow copy keeps its state."""

    def step(self, x: Tensor, velocity: Tensor) -> Tensor: ...


class ChunkStepper(Protocol):
    """The part of a model's runner through which a predictor moves a chunk's latents."""

    def advance(self, chunk: int, step: int) -> None:
        """Take the solver's step with each token's last computed residual."""

    def latents_of(self, chunk: int) -> Tensor:
        """Return the chunk's latents, `[16, F, h, w]`."""

    def set_latents(self, chunk: int, latents: Tensor) -> None: ...

    def velocity(self, chunk: int) -> Tensor | None:
        """Return the chunk's guided velocity if this iteration computed it."""

    def solver(self, chunk: int) -> tuple[Solver, Sequence[float], Sequence[Hashable]]:
        """Return a new solver for the chunk, its sigmas, and the `regimes` of a `Trajectory`."""


class Predictor(Stateful):
    """The predictor of the published caches: what was skipped repeats its last residual."""

    def __init__(self, stepper: ChunkStepper) -> None:
        self.stepper = stepper

    def step(self, chunk: int, step: int) -> None:
        """Move an active chunk on by one step, whether or not this iteration computed it."""
        self.stepper.advance(chunk, step)


class ExtrapolatingPredictor(Predictor):
    """The predictor of `auto`: each chunk follows a `Trajectory` of its computed velocities."""

    def __init__(self, stepper: ChunkStepper, extrapolate: bool, correct: bool) -> None:
        super().__init__(stepper)
        self.switches = (extrapolate, correct)
        self.trajectories: dict[int, Trajectory] = {}

    def step(self, chunk: int, step: int) -> None:
        if step == 0:
            self.trajectories[chunk] = self._start(chunk)
        stepper, trajectory = self.stepper, self.trajectories[chunk]
        stepper.set_latents(
            chunk, trajectory.step(stepper.latents_of(chunk), stepper.velocity(chunk))
        )
        if trajectory.index == len(trajectory.levels) - 1:
            del self.trajectories[chunk]

    def state(self) -> State:
        return state_of(self.trajectories)

    def restore(self, state: Mapping[Any, State]) -> None:
        self.trajectories = {
            chunk: restored(self._start(chunk), own) for chunk, own in state.items()
        }

    def _start(self, chunk: int) -> Trajectory:
        return Trajectory(*self.stepper.solver(chunk), *self.switches)


class LastResidual(Stateful):
    """Repeats each token's residual from its last compute. The model says what a residual is."""

    saved = ("residuals",)

    def __init__(self, zeros: Tensor) -> None:
        self.residuals = zeros  # [branches, frames, tokens of a frame, width]

    def record(self, branches: slice, frames: slice, tokens: Tensor | None, value: Tensor) -> None:
        """`value` is `[B, F, S, width]`, or `[B, 1, len(tokens), width]` for some tokens."""
        target = self.residuals[branches, frames]
        if tokens is None:
            target.copy_(value)
        else:
            target.flatten(1, 2).index_copy_(1, tokens, value[:, 0])

    def predict(self, branches: slice, frames: slice) -> Tensor:
        return self.residuals[branches, frames]


class Point(NamedTuple):
    step: int
    velocity: Tensor


class Trajectory(Stateful):
    """A skipped step follows the line through the last two computed velocities, at each place of
    the latent as far as the line before it came true there.

    That only has to bring the latent near enough for the next computed one. The skipped steps are
    then taken again, on the line between their neighbours, which is far closer and needs no pass.

    `levels` are the noise levels. Between steps of unlike `regimes` the velocity jumps.
    """

    saved = ("solver", "index", "trust")

    def __init__(
        self,
        solver: Solver,
        levels: Sequence[float],
        regimes: Sequence[Hashable] = (),
        extrapolate: bool = True,
        correct: bool = True,
    ) -> None:
        self.solver, self.levels, self.regimes = solver, levels, regimes
        self.extrapolate, self.correct = extrapolate, correct
        self.index = 0
        self.points: list[Point] = []  # the last two, if they are of one regime
        self.trust: Tensor | float = 0.5 if self.extrapolate else 0  # in the line's slope
        self.resume: tuple[int, Tensor, Solver] | None = None  # before the first skipped step

    def step(self, x: Tensor, velocity: Tensor | None) -> Tensor:
        """The latent after the next step, whose velocity is None if it was not computed."""
        index, self.index = self.index, self.index + 1
        if velocity is None:
            self.resume = self.resume or (index, x.clone(), copy(self.solver))
            if not self.points:  # a late start, from noise that says nothing of the video yet
                return self.solver.step(x, x / self.levels[index])
            held = self.points[-1].velocity
            return self.solver.step(x, held.lerp(self._on_line(index), self.trust))

        last = self.points[-1:]
        jumps = last and self.regimes and self.regimes[last[0].step] != self.regimes[index]
        if len(self.points) == 2 and not jumps and self.extrapolate:
            self.trust = _borne_out(
                *(v - last[0].velocity for v in (self._on_line(index), velocity))
            )
        self.points = [*([] if jumps else last), Point(index, velocity)]
        if self.resume and self.correct and not jumps:
            first, x, self.solver = self.resume
            for skipped in range(first, index):
                x = self.solver.step(x, self._on_line(skipped))
        self.resume = None
        return self.solver.step(x, velocity)

    def state(self) -> State:
        resume = self.resume and tuple(map(state_of, self.resume))
        return super().state() | {"points": self.points, "resume": resume}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.points = [Point(*point) for point in state["points"]]
        if state["resume"]:
            first, x, solver = state["resume"]
            self.resume = (first, x, restored(copy(self.solver), solver))

    def _on_line(self, step: int) -> Tensor:
        first, last = self.points[0], self.points[-1]
        span = self.levels[last.step] - self.levels[first.step]
        if not span:
            return last.velocity
        along = (self.levels[step] - self.levels[first.step]) / span
        return first.velocity.lerp(last.velocity, along)


def _borne_out(expected: Tensor, real: Tensor) -> Tensor:
    """The share of a change `[16, F, h, w]` that came true, by least squares over the channels."""
    return ((expected * real).sum(0) / (expected.square().sum(0) + EPSILON)).clamp(0, 1)
