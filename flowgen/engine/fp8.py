"""The layers' large matrices and their inputs in 8-bit floats, through torchao."""

from importlib.util import find_spec

import torch
from torch import nn

from flowgen.errors import InputError

# Those that every token meets. MAGI's `out` is not one: its sum must stay float32.
MATRICES = ("qkv", "o", "q", "ffn.0", "ffn.2", "fc1", "fc2")
CAPABILITY = (8, 9)


def check(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < CAPABILITY:
        raise InputError(
            "engine.fp8 needs an NVIDIA GPU of compute capability 8.9 or later, such as an "
            "RTX 4090 or an H100. Leave it out."
        )
    if dtype != torch.bfloat16:
        raise InputError("engine.fp8 needs --dtype bfloat16.")
    if not find_spec("torchao"):
        raise InputError("engine.fp8 needs torchao. Install flowgen's fp8 extra, or torchao.")


def quantise(blocks: nn.Module) -> None:
    """Each token and each row of a matrix has its own scale, so no token affects another."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    endings = tuple(f".{name}" for name in MATRICES)
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(blocks, config, filter_fn=lambda _, name: name.endswith(endings))
