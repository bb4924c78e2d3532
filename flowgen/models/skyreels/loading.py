"""Opens the text encoder, and fills the transformer one tensor at a time."""

import torch

from flowgen.engine.fused import joining, stored_apart
from flowgen.engine.transfers import HOST
from flowgen.models.skyreels.checkpoint import Checkpoint
from flowgen.models.skyreels.names import text_encoder_name
from flowgen.models.skyreels.tokenizer import Tokenizer
from flowgen.models.skyreels.transformer import Transformer, runs_in_float32
from flowgen.models.tensor_files import TensorFiles
from flowgen.models.text_encoder import TextEncoder


def load_text(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> tuple[Tokenizer, TextEncoder]:
    tokenizer = Tokenizer(checkpoint.tokenizer, checkpoint.config.text_len)
    files = TensorFiles(checkpoint.text_encoder, text_encoder_name if checkpoint.original else str)
    encoder = TextEncoder("umt5", files, device, dtype)
    encoder.check(tokenizer.backend.get_vocab_size(), checkpoint.config.text_dim)
    return tokenizer, encoder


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
    stored = stored_apart(transformer)
    checkpoint.transformer.check({checkpoint.stored_name(n): t.shape for n, t in stored.items()})

    def read_part(name: str, device: torch.device = HOST) -> torch.Tensor:
        # Upstream rounds every weight to the model's dtype, also those it then uses in float32.
        tensor = checkpoint.transformer.read(checkpoint.stored_name(name), dtype, device)
        return tensor.float() if runs_in_float32(name) else tensor

    read, names = joining(transformer, read_part), transformer.state_dict()
    hosted = transformer.blocks.offload(offloaded, read, device)
    tensors = {n: read(n, device) for n in names if n.startswith(only) and n not in hosted}
    transformer.load_state_dict(tensors, strict=False, assign=True)
    return transformer
