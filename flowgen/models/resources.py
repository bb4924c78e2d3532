"""Describes the memory and the work of a video, besides what follows from its DiT's shape."""

from collections.abc import Iterable
from typing import NamedTuple

from flowgen.config.schema import PATCH_VALUES, Settings
from flowgen.models.dit import DitShape


class MemorySavings(NamedTuple):
    """How a run saves device memory. Only `kv_bits` changes the result beyond float rounding."""

    ffn_slices: int = 1
    offload_kv: int = 0  # layers whose KV cache stays on the host
    offload_weights: int = 0  # layers whose weights stay on the host
    decode_tile: int = 0
    kv_bits: int | None = None


class RunnerMemory(NamedTuple):
    """The bytes that a window's runner needs, besides its KV cache and its passes."""

    held: int = 0
    peak: int = 0  # on top of that, in any work that takes more than a pass does
    saved: int = 0  # in a snapshot


class Footprint(NamedTuple):
    """One video's sizes, and the bytes that do not follow from those and its DiT's shape."""

    pass_tokens: int  # of the largest pass, in all of its branches together
    seen_keys: int  # that it reads from the KV cache, likewise
    text_rows: int  # whose keys and values are held at once
    latent_frames: int  # of the whole video
    vae: int  # its weights
    encoding: int  # the text encoder's peak
    decoding: int  # the VAE's peak
    runner: RunnerMemory
    held: int = 0  # for the whole video
    host: int = 0  # frames that wait in host memory
    keeps_runner: bool = True  # whether the runner and its KV cache stay while frames are decoded
    saved_kv: float = 0  # the share of the KV cache that a snapshot has
    decodes_ahead: bool = False  # whether its generation is one that `DecodesAhead`


class Workload(NamedTuple):
    """A video's work besides its count of FLOPs, from which its time is estimated."""

    pass_tokens: int  # of an average pass, in each of its branches
    pass_branches: int
    seen_keys: float  # that such a pass attends over
    convolution_flops: float  # of the VAE
    vae_flops: float  # in its matrix products
    vae_bytes: float
    weight_bytes: int  # that loading reads
    text_bytes: int  # of the text encoder's weights
    text_flops: float
    slowest: float = 1  # widens the estimate's upper end for a GPU, where times have been longer


def chunk_runner_memory(
    settings: Settings, dit: DitShape, tokens: int, active: int, compresses: bool, itemsize: int
) -> RunnerMemory:
    """Return the memory of a `ChunkRunner` with so many `active` chunks of `tokens` each."""
    cache, embedding = settings.cache, tokens * dit.dim * 4
    saved = tokens * PATCH_VALUES * 4 * (1 + active * (4 if cache.predicts else 3))
    if compresses:
        saved += query_bytes(settings, dit, tokens, itemsize)
    # That signal needs the last iteration's embeddings too, and a difference.
    signals = (active + 2) * embedding if cache.signal_source == "embedding" else 0
    return RunnerMemory(saved + active * embedding, signals, saved)


def query_bytes(settings: Settings, dit: DitShape, tokens: int, itemsize: int) -> int:
    """Return the memory of the queries that a pass keeps in every layer, to score the history."""
    return dit.layers * settings.kv.queries(tokens, settings.frame_tokens) * dit.dim * itemsize


def most_rows(prompts: Iterable[str], special: int, limit: int) -> int:
    """Bound the longest prompt's tokens without a tokenizer. A token has a byte or more."""
    return min(max(len(prompt.encode()) for prompt in prompts) + special, limit)


def text_encoder_weights(width: int) -> int:
    """Estimate the weights in the blocks of a T5 shaped like the XXL."""
    return round(24 * 11.5 * width**2)


def text_encoder_bytes(width: int, prompts: int, rows: int, itemsize: int) -> int:
    """Estimate the memory of two blocks of a T5 shaped like the XXL, with a group of prompts."""
    return round(23 * width**2 + min(prompts, 8) * rows * width * (12 + rows / 16)) * itemsize
