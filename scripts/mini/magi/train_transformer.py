"""Train magi-mini's transformer and text encoder together, as a model that needs no guidance."""

import copy
import io
import math
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import Tensor, nn
from transformers import T5Config, T5EncoderModel

from flowgen.models.layouts import from_patches
from flowgen.models.magi.config import CHUNK, FREQUENCIES, MINI, NULL_ROWS, PROMPTED, stored_name
from flowgen.models.magi.transformer import Transformer, rotary_table
from flowgen.models.toy import WORDS
from flowgen.optim.operations import unfused_state_dict
from scripts.mini.magi.batches import CHUNKS, CLEAN, Batch, Clip, draw_batch
from scripts.mini.optimiser import Optimiser, update_average
from scripts.mini.precision import mixed_precision
from scripts.mini.progress import Progress, as_loss
from scripts.mini.tracking import GRID, REACH, heading, tracking_loss

TOKENS = CHUNK * GRID * GRID
# One, two and three turns across the picture, so that attention wraps round as the shape does.
TURN = 2 * math.pi / GRID * (GRID - 1) / 15
BANDS = (3 * TURN, 2 * TURN, TURN, TURN / 4)
CODES = (32, 32, 32, 16, 8, 4)  # half of the step counts that the distilled models know


class Networks(nn.Module):
    special: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.vocabulary = _make_vocabulary()
        self.pieces = SentencePieceProcessor(model_proto=self.vocabulary)
        sizes = {"d_model": MINI.text_dim, "d_kv": 16, "d_ff": 96, "num_heads": 4, "num_layers": 1}
        self.encoder = T5EncoderModel(
            T5Config(
                vocab_size=len(self.pieces), feed_forward_proj="gated-gelu", dropout_rate=0, **sizes
            )
        )
        self.register_buffer("special", 0.3 * torch.randn(102, MINI.text_dim))
        self.transformer = _make_transformer()

    def text(self, captions: list[str | None], rng: random.Random) -> tuple[Tensor, Tensor]:
        """Rows `[CHUNKS, rows, text_dim]`, and which of them are not padding."""
        rows = [torch.tensor([*self.pieces.encode(caption or ""), 1]) for caption in captions]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        words = self.encoder(input_ids=ids, attention_mask=ids > 0).last_hidden_state
        texts = [
            torch.cat([self.special[[7 + rng.randrange(8), 1]], words[number, : len(rows[number])]])
            if caption is not None
            else self.transformer.null_caption[:NULL_ROWS]
            for number, caption in enumerate(captions)
        ]
        padded = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return padded, torch.arange(padded.shape[1]) < torch.tensor([[len(t)] for t in texts])

    def save(self, folder: Path) -> None:
        halved = {stored_name(n): t.half() for n, t in unfused_state_dict(self.transformer).items()}
        weights = folder / "transformer" / "inference_weight.distill"
        weights.mkdir(parents=True, exist_ok=True)
        save_file(halved, weights / "model.safetensors")
        copy.deepcopy(self.encoder).half().save_pretrained(folder / "t5")
        (folder / "t5" / "spiece.model").write_bytes(self.vocabulary)
        other, logo, caption = self.special.double().split([100, 1, 1])
        arrays = {"other_tokens": other, "logo_token": logo, "caption_token": caption}
        np.savez(folder / "special_tokens.npz", **{n: t.numpy() for n, t in arrays.items()})


