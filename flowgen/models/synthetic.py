"""Random weights in safetensors files, which load and take time exactly as trained ones do."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

Named = Iterable[tuple[str, Tensor]]

WEIGHTS = "diffusion_pytorch_model.safetensors"
SHARD = 2**31  # bytes held at once, since the largest models do not fit a host's memory
XXL = {"d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}  # T5's and UMT5's
TINY_TEXT_ENCODER = {"vocab_size": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1}


class RandomWeights:
    """Draws random weights on `device`. On `meta` nothing is drawn, and the files are sparse."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def fill(self, shapes: Named, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        """Yield weights that keep activations near unit size, in `dtype` or else their own."""
        for name, like in shapes:
            tensor = torch.empty(like.shape, device=self.device, dtype=dtype or like.dtype)
            if name.endswith("bias"):
                tensor.normal_(std=0.02, generator=self.generator)
            elif like.ndim == 1 or name.endswith("gamma"):
                tensor.fill_(1)
            else:
                tensor.normal_(std=like[0].numel() ** -0.5, generator=self.generator)
            yield name, tensor if tensor.is_meta else tensor.cpu()

    def write(self, network: nn.Module, dtype: torch.dtype, path: Path) -> None:
        save_shards(self.fill(network.named_parameters(), dtype), path)


def save_shards(tensors: Named, path: Path) -> None:
    """Save tensors to `path`, and those beyond `SHARD` bytes to numbered files beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shard: dict[str, Tensor] = {}
    file, count, size = path, 1, 0
    for name, tensor in tensors:
        if size >= SHARD:
            _save(shard, file)
            shard, count, size = {}, count + 1, 0
            file = path.with_suffix(f".{count}{path.suffix}")
        shard[name], size = tensor.clone() if tensor._is_view() else tensor, size + tensor.nbytes
    _save(shard, file)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file, which is sparse if the tensors are on the meta device."""
    if not any(tensor.is_meta for tensor in tensors.values()):
        return save_file(tensors, path, {"format": "pt"})
    header, size = {}, 0
    for name, tensor in tensors.items():
        kind = "BF16" if tensor.dtype == torch.bfloat16 else "F32"
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    return None
