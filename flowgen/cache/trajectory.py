"""One chunk's way from noise to video under `auto`, which computes only some of its velocities."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import NamedTuple, Protocol

from torch import Tensor

from flowgen.cache.auto import AutoSettings
from flowgen.resume.stateful import State, Stateful, restored, state_of

EPSILON = 1e-12


class Solver(Protocol):
    """One chunk's solver. It changes no tensor in place, so a shallow copy keeps its state."""

    def step(self, x: Tensor, velocity: Tensor) -> Tensor: ...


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
        settings: AutoSettings,
        solver: Solver,
        levels: Sequence[float],
        regimes: Sequence[Hashable] = (),
    ) -> None:
        self.settings, self.solver, self.levels, self.regimes = settings, solver, levels, regimes
        self.index = 0
        self.points: list[Point] = []  # the last two, if they are of one regime
        self.trust: Tensor | float = 0.5 if settings.extrapolate else 0  # in the line's slope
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
        if len(self.points) == 2 and not jumps and self.settings.extrapolate:
            self.trust = _borne_out(
                *(v - last[0].velocity for v in (self._on_line(index), velocity))
            )
        self.points = [*([] if jumps else last), Point(index, velocity)]
        if self.resume and self.settings.correct and not jumps:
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
