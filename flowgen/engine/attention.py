"""How a layer calls attention, and which of torch's fused kernels a run uses for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowgen.errors import InputError

# Takes the queries, keys and values `[B, heads, tokens, head_dim]` of the tokens in a pass and
# returns what the queries attend to. It owns the history, so the layer keeps no state. Without
# queries it only records the keys and values.
Attend = Callable[[Tensor | None, Tensor, Tensor], Tensor | None]
# The same, with the layer's number in front.
AttendAt = Callable[[int, Tensor | None, Tensor, Tensor], Tensor | None]

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Kernels:
    """An order of preference. Text attention has a bias, so it may fall to a later kernel."""

    def __init__(self, choice: str, device: torch.device, dtype: torch.dtype, head_dim: int):
        sample = torch.empty(1, 2, 256, head_dim, dtype=dtype, device=device)

        def chosen() -> str:
            backend = SDPBackend(torch._fused_sdp_choice(sample, sample, sample))
            return next(name for name in BACKENDS if BACKENDS[name] == backend)

        # torch knows on which GPUs and versions cuDNN is faster and sound. It must be asked first
        # in any case: its first choice in a process overwrites the order of preference.
        automatic = chosen()
        self.fixed = _order(automatic if choice == "auto" else choice)
        # cuDNN builds a plan for each new shape, and nearly every token step has a new one.
        self.varying = _order("flash" if choice == "auto" else choice)
        with self.use():
            self.name = chosen()
        if self.name == "math" and device.type == "cuda":
            raise InputError(
                f"No fused attention kernel runs {dtype} on this GPU, and without one a chunk's "
                "attention would not fit in memory. Use --dtype float32."
            )
        if choice not in ("auto", self.name):
            raise InputError(
                f"engine.attention={choice} cannot run {dtype} heads of {head_dim} on {device}. "
                f"Leave it at auto, or use {self.name}."
            )

    def use(self, varying_shape: bool = False) -> AbstractContextManager[object]:
        return sdpa_kernel(self.varying if varying_shape else self.fixed, set_priority=True)


def _order(first: str) -> list[SDPBackend]:
    return [BACKENDS[name] for name in dict.fromkeys((first, "flash", "efficient", "math"))]
