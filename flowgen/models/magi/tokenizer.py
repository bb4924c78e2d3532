"""Cleans a prompt as MAGI's reference does, and turns it into T5's token ids."""

import html
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote_plus

import ftfy
from bs4 import BeautifulSoup
from sentencepiece import SentencePieceProcessor

from flowgen.errors import InputError
from flowgen.models.magi.schedule import MagiSettings
from flowgen.models.magi.special_tokens import special_count

Rules = Iterable[tuple[str, str]]  # a pattern, and what replaces it

_DOMAIN = r"[a-zA-Z0-9.-]+\.(?:com|co|ru|net|org|edu|gov|it)[\w/-]*\b/?(?!@)"
_FILE_TYPES = "(?:png|jpg|jpeg|bmp|webp|eps|pdf|apk|mp4)"
_DASHES = (
    r"[-\u058a\u05be\u1400\u1806\u2010-\u2015\u2e17\u2e1a\u2e3a\u2e3b\u2e40\u301c\u3030\u30a0"
    r"\ufe31\ufe32\ufe58\ufe63\uff0d]"
)

_ADDRESSES: Rules = [
    (rf"\b(?:{scheme}:(?:/{{1,3}}|[a-zA-Z0-9%])|{_DOMAIN})", "") for scheme in ("https?", "www")
]
_SYMBOLS: Rules = [
    (r"@\w+\b", ""),
    (r"[\u31c0-\u9fff]+", ""),  # Chinese characters; kana and hangul stay
    (f"{_DASHES}+", "-"),
    (r"[`\u00b4«»“”¨]", '"'),
    (r"[\u2018\u2019]", "'"),
    (r"&quot;?", ""),
    (r"&amp", ""),
    (r"(?:\d{1,3}\.){3}\d{1,3}", " "),
    (r"\d:\d\d\s+$", ""),
    (r"\\n", " "),
    (r"#\d{1,3}\b", ""),
    (r"#\d{5,}\b", ""),
    (r"\b\d{6,}\b", ""),
    (rf"(?<!\S)\S+\.{_FILE_TYPES}", ""),
    (r"[\"']{2,}", '"'),
    (r"\.{2,}", " "),
    (r"[#®•©™&@·º½¾¿¡§~()\[\]{}|\\/*]+", " "),
    (r"\s+\.\s+", " "),
]
_WORDS: Rules = [
    (r"\b[a-zA-Z]{1,3}\d{3,15}\b", ""),  # product codes
    (r"\b[a-zA-Z]+\d+[a-zA-Z]+\b", ""),
    (r"\b\d+[a-zA-Z]+\d+\b", ""),
    (r"(?:worldwide\s+)?(?:free\s+)?shipping", ""),
    (r"(?:free\s)?download(?:\sfree)?", ""),
    (r"\bclick\s(?:for|on)\s\w+", ""),
    (rf"\b{_FILE_TYPES}(?:\simages?)?", ""),
    (r"\bpage\s+\d+\b", ""),
    (r"\b\d*(?:[a-zA-Z]+\d+){2}[a-zA-Z\d]*\b", " "),
    (r"\b\d+\.?\d*[x\u0445\u00d7]\d+\.?\d*\b", ""),  # dimensions
    (r"\b\s+:\s+", ": "),
    (r"(\D[,./])\b", r"\1 "),
    (r"\s+", " "),
    (r"^[\"'](.+)[\"']$", r"\1"),
    (r"^['_,:;-]", ""),
    (r"['_,:+-]$", ""),
    (r"^\.\S+$", ""),
]

END = 1  # the id of </s>


def clean(prompt: str) -> str:
    return _clean_once(_clean_once(prompt))


def _clean_once(text: str) -> str:
    text = _apply(_ADDRESSES, unquote_plus(text).strip().lower().replace("<person>", "person"))
    with warnings.catch_warnings(action="ignore"):  # bs4 warns if the text looks like a file name
        text = _apply(_SYMBOLS, BeautifulSoup(text, "html.parser").get_text())
    if text.count("-") + text.count("_") > 3:
        text = re.sub("[-_]", " ", text)
    return _apply(_WORDS, html.unescape(html.unescape(ftfy.fix_text(text))).strip()).strip()


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


class Tokenizer:
    """Reads spiece.model directly, because the checkpoint has no tokenizer.json."""

    def __init__(self, path: Path, length: int) -> None:
        try:
            self.backend = SentencePieceProcessor()
            self.backend.LoadFromSerializedProto(path.read_bytes())
        except (RuntimeError, OSError) as error:
            raise InputError(f"{path} is damaged. Download it again.") from error
        self.length = length

    def ids(self, prompt: str) -> list[int]:
        return [*self.backend.encode(clean(prompt))[: self.length - 1], END]

    def check(self, settings: MagiSettings) -> list[str]:
        room = self.length - max(special_count(settings.sampler), 1)
        return [
            f"The {name} has {count} tokens, and the model reads the first {room}."
            for name, prompt in settings.prompts.items()
            if (count := len(self.backend.encode(clean(prompt)))) > room
        ]
