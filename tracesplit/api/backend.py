"""`torch.compile(model, backend="tracesplit")`. Dynamo finds it through an entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tracesplit import compat
from tracesplit.api.callables import compile_target

_FOR_WHOLE_CALLS = ("outputs", "save", "recompute")


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Only a `Budget` or "auto" limits the graphs together."""
    for name in _FOR_WHOLE_CALLS:
        if name in (options or ()):
            raise ValueError(
                f"{name} names parts of the whole call, which Dynamo's graphs do not keep. "
                "Use tracesplit.compile for it."
            )
    return compile_target(compat.generated_forward(graph), dict(options or {}))
