"""Which of torch's fused attention kernels a run uses."""

from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowgen.errors import InputError

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Kernels:
    """An order of preference. Text attention has a bias, so it may fall to a later kernel."""

    def __init__(self, choice: str, device: torch.device, dtype: torch.dtype, head_dim: int):
        # torch's flash kernel is FlashAttention-2, which predates Hopper; cuDNN's does not.
        hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
        automatic = "cudnn" if hopper else "flash"
        self.fixed = _order(automatic if choice == "auto" else choice)
        # cuDNN builds a plan for each new shape, and nearly every token step has a new one.
        self.varying = _order("flash" if choice == "auto" else choice)

        sample = torch.empty(1, 2, 256, head_dim, dtype=dtype, device=device)
        with self.use():
            chosen = SDPBackend(torch._fused_sdp_choice(sample, sample, sample))
        self.name = next(name for name, backend in BACKENDS.items() if backend == chosen)
        if choice not in ("auto", self.name):
            raise InputError(
                f"engine.attention={choice} cannot run {dtype} heads of {head_dim} on {device}. "
                f"Leave it at auto, or use {self.name}."
            )

    def use(self, varying_shape: bool = False) -> AbstractContextManager[object]:
        return sdpa_kernel(self.varying if varying_shape else self.fixed, set_priority=True)


def _order(first: str) -> list[SDPBackend]:
    return [BACKENDS[name] for name in dict.fromkeys((first, "flash", "efficient", "math"))]
