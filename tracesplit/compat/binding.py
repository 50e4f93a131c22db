"""Looks up torch's private symbols, so that a missing one cannot break `import tracesplit`.

A symbol that exists is returned as it is, so using it costs nothing extra. A missing one is noted,
and replaced by a placeholder. Each call consults the notes before it runs any of the user's code:
it runs live if only traces need the symbol, and as plain PyTorch if live calls need it too.
"""

import contextlib
import functools
import importlib
import sys
from typing import Any, NoReturn

import torch

missing_for_traces: list[str] = []
missing_for_live_calls: list[str] = []
"""The missing symbols that prevent live calls. These prevent traces too."""


def needed(path: str) -> Any:
    """Returns the symbol at a dotted path, without which a call can only run as plain PyTorch."""
    return _bind(path, missing_for_traces, missing_for_live_calls)


def needed_to_trace(path: str) -> Any:
    """Returns the symbol at a dotted path, which no live call uses."""
    return _bind(path, missing_for_traces)


def optional(*paths: str) -> Any:
    """Returns the first of these symbols that this build of torch has, or None."""
    for path in paths:
        with contextlib.suppress(AttributeError, ImportError):
            return _find(path)
    return None


def why_no_traces() -> str:
    """Returns a sentence that names the missing symbols, or "" if there are none."""
    dynamo_stance_class()
    return _lacks(missing_for_traces) if missing_for_traces else ""


def why_no_live_calls() -> str:
    """Returns a sentence that names the missing symbols, or "" if live calls need none of them."""
    dynamo_stance_class()
    return _lacks(missing_for_live_calls) if missing_for_live_calls else ""


def dynamo_stance_class() -> Any:
    """Binds this symbol only once the program has imported Dynamo, because that takes a second."""
    return _stance_class() if "torch._dynamo.eval_frame" in sys.modules else None


@functools.cache
def _stance_class() -> Any:
    return needed("torch._dynamo.eval_frame.DynamoStance")


def _bind(path: str, *notes: list[str]) -> Any:
    try:
        return _find(path)
    except (AttributeError, ImportError):
        for missing in notes:
            missing.append(path)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_lacks([path]))

    # A class can serve as a base class, in an annotation, in `isinstance` and as a key.
    return type(path, (), {"__new__": refuse})


def _find(path: str) -> Any:
    parent, _, name = path.rpartition(".")
    if parent and hasattr(owner := _find(parent), name):
        return getattr(owner, name)
    return importlib.import_module(path)


def _lacks(paths: list[str]) -> str:
    names = ", ".join(list(dict.fromkeys(paths))[:3])
    return (
        f"torch {torch.__version__} lacks {names}, which tracesplit uses. "
        "Upgrade tracesplit, or install an older torch."
    )
