"""A simulated `cuda:0` that computes real numbers on the CPU, for a machine without a GPU.

It refuses what CUDA refuses: tensors on mixed devices, `.numpy()`, and a generator of another
device. It finds races between streams, and notes each time that the host would wait for the GPU.
It knows nothing of real kernels, their rounding, their memory or their speed, and torch.compile
cannot run under it. It works on Linux only.

`install` cannot be undone, so the simulated device needs a process of its own.
"""

import ctypes
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._triton import has_triton

from flowgen.engine import rates
from flowgen.optim import fusion
from tests.cuda_sim import streams, tensors
from tests.cuda_sim.findings import take_findings

__all__ = ["install", "take_findings"]

MEMORY = 80 * 10**9


def install():
    # Its answer is cached. Asked later, it would query the simulated card for Triton's sake.
    has_triton()
    fusion.has_triton = lambda device: False  # Triton's kernels need a real card
    # A CPU build has no device guard for CUDA, in slot 1, so it gets the CPU's, which does nothing.
    c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    # That guard would resolve a bare "cuda" to the CPU, so these two are given its index first.
    torch.Tensor.to, torch.tensor = _with_index(torch.Tensor.to), _with_index(torch.tensor)
    torch._C._set_only_lift_cpu_tensors(True)  # so torch.tensor(device=) goes by way of the CPU
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` cannot wrap
    torch.Generator = tensors.Generator
    torch.Tensor.pin_memory = lambda self, *_: streams.pin(self.clone())
    vars(torch.cuda).update(_cuda_module())
    tensors.Mode().__enter__()
    run = threading.Thread.run

    def run_with_the_device(thread):  # torch keeps its modes for each thread
        with tensors.Mode():
            run(thread)

    threading.Thread.run = run_with_the_device
    rates.SIDES["cuda"] = 256


def _with_index(function):
    def indexed(value):
        bare = isinstance(value, str | torch.device) and str(value) == "cuda"
        return streams.GPU if bare else value

    def call(*args, **kwargs):
        return function(*map(indexed, args), **{name: indexed(v) for name, v in kwargs.items()})

    return call


def _cuda_module():
    """Return what takes the place of torch.cuda's own functions."""
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: streams.pinned.update({address: size}) or 0,
        cudaHostUnregister=streams.pinned.pop,
    )
    answers = {
        "_lazy_init": None,
        "init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated",
        "get_device_capability": (9, 0),
        "cudart": runtime,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "synchronize": streams.synchronize,
        "device": lambda device: nullcontext(),
    }
