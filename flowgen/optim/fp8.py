"""Quantises the DiT's large linear layers and their inputs to FP8, through torchao."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import nn

from flowgen.errors import InputError
from flowgen.optim import trials
from flowgen.optim.operations import FusedLinear

# The linear layers that every token passes, except MAGI's `out`, whose sum must stay float32.
MATRICES = ("qkv", "o", "q", "ffn.0", "ffn.2", "fc1", "fc2")
CAPABILITY = (8, 9)


def is_offered(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= CAPABILITY


def check(device: torch.device, dtype: torch.dtype) -> None:
    if not is_offered(device):
        raise InputError(
            "engine.fp8 needs an NVIDIA GPU of compute capability 8.9 or later, such as an "
            "RTX 4090 or an H100. Leave it out."
        )
    if dtype != torch.bfloat16:
        raise InputError("engine.fp8 needs --dtype bfloat16.")
    if not find_spec("torchao"):
        raise InputError("engine.fp8 needs torchao. Install flowgen's fp8 extra, or torchao.")
    if failure := trial(device).failure:
        raise InputError(
            f"engine.fp8 does not work here: {failure}. It needs FP8 products with a scale for "
            "each row, which torch's builds for Windows lack. Leave it out, or use Linux or WSL 2."
        )


@cache
def trial(device: torch.device) -> trials.TrialResult:
    """Quantise one small layer, and run it whole and in part as a transformer does."""
    draw = trials.random_tensors(device, torch.bfloat16)
    x, weight, bias = draw(2, 77, 128), draw(384, 128), draw(384)

    def compute() -> torch.Tensor:
        with torch.device("meta"):
            layer = FusedLinear(128, dict.fromkeys("qkv", 128)).requires_grad_(False)
        layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        quantise(nn.ModuleList([nn.ModuleDict({"qkv": layer})]))
        with torch.inference_mode():
            return torch.cat([layer.split(x)[0], *layer.split(x, slice(1, None))], dim=-1)

    return trials.attempt([(compute, x.float() @ weight.float().T + bias)], device)


def quantise(blocks: nn.Module) -> None:
    """Quantise in place, with a scale for each token and weight row so tokens stay independent."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    endings = tuple(f".{name}" for name in MATRICES)
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(blocks, config, filter_fn=lambda _, name: name.endswith(endings))