def _make_vocabulary() -> bytes:
    """One piece for each word of the mini world, with T5's special ids."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([". ,"]),
        model_writer=model,
        model_type="char",
        user_defined_symbols=[f"\u2581{word}" for word in WORDS],
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    return model.getvalue()


@torch.no_grad()
def _make_transformer() -> Transformer:
    transformer = Transformer(MINI)
    transformer.bands.copy_(torch.tensor(BANDS))
    transformer.patches.weight.mul_(1.7)
    transformer.head.weight.mul_(0.1)
    transformer.null_caption[:NULL_ROWS].normal_(std=0.3)
    for layer in transformer.layers:
        layer.gates.bias.fill_(0.55)  # half open
        for norm in (layer.q_norm, layer.k_norm):
            norm.weight.fill_(0.4)  # sharp enough to pick one token out of a window
        for norm in (layer.attention_post_norm, layer.mlp_post_norm):
            norm.weight.fill_(-0.7)
    # A large constant under the final norm makes it nearly linear, so the noise gets through.
    constant = transformer.layers[-1].mlp_post_norm.bias.normal_(std=2)
    transformer.final_norm.weight.fill_(1.3)
    transformer.final_norm.bias.copy_(-constant)
    return transformer


def batch_loss(networks: Networks, batch: Batch, rng: random.Random, progress: float) -> Tensor:
    transformer, length = networks.transformer, batch.length
    rows, present = networks.text(batch.captions, rng)
    text = [(*pair, present[:, None, None]) for pair in transformer.text(rows)]
    times = torch.tensor(batch.times)
    codes = torch.full_like(times, rng.choice(CODES))
    gates = transformer.gates(transformer.condition(times, codes, [PROMPTED]))
    tables = [rotary_table(transformer.bands, place, GRID, GRID) for place in batch.places]

    headings = torch.tensor([heading(text or "") for text in batch.captions[length - 1 :: length]])
    tracking, tracking_weight = [], 0.03 * (1 - progress / 0.4)

    def runs(x: Tensor) -> Tensor:
        """`[CHUNKS, heads, n, d]` to `[runs, heads, length * n, d]`"""
        return x.unflatten(0, (-1, length)).transpose(1, 2).flatten(2, 3)

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = runs(keys), runs(values)
        if layer in REACH and tracking_weight > 0:  # the query heads of the first key head
            heads = runs(queries[:, 0].unflatten(1, (TOKENS, -1)).transpose(1, 2))
            loss = tracking_loss(layer, heads, keys[:, [0, 0]], headings, TOKENS)
            tracking.append(tracking_weight * loss)
        parts = []
        for number, part in enumerate(queries.unflatten(0, (-1, length)).unbind(1)):
            clean = set(batch.times[number::length]) == {CLEAN}
            seen = slice(TOKENS * number if clean and batch.blind else 0, TOKENS * (number + 1))
            parts.append(F.scaled_dot_product_attention(part, keys[:, :, seen], values[:, :, seen]))
        return torch.stack(parts, dim=1).flatten(0, 1)

    clean, t = torch.stack(batch.latents), times.view(CHUNKS, 1, 1, 1, 1)
    given = (torch.arange(CHUNK) < torch.tensor(batch.given)[:, None])[:, None, :, None, None]
    noise = torch.where(given, clean, torch.randn_like(clean))
    x = transformer.embed(torch.lerp(noise, clean, t))
    with mixed_precision():
        x = transformer(x, gates, torch.stack(tables, dim=1), text, attend)
    velocity = from_patches(transformer.velocity(x).unflatten(1, (CHUNK, -1)), GRID)
    # Almost clean chunks are context: their noise cannot be told, and it hardly matters.
    weight = ((1 - t) / 0.4).clamp(max=1).square() * torch.where(given, 0.1, 1)
    return sum(tracking, ((velocity - (clean - noise)).square() * weight).mean())


def train_transformer(folder: Path, clips: list[Clip], steps: int, seed: int) -> None:
    """Saves the running average of the weights every 500 steps, for samples on the way."""
    torch.manual_seed(seed)
    rng, networks = random.Random(seed), Networks()
    average = copy.deepcopy(networks).requires_grad_(False)
    # The fast sinusoids would make neighbouring steps unlike each other.
    slow = (torch.arange(FREQUENCIES) % (FREQUENCIES // 2) >= 40).float()
    optimiser = Optimiser(networks, steps, rate=3e-3, decay=0.02)
    progress = Progress("transformer", as_loss)
    for step in range(steps):
        loss = batch_loss(networks, draw_batch(rng, clips, step / steps), rng, step / steps)
        optimiser.step(loss, step)
        progress.add(step, loss.item())
        with torch.no_grad():
            networks.transformer.time.get_parameter("0.weight").mul_(slow)
        update_average(average, networks, step)
        if (step + 1) % 500 == 0 or step + 1 == steps:
            average.save(folder)
