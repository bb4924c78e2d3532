"""Reads a checkpoint's safetensors, torch and JSON config files, and explains what is wrong."""

import errno
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from flowgen.errors import InputError, RunError, is_out_of_memory

if TYPE_CHECKING:
    import torch
    from torch import Tensor


Header = tuple[tuple[int, ...], str]  # a tensor's shape and dtype
FLOATS = ("F32", "F16", "BF16", "torch.float32", "torch.float16", "torch.bfloat16")

M = TypeVar("M", bound=BaseModel)


def find_shards(folder: Path, suffix: str = ".safetensors") -> list[Path]:
    """Return a folder's tensor files. No index is read, since not every checkpoint has one."""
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
    """Named tensors in safetensors or torch files, checked by header and read one at a time.

    `rename` maps a stored name to the one that callers use, or to None to skip the tensor.
    """

    def __init__(self, paths: list[Path], rename: Callable[[str], str | None] = str) -> None:
        self.paths = paths
        self.place = paths[0] if len(paths) == 1 else paths[0].parent
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        self._pickled: dict[str, Tensor] = {}  # mostly on the meta device
        for path in paths:
            pickled = path.suffix in (".pth", ".bin")
            listing = self._list_pickle(path) if pickled else _list_safetensors(path)
            for stored, (shape, dtype) in listing.items():
                if (name := rename(stored)) is None:
                    continue
                if dtype not in FLOATS:
                    raise self._mismatch(f"{stored} is stored as {dtype}")
                if name in self._origins:
                    raise InputError(
                        f"{self._origins[name][0]} and {path.name} both hold the tensor {stored}. "
                        "Keep one copy of the model in the folder."
                    )
                self.shapes[name], self._origins[name] = shape, (path, stored)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if len(self.shapes.get(name, ())) != rank:
            raise self._mismatch(f"it has no tensor {name} of {rank} dimensions")
        return self.shapes[name]

    def check(self, expected: Mapping[str, Iterable[int]]) -> None:
        """Raise unless the files hold exactly these tensors, with these shapes."""
        if missing := [name for name in expected if name not in self.shapes]:
            raise self._mismatch(f"it lacks {_first_and_count(missing)}")
        if extra := [name for name in self.shapes if name not in expected]:
            raise self._mismatch(f"it also has {_first_and_count(extra)}")
        for name, shape in expected.items():
            if self.shapes[name] != tuple(shape):
                raise self._mismatch(f"{name} is {list(self.shapes[name])}, not {list(shape)}")

    def read(self, name: str, dtype: "torch.dtype", device: "torch.device") -> "Tensor":
        """Return a copy of a tensor, so that the file's pages are unmapped after every read."""
        return self._mapped(name).to(device, dtype, copy=True)

    def read_rows(self, name: str, rows: "Tensor") -> "Tensor":
        """Return some rows of a large table without copying all of it."""
        return self._mapped(name)[rows]

    def _mapped(self, name: str) -> "Tensor":
        path, stored = self._origins[name]
        with _reading(path):
            if stored in self._pickled:
                tensor = self._pickled[stored]
                return _map_pickled(path, tensor) if tensor.is_meta else tensor
            with safe_open(path, framework="pt") as file:
                return file.get_tensor(stored)

    def _list_pickle(self, path: Path) -> dict[str, Header]:
        import torch

        # A damaged pickle can raise anything.
        with _reading(path, Exception, "not a complete torch file of plain tensors"):
            tensors = torch.load(path, map_location="meta", weights_only=True)
            # torch computes the offsets by `torch.save`'s layout, which zipping anew changes.
            archive: Any = torch._C.PyTorchFileReader(str(path))
            starts = set(map(archive.get_record_offset, archive.get_all_records()))
            if not starts.issuperset(map(_file_offset, tensors.values())):
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        self._pickled |= tensors
        return {name: (tuple(t.shape), str(t.dtype)) for name, t in tensors.items()}

    def _mismatch(self, reason: str) -> InputError:
        return InputError(
            f"{self.place} does not fit the model: {reason}. Use a complete, unquantised "
            "checkpoint of this model."
        )


def _list_safetensors(path: Path) -> dict[str, Header]:
    with _reading(path), safe_open(path, framework="numpy") as file:
        names = file.keys()
        slices = {name: file.get_slice(name) for name in names}
        return {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}


def _file_offset(meta: "Tensor") -> int:
    """Return the file offset of a tensor that `torch.load` put on the meta device."""
    offset = meta.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def _map_pickled(path: Path, meta: "Tensor") -> "Tensor":
    """Map one tensor of a torch file.

    `torch.load(mmap=True)` maps the whole file. For a text encoder that is 11 GB or more of
    address space, and every page that was read then counts as the process's memory.
    """
    import numpy as np
    import torch

    size = meta.untyped_storage().nbytes()
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", _file_offset(meta), (size,)))
    return data.view(meta.dtype).as_strided(meta.shape, meta.stride(), meta.storage_offset())


@contextmanager
def _reading(
    path: Path, damage: type[Exception] = SafetensorError, reason: str = ""
) -> Iterator[None]:
    """Tell a damaged file, which raises `damage`, from one that the system does not let us read."""
    try:
        yield
    except Exception as error:
        code = getattr(error, "errno", None)
        if is_out_of_memory(error) or code == errno.ENOMEM or "unable to mmap" in str(error):
            raise RunError(
                f"There is not enough memory or address space to map {path} "
                f"({path.stat().st_size / 1e9:.3g} GB), so downloading it again would not help. "
                "Raise the limit that `ulimit -v` shows, or add swap space or a larger paging file."
            ) from error
        if isinstance(error, OSError) and code != errno.EINVAL:  # a bad seek, in a damaged file
            raise InputError(
                f"Cannot read {path}: {error.strerror or error}. Check its permissions and disk."
            ) from error
        if not isinstance(error, damage):
            raise
        # In the hub's cache a file is a link, and a new download would link to its target again.
        target = path.resolve() if path.is_symlink() else "it"
        raise InputError(
            f"{path} is damaged or incomplete ({reason or error}). Delete {target} and download it "
            "again; in a git clone, run `git lfs pull`."
        ) from error


def _first_and_count(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


def required(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the whole checkpoint.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(required(path).read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Correct it or download it again."
        ) from error


def read_config(path: Path, kind: type[M], wanted: str) -> M:
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"{path} is not the config of {wanted}. {key}: {problem['msg']}."
        ) from error
