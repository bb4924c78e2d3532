"""Reads the transformer, one tensor at a time, and the special tokens."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowgen.engine.fused import joining, stored_apart
from flowgen.engine.transfers import HOST
from flowgen.errors import InputError
from flowgen.models.magi.checkpoint import Checkpoint
from flowgen.models.magi.names import stored_name
from flowgen.models.magi.special_tokens import ARRAYS, URL
from flowgen.models.magi.transformer import Transformer


def load_transformer(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, offloaded: int = 0
) -> Transformer:
    with torch.device("meta"):
        transformer = Transformer(checkpoint.config).cast(dtype).requires_grad_(False)
    files, empty = checkpoint.transformer, stored_apart(transformer)
    files.check({stored_name(name): tensor.shape for name, tensor in empty.items()})

    def read_part(name: str, device: torch.device = HOST) -> Tensor:
        return files.read(stored_name(name), empty[name].dtype, device)

    read, names = joining(transformer, read_part), transformer.state_dict()
    hosted = transformer.blocks.offload(offloaded, read, device)
    tensors = {name: read(name, device) for name in names if name not in hosted}
    transformer.load_state_dict(tensors, strict=False, assign=True)
    return transformer


def load_special_tokens(path: Path, width: int) -> Tensor:
    """One float32 table, rounded to float16 as the reference does."""
    try:
        with np.load(path) as archive:
            arrays = [archive[name].reshape(rows, width) for name, rows in ARRAYS.items()]
    except Exception as error:  # a damaged archive can raise anything
        raise InputError(
            f"{path} does not hold MAGI's special tokens of width {width}. Put the file that "
            f"belongs to these weights beside them; the published one is {URL}"
        ) from error
    return torch.from_numpy(np.concatenate(arrays).astype(np.float16)).float()
