"""The text encoder's results on disk, so that a repeated prompt needs no encoder."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from flowgen.paths import assets, remember

FORMAT = 1  # a part of each file's name, so a release never opens another format's
MAX_BYTES = 2 * 10**9  # about a thousand SkyReels prompts; the least recently used go first


def recall(key: object, encode: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`key` must hold everything that shapes the result."""
    name = f"{FORMAT}-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    path = assets() / "embeddings" / name
    with suppress(OSError, SafetensorError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            with suppress(OSError):  # another user's file
                path.touch()
            stored = load(content[32:])
            return [stored[str(number)] for number in range(len(stored))]

    texts = encode()
    content = save({str(number): rows.clone() for number, rows in enumerate(texts)})
    remember(path, hashlib.sha256(content).digest() + content)
    with suppress(OSError):  # another process may be doing the same
        total = 0
        for entry in sorted(os.scandir(path.parent), key=lambda e: -e.stat().st_mtime):
            if (total := total + entry.stat().st_size) > MAX_BYTES:
                (path.parent / entry.name).unlink()
    return texts
