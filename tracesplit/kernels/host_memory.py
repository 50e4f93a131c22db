"""Keeps the process near a budget on the CPU, where glibc holds on to the blocks that torch frees.

A freed block serves only later ones that fit into it, so a step of many sizes can leave the process
at twice its peak. `malloc_trim` gives the free pages back, and touching them again costs time. So
it is called only when the process has grown by more than the budget. Other C libraries have no
such call, and a user who has set when to trim is left alone.
"""

import ctypes
import functools
import math
import os
import platform
from collections.abc import Callable

import psutil

from tracesplit.limits import Limit

_SMALLEST = 16 * 2**20
"""Below this budget, what glibc keeps is negligible beside torch's own code."""
_SLACK, _EXTRA = 1.1, 48 * 2**20
"""The process may grow by this multiple of the budget and these bytes, or each peak would trim."""
_LEAST_GAIN = 1 / 8
"""After a trim, the process must grow by this share of the budget before the next one."""


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    if platform.libc_ver()[0] != "glibc" or "MALLOC_TRIM_THRESHOLD_" in os.environ:
        return None
    return ctypes.CDLL(None).malloc_trim


_process = functools.cache(psutil.Process)


def _resident() -> int:
    return _process(os.getpid()).memory_info().rss


class _Growth:
    """The process's size without a step's tensors, and the size at which the next trim is due."""

    base = budget = ceiling = math.inf
    is_base_stale = False
    """Whether a trim has left the process too large, which means that other data has grown."""


def _allowed() -> float:
    return _Growth.base + _SLACK * _Growth.budget + _EXTRA


def release_host_memory() -> None:
    if trim := _malloc_trim():
        trim(0)
        _Growth.is_base_stale = True


def is_worth_trimming(limit: Limit | None) -> bool:
    if limit is None or limit.nbytes is None:
        return False
    return limit.nbytes + limit.resident >= _SMALLEST


def begin_step(limit: Limit | None) -> None:
    """Lets the process grow by a limit in bytes. Under any other limit, nothing is trimmed."""
    if limit is None or not is_worth_trimming(limit) or not (trim := _malloc_trim()):
        _Growth.ceiling = math.inf
        return
    if _Growth.is_base_stale:
        trim(0)
        _Growth.base, _Growth.is_base_stale = math.inf, False
    _Growth.base, _Growth.budget = min(_Growth.base, _resident()), max(limit.nbytes or 0, _SMALLEST)
    _Growth.ceiling = _allowed()


def trim_if_grown() -> None:
    if _Growth.ceiling < math.inf and _resident() > _Growth.ceiling and (trim := _malloc_trim()):
        trim(0)
        size, allowed = _resident(), _allowed()
        _Growth.is_base_stale |= size > allowed
        _Growth.ceiling = max(allowed, size + _LEAST_GAIN * _Growth.budget)
