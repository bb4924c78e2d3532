"""How a layer calls attention, and which kernel a run uses for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowgen.engine import onednn
from flowgen.engine.trials import Kernel, fastest, timings
from flowgen.errors import InputError

# Takes the queries, keys and values `[B, heads, tokens, head_dim]` of the tokens in a pass and
# returns what the queries attend to. It owns the history, so the layer keeps no state. Without
# queries it only records the keys and values.
Attend = Callable[[Tensor | None, Tensor, Tensor], Tensor | None]
# The same, with the layer's number in front.
AttendAt = Callable[[int, Tensor | None, Tensor, Tensor], Tensor | None]

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
LOSSY = "sage"  # it rounds queries and keys to 8 bits


def _flash3(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    by_token = (part.transpose(1, 2) for part in (queries, keys, values))
    result = import_module("flash_attn_interface").flash_attn_func(*by_token)
    return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)


def _sage(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # Version 1 subtracts the keys' mean in place, and these are a view of the store.
    return import_module("sageattention").sageattn(queries, keys.clone(), values, "HND")


# Kernels from packages that the user may have built: their module, and how to call it.
PACKAGES = {"flash3": ("flash_attn_interface", _flash3), "sage": ("sageattention", _sage)}


class Kernels:
    """`choice` is a kernel, `auto` for the fastest exact one, or `fastest` for any."""

    def __init__(self, choice: str, device: torch.device, dtype: torch.dtype, head_dim: int):
        present = _present(choice, device, dtype, head_dim)
        self._beside_torch = {name: call for name, call in present.items() if name not in BACKENDS}
        self.milliseconds = None  # of a trial, for each kernel that passed it
        if len(present) > 1 or present.keys() & PACKAGES:
            builds = [_installed(PACKAGES[name][0]) for name in present if name in PACKAGES]
            self.milliseconds = timings(present, device, dtype, head_dim, builds)
        usable = dict.fromkeys(present, 0.0) if self.milliseconds is None else self.milliseconds
        if not usable and device.type == "cuda" and choice in ("auto", "fastest"):
            raise InputError(
                f"No fused attention kernel runs {dtype} on this GPU, and without one a chunk's "
                "attention would not fit in memory. Use --dtype float32."
            )
        if choice in ("auto", "fastest"):
            self.name = fastest(usable) or "math"
            # cuDNN builds a plan for each new shape, and nearly every token step has a new one.
            self.varying = fastest({k: t for k, t in usable.items() if k != "cudnn"}) or self.name
        elif choice in usable:
            self.name = self.varying = choice
        else:
            problem = f"cannot run {dtype} heads of {head_dim} on {device}"
            if choice in PACKAGES and choice not in present:
                problem = f"needs the module {PACKAGES[choice][0]}, which is not installed"
            raise InputError(f"engine.attention={choice} {problem}. Leave it at auto.")
        self.attend: Kernel = F.scaled_dot_product_attention

    @property
    def described(self) -> dict[str, object]:
        return {
            "attention": self.name,
            "token_attention": self.varying,
            "attention_trial_ms": self.milliseconds,
        }

    @contextmanager
    def use(self, varying_shape: bool = False) -> Iterator[None]:
        """Sets `attend`. Text attention has a bias, so it takes the first of torch's that can."""
        name = self.varying if varying_shape else self.name
        self.attend = self._beside_torch.get(name, F.scaled_dot_product_attention)
        with sdpa_kernel(_order(name), set_priority=True):
            yield


def _present(
    choice: str, device: torch.device, dtype: torch.dtype, head_dim: int
) -> dict[str, Kernel]:
    sample = torch.empty(1, 2, 256, head_dim, dtype=dtype, device=device)
    # torch's first choice in a process overwrites the order of preference, so it is made here.
    torch._fused_sdp_choice(sample, sample, sample)
    present: dict[str, Kernel] = {}
    for name in ("flash", "cudnn", "efficient"):
        with sdpa_kernel(_order(name), set_priority=True):
            if SDPBackend(torch._fused_sdp_choice(sample, sample, sample)) == BACKENDS[name]:
                present[name] = partial(_with_backend, name)
    wanted = choice == "onednn" or (onednn.LEADS and head_dim >= onednn.LEAST_HEAD)
    if wanted and onednn.takes(sample, sample):
        present["onednn"] = onednn.attention
    present |= {name: call for name, (module, call) in PACKAGES.items() if find_spec(module)}
    allowed = {"auto": present.keys() - {LOSSY}, "fastest": present.keys()}.get(choice, {choice})
    return {name: kernel for name, kernel in present.items() if name in allowed}


def _installed(module: str) -> tuple[str, int] | None:
    """Where and when."""
    spec = find_spec(module)
    return (spec.origin, Path(spec.origin).stat().st_mtime_ns) if spec and spec.origin else None


def _with_backend(name: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with sdpa_kernel(BACKENDS[name]):
        return F.scaled_dot_product_attention(queries, keys, values)


def _order(first: str) -> list[SDPBackend]:
    names = dict.fromkeys((first, "flash", "efficient", "math"))
    return [BACKENDS[name] for name in names if name in BACKENDS]
