"""Following a run from outside."""


class Listener:
    """Ignores everything. Subclass it and override what you want to hear."""

    def stage(self, name: str) -> None:
        """`download`, `load`, `text`, `denoise`, `decode` or `write` begins; the last three recur."""

    def progress(self, fraction: float) -> None:
        """This share of the whole video's denoising is done."""

    def warning(self, message: str) -> None:
        """The message will also be in the report."""
