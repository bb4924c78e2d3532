"""From a prompt to T5's token ids."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from flowgen.errors import InputError
from flowgen.models.magi.cleaning import clean
from flowgen.models.magi.settings import MagiSettings
from flowgen.models.magi.special_tokens import special_count

END = 1  # the id of </s>


class Tokenizer:
    """Reads spiece.model directly: the checkpoint has no tokenizer.json."""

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
