"""Runs the stages of a layer between its attentions: plainly, in slices, or by `torch.compile`.

A stage never sees the history, and its token axis is symbolic, so neither length makes a new
graph. Weights are inputs of the graph, so all layers share it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from flowgen.errors import first_line, is_out_of_memory

# Round where the plain code does, and let no timing choose between kernels that round differently.
OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "deterministic": True}
TOKEN_AXIS = -2  # of every tensor that a stage takes
GRAPHS = 64  # a stage's recompile limit: one graph for each branch count, model, dtype and slicing


def call(stage: Callable[..., Any], *arguments: Any) -> Any:
    return stage(*arguments)


class Execution(NamedTuple):
    slices: int = 1  # of the feed-forward
    call: Callable[..., Any] = call  # takes a stage of a layer and its arguments


PLAIN = Execution()


def in_slices(function: Callable[[Tensor], Tensor], x: Tensor, count: int) -> Tensor:
    """Apply a per-token function to `[..., n, D]` in `count` slices, to lower the peak memory."""
    if count == 1:
        return function(x)
    return torch.cat([function(part) for part in x.flatten(0, -2).chunk(count)]).view(x.shape)


def trial_stage(x: Tensor) -> Tensor:
    return x.sin() + 1


class Compiler:
    """Replaces `call` with compiled stages. If compiling fails, it warns once and runs eagerly."""

    # Why compiling failed, keyed by FP8 on or off. Failing takes seconds, so it is not retried.
    failures: ClassVar[dict[bool, str]] = {}

    def __init__(self, warn: Callable[[str], None], fp8: bool, device: torch.device) -> None:
        self.warn, self.fp8, self.works = warn, fp8, True
        with torch.inference_mode():  # so that a missing compiler shows before the download
            self(trial_stage, torch.ones(2, 8, device=device))

    def __call__(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        tokens = next(each for each in arguments if isinstance(each, Tensor)).shape[TOKEN_AXIS]
        if not self.works or tokens == 1:  # a size of 1 is never symbolic
            return stage(*arguments)
        if (cause := self.failures.get(self.fp8)) is None:
            try:
                with torch._dynamo.config.patch(recompile_limit=GRAPHS):
                    return _compiled(stage)(*map(_symbolic, arguments))
            except Exception as error:  # a missing compiler, Triton or header each raise their own
                if is_out_of_memory(error):
                    raise
                cause = first_line(error)
        result = stage(*arguments)  # if this fails too, the compiler was not at fault
        self.failures[self.fp8], self.works = cause, False
        self.warn(f"torch.compile failed, so the run goes on without it: {cause}.")
        return result


@cache
def _compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(stage, fullgraph=True, options=OPTIONS)


def _symbolic(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.detach()  # a mark must not stay on the caller's tensor
        if argument.shape[TOKEN_AXIS] > 1:
            torch._dynamo.maybe_mark_dynamic(argument, argument.ndim + TOKEN_AXIS)
    return argument
