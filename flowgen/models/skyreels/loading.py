"""Builds the transformer on the meta device and fills it one tensor at a time."""

import torch

from flowgen.engine.transfers import HOST
from flowgen.models.skyreels.checkpoint import Checkpoint
from flowgen.models.skyreels.transformer import Transformer, runs_in_float32


def load_transformer(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    only: tuple[str, ...] = ("",),
    offloaded: int = 0,
) -> Transformer:
    """Tensors whose names do not start with one of `only` stay on the meta device."""
    with torch.device("meta"):
        transformer = Transformer(checkpoint.config).to(dtype).requires_grad_(False)
    shapes = {name: tensor.shape for name, tensor in transformer.state_dict().items()}
    checkpoint.transformer.check({checkpoint.stored_name(n): shape for n, shape in shapes.items()})

    def read(name: str, device: torch.device = HOST) -> torch.Tensor:
        # Upstream rounds every weight to the model's dtype, also those it then uses in float32.
        tensor = checkpoint.transformer.read(checkpoint.stored_name(name), dtype, device)
        return tensor.float() if runs_in_float32(name) else tensor

    hosted = transformer.blocks.offload(offloaded, read, device)
    tensors = {n: read(n, device) for n in shapes if n.startswith(only) and n not in hosted}
    transformer.load_state_dict(tensors, strict=False, assign=True)
    return transformer
