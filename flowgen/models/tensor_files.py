"""Named tensors in safetensors or torch files, checked by their headers and read one at a time."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from flowgen.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Header = tuple[tuple[int, ...], str]  # a tensor's shape and dtype
FLOATS = ("F32", "F16", "BF16", "torch.float32", "torch.float16", "torch.bfloat16")


def find_shards(folder: Path, suffix: str = ".safetensors") -> list[Path]:
    """A folder's files of tensors. Not every checkpoint has an index, so none is read."""
    paths = sorted(folder.glob(f"[!.]*{suffix}"))
    if not paths:
        raise InputError(f"{folder} has no {suffix} file. Download the checkpoint again.")
    if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.\w+)", paths[0].name):
        stem, digits, ending, count = numbered.groups()
        for number in range(1, int(count) + 1):
            if (shard := folder / f"{stem}{number:0{len(digits)}}{ending}") not in paths:
                raise InputError(f"{shard} is missing. Download the checkpoint again.")
    return paths


class TensorFiles:
    """`rename` turns a stored name into the one that callers use, or into None to skip it."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str | None] = str) -> None:
        self.paths = paths
        self.place = paths[0] if len(paths) == 1 else paths[0].parent
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in paths:
            pickled = path.suffix in (".pth", ".bin")
            listing = self._list_pickle(path) if pickled else _list_safetensors(path)
            for stored, (shape, dtype) in listing.items():
                if (name := rename(stored)) is None:
                    continue
                if dtype not in FLOATS:
                    raise self._unfit(f"{stored} is stored as {dtype}")
                if name in self._origins:
                    raise InputError(
                        f"{self._origins[name][0]} and {path.name} both hold the tensor {stored}. "
                        "Keep one copy of the model in the folder."
                    )
                self.shapes[name], self._origins[name] = shape, (path, stored)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if len(self.shapes.get(name, ())) != rank:
            raise self._unfit(f"it has no tensor {name} of {rank} dimensions")
        return self.shapes[name]

    def check(self, expected: Mapping[str, Iterable[int]]) -> None:
        """Exactly these names, with these shapes."""
        if missing := [name for name in expected if name not in self.shapes]:
            raise self._unfit(f"it lacks {_some(missing)}")
        if extra := [name for name in self.shapes if name not in expected]:
            raise self._unfit(f"it also has {_some(extra)}")
        for name, shape in expected.items():
            if self.shapes[name] != tuple(shape):
                raise self._unfit(f"{name} is {list(self.shapes[name])}, not {list(shape)}")

    def read(self, name: str, dtype: "torch.dtype", device: "torch.device") -> "Tensor":
        """A copy, so that the file's pages are unmapped again after every tensor."""
        return self._mapped(name).to(device, dtype, copy=True)

    def read_rows(self, name: str, rows: "Tensor") -> "Tensor":
        """Some rows of a table that is too large to copy for them."""
        return self._mapped(name)[rows]

    def _mapped(self, name: str) -> "Tensor":
        path, stored = self._origins[name]
        if stored in self._pickled:
            return self._pickled[stored]
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(stored)

    def _list_pickle(self, path: Path) -> dict[str, Header]:
        import torch

        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self._pickled |= tensors
            return {name: (tuple(t.shape), str(t.dtype)) for name, t in tensors.items()}
        except Exception as error:  # a damaged pickle can raise anything
            raise _damaged(path, "not a complete torch file of plain tensors") from error

    def _unfit(self, reason: str) -> InputError:
        return InputError(
            f"{self.place} does not fit the model: {reason}. Use a complete, unquantised "
            "checkpoint of this model."
        )


def _list_safetensors(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            return {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, reason: str) -> InputError:
    # In the hub's cache a file is a link, and a new download would only link to its target again.
    target = path.resolve() if path.is_symlink() else "it"
    return InputError(
        f"{path} is damaged or incomplete ({reason}). Delete {target} and download it again; in a "
        "git clone, run `git lfs pull`."
    )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
