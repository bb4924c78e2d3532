"""Cleans a prompt and turns it into UMT5's token ids."""

import html
from pathlib import Path

import ftfy
import tokenizers

from flowgen.errors import InputError

END = 1  # the id of </s>


def clean(text: str) -> str:
    """Clean a prompt as in training. ftfy also turns full-width commas into ASCII ones."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


class Tokenizer:
    """Reads tokenizer.json directly, because transformers' T5 class overrides parts of it."""

    def __init__(self, path: Path, length: int) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
        except (ValueError, OSError) as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from error
        self.backend.no_padding()
        self.backend.no_truncation()
        self.length = length

    def ids(self, text: str) -> list[int]:
        return [*self._pieces(text)[: self.length - 1], END]

    def check(self, texts: dict[str, str]) -> list[str]:
        return [
            f"The {name} has {count} tokens, and the model reads the first {self.length - 1}."
            for name, text in texts.items()
            if (count := len(self._pieces(text))) >= self.length
        ]

    def _pieces(self, text: str) -> list[int]:
        return self.backend.encode(clean(text), add_special_tokens=False).ids
