"""Fast video generation with autoregressive diffusion models. docs/python.md describes the API."""

from typing import TYPE_CHECKING

from flowgen.errors import FlowgenError, InputError, RunError
from flowgen.listener import Listener
from flowgen.version import __version__

if TYPE_CHECKING:
    from flowgen.generator import Generator

__all__ = ["FlowgenError", "Generator", "InputError", "Listener", "RunError", "__version__"]


def __getattr__(name: str) -> object:
    """`Generator` is imported on first use, which keeps `flowgen --help` quick."""
    if name != "Generator":
        raise AttributeError(f"module 'flowgen' has no attribute {name!r}")
    from flowgen.generator import Generator

    return Generator
