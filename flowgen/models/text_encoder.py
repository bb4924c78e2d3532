"""A T5 or UMT5 encoder, run one block at a time straight from its files.

It has more weights than the smaller transformers and runs once for a video, so the device holds
only one block of the 24, 0.39 GB in bfloat16. The host maps the file, and may drop its pages.
"""

from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForTextEncoding

from flowgen.errors import InputError
from flowgen.models.tensor_files import TensorFiles

TABLE, TIED_TABLE = "shared.weight", "encoder.embed_tokens.weight"
GROUP = 8  # prompts that share one reading of the weights


def describe(kind: str, files: TensorFiles, table: str) -> Any:
    """The encoder's config, from shapes alone: not every layout stores one."""
    attention = "encoder.block.0.layer.0.SelfAttention"
    vocabulary, width = files.shape(table, rank=2)
    buckets, heads = files.shape(f"{attention}.relative_attention_bias.weight", rank=2)
    norm = "encoder.block.{}.layer.0.layer_norm.weight"
    return AutoConfig.for_model(
        kind,
        feed_forward_proj="gated-gelu",
        vocab_size=vocabulary,
        d_model=width,
        d_kv=files.shape(f"{attention}.q.weight", rank=2)[0] // heads,
        d_ff=files.shape("encoder.block.0.layer.1.DenseReluDense.wo.weight", rank=2)[1],
        num_heads=heads,
        num_layers=next(n for n in count() if norm.format(n) not in files.shapes),
        relative_attention_num_buckets=buckets,
    )


class TextEncoder:
    """`kind` is "t5", whose first block has the positions for all, or "umt5", where each has."""

    def __init__(
        self, kind: str, files: TensorFiles, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.files, self.device, self.dtype = files, device, dtype
        self.table = TIED_TABLE if TIED_TABLE in self.files.shapes else TABLE
        self.config = describe(kind, self.files, self.table)
        with torch.device("meta"):
            network = AutoModelForTextEncoding.from_config(self.config)
        network.eval().requires_grad_(False).to(dtype)
        absent = {TABLE, TIED_TABLE} - self.files.shapes.keys()  # either or both may be stored
        self.files.check({n: t.shape for n, t in network.state_dict().items() if n not in absent})

        _empty(network)
        self.stack = network.encoder
        for name, part in network.named_modules():
            if part in (*self.stack.block, self.stack.final_layer_norm):
                part.register_forward_pre_hook(partial(self._fill, name))
                part.register_forward_hook(_empty, always_call=True)

    def check(self, pieces: int, width: int) -> None:
        """It must fit the tokenizer before it and the transformer after it."""
        if width != self.config.d_model or self.config.vocab_size < pieces:
            raise InputError(
                f"{self.files.place} has {self.config.vocab_size} embeddings of width "
                f"{self.config.d_model}, but the tokenizer has {pieces} and the transformer reads "
                f"width {width}. Take all parts from one checkpoint."
            )

    def encode(self, prompts: list[list[int]]) -> list[Tensor]:
        """`[tokens, text_dim]` on the host for each list of ids, without padding."""
        groups = (prompts[start : start + GROUP] for start in range(0, len(prompts), GROUP))
        return [rows for group in groups for rows in self._encode(group)]

    def _encode(self, prompts: list[list[int]]) -> list[Tensor]:
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        states = self.stack(
            inputs_embeds=self.files.read_rows(self.table, ids).to(self.device, self.dtype),
            attention_mask=(torch.arange(ids.shape[1]) < lengths[:, None]).to(self.device),
            use_cache=False,
        ).last_hidden_state.cpu()
        return [rows[: len(prompt)] for rows, prompt in zip(states, prompts, strict=True)]

    def _fill(self, prefix: str, part: nn.Module, _: object) -> None:
        names = part.state_dict()
        tensors = {n: self.files.read(f"{prefix}.{n}", self.dtype, self.device) for n in names}
        part.load_state_dict(tensors, assign=True)


def _empty(part: nn.Module, *_: object) -> None:
    """Placeholders of one value each, so that a trace of memory does not count them either."""
    held = part.state_dict().items()
    empty = {name: t.new_empty((), device="meta").expand(t.shape) for name, t in held}
    part.load_state_dict(empty, assign=True)
