"""Training multiplies in bfloat16 where the processor can: emulated, it is tens of times slower."""

import torch

NATIVE = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
FAST = torch.bfloat16 if NATIVE else torch.float32


def mixed_precision() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=NATIVE)
