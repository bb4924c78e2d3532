"""Following a run from outside."""

STAGES = ("load", "text", "denoise", "decode", "write")  # those that a report times


class Listener:
    """Ignores everything. Subclass it and override what you want to hear."""

    def stage(self, name: str) -> None:
        """One begins: `download`, `load`, `text`, then `denoise`, `decode` and `write` in turns."""

    def progress(self, fraction: float) -> None:
        """This share of the whole video's denoising is done."""

    def warning(self, message: str) -> None:
        """The message will also be in the report."""
