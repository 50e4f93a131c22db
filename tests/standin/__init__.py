"""An accelerator made of host memory, with the devices "standin:0" and "standin:1".

It has a counting allocator with blocks of 512 bytes, generators, streams and autograd threads of
its own. It has no asynchrony, no cache of freed blocks, and no choice of attention kernel. Loading
it changes the whole process, so its tests run in a process of their own.
"""

import contextlib
import functools
import hashlib
import os
import pathlib
import subprocess
import types
import warnings

import torch

NAME = "standin"
SOURCE = pathlib.Path(__file__).with_name("standin.cpp")
BUILD = SOURCE.parents[2] / "build" / "standin"


def built():
    """The shared library, compiled for this torch if that has not been done."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    library = BUILD / f"{digest[:16]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        home, partial = torch.__path__[0], library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{home}/include"]
        links = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, SOURCE, *links, "-o", partial], check=True)
        partial.replace(library)
    return library


@functools.cache
def load():
    torch.ops.load_library(built())
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    # oneDNN allocates through raw pointers, which the counting allocator cannot give.
    torch.backends.mkldnn.enabled = False
    library = torch.library.Library("aten", "IMPL")
    library.impl("native_dropout", _dropout, "PrivateUse1")
    casts = torch.library.Library("_", "IMPL")
    casts.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    return library, casts  # The registrations last as long as these do.


def _device_module():
    module = types.ModuleType(f"torch.{NAME}")
    generators = tuple(map(torch.ops.standin.default_generator, range(2)))

    def generator_of(device):
        return generators[device if isinstance(device, int) else torch.device(device).index or 0]

    vars(module).update(
        default_generators=generators,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        _initialized=True,
        device_count=lambda: len(generators),
        current_device=torch.accelerator.current_device_index,
        device=lambda device: torch.accelerator.device_index(generator_of(device).device.index),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=0: generator_of(device).get_state(),
        set_rng_state=lambda state, device=0: generator_of(device).set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def _dropout(x, p, train):
    """As CUDA's, it takes no generator, and returns a mask of booleans."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask


def _autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in tensors))


@contextlib.contextmanager
def capacity(free_bytes, index=0):
    """Leaves the device only this many bytes beyond what is allocated now."""
    total = torch.accelerator.get_memory_info(index)[1]
    torch.ops.standin.set_capacity(index, torch.accelerator.memory_allocated(index) + free_bytes)
    try:
        yield
    finally:
        torch.ops.standin.set_capacity(index, total)


@contextlib.contextmanager
def blas_workspace(nbytes):
    """Each thread takes this much at its next matmul, and keeps it, as with cuBLAS."""
    torch.ops.standin.reset_blas(nbytes)
    try:
        yield
    finally:
        torch.ops.standin.reset_blas(0)


@contextlib.contextmanager
def kernels(**implementations):
    """Gives ATen ops other kernels on the stand-in, to mimic those of a real device."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About overriding.
            for name, implementation in implementations.items():
                library.impl(name, implementation, "PrivateUse1")
        yield
