"""An accelerator made of host memory, with the devices "standin:0" and "standin:1".

It follows CUDA where that shows above the kernels: in its allocator, autocast, the choice of
attention's kernel, generators, streams and autograd threads. Its kernels finish before they return,
so it only counts the times that the host would wait. Loading it changes the whole process, so its
tests run in a process of their own.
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

from tests.standin import attention

NAME = "standin"
SOURCE = pathlib.Path(__file__).with_name("standin.cpp")
BUILD = SOURCE.parents[2] / "build" / "standin"


def built():
    """The shared library, compiled for this torch if that has not been done."""
    sources = b"".join(path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h"))))
    digest = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()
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
    attention.register(library)
    # The registrations last as long as the library does, and tests empty this function's cache.
    torch.get_device_module(NAME).library = library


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
        get_per_process_memory_fraction=lambda device: torch.ops.standin.fraction(device.index),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def _dropout(x, p, train):
    """As CUDA's, it takes no generator, and returns a mask of booleans."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask


@contextlib.contextmanager
def capacity(free_bytes, index=0):
    """Leaves the device only this many bytes beyond what is reserved now."""
    total = torch.accelerator.get_memory_info(index)[1]
    torch.ops.standin.set_capacity(index, torch.accelerator.memory_reserved(index) + free_bytes)
    try:
        yield
    finally:
        torch.ops.standin.set_capacity(index, total)


@contextlib.contextmanager
def caching(is_expandable, scale=1):
    """Turns on the cache of blocks, with its sizes divided by `scale`.

    It is off otherwise, so that a test can leave a device exactly as many bytes as it means to.
    """
    torch.ops.standin.set_cache(is_expandable, scale)
    try:
        yield
    finally:
        torch.ops.standin.set_cache(False, 0)


@contextlib.contextmanager
def first_attention_prefers_cudnn():
    """On an H100, a process's first attention reorders the priorities of the kernels."""
    order = torch._C._get_sdp_priority_order()
    torch.ops.standin.prefer_cudnn(True)
    try:
        yield
    finally:
        torch.ops.standin.prefer_cudnn(False)
        torch._C._set_sdp_priority_order(order)


def waits_of(function):
    before = torch.ops.standin.waits()
    function()
    return torch.ops.standin.waits() - before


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
