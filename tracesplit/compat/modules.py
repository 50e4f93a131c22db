"""The private parts of `nn.Module`, TorchScript, process groups and pytrees."""

import types
from typing import Any

import torch

from tracesplit.compat.binding import missing_for_live_calls, needed, needed_to_trace

ScriptModule = needed_to_trace("torch._C.ScriptModule")
_script_members = needed("torch._C._jit_debug_module_iterators")

MODULE_CALL = needed("torch.nn.Module._call_impl.__code__")
CALLS_HOOKS = next(
    (c for c in getattr(MODULE_CALL, "co_consts", ()) if getattr(c, "co_name", "") == "inner"), None
)
"""The code that calls a module's forward hooks."""
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks") if CALLS_HOOKS else ()
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_STATE = (*MODULE_TABLES, "training", "_c")
MODULE_CONTAINERS = frozenset(
    name for name, each in vars(torch.nn.Module()).items() if isinstance(each, dict | set)
)
"""The attributes in which every module keeps its members and its hooks."""
MODULE_WALKS = frozenset({"children", "named_children", "modules", "named_modules", "_modules"})
"""The attributes through which code reaches all of a module's submodules."""
PROCESS_GROUPS = "torch.distributed.distributed_c10d"

_HOOK_TABLES = tuple(
    f"_global_{name}_hooks" for name in ("forward", "forward_pre", "backward", "backward_pre")
)
for _name in _HOOK_TABLES:
    needed_to_trace(f"torch.nn.modules.module.{_name}")
GLOBAL_HOOKS = vars(torch.nn.modules.module), _HOOK_TABLES
"""The globals that hold the hooks for all modules, and their names."""

pytree = types.SimpleNamespace(
    **{
        name: needed(f"torch.utils._pytree.{name}")
        for name in ("tree_leaves", "tree_map", "GetAttrKey", "register_pytree_node")
    }
)
if missing_for_live_calls:  # Another module registers a class during `import tracesplit`.
    pytree.register_pytree_node = lambda *args, **kwargs: None
_PYTREE_NODES = needed("torch.utils._pytree.SUPPORTED_NODES")
_pytree_type = needed("torch.utils._pytree._get_node_type")


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_patchable(module: str) -> bool:
    """Returns whether users replace this torch module's globals. Others keep caches in theirs."""
    parts = ("nn.", "ao.", "distributions", "functional", "backends.mha")
    return module.startswith("torch.") and module.removeprefix("torch.").startswith(parts)


def world() -> tuple[int, int] | None:
    groups = torch.distributed
    return (groups.get_rank(), groups.get_world_size()) if groups.is_initialized() else None


def script_attributes(module: Any) -> tuple[Any, ...]:
    """Returns the attributes that a script module and its submodules keep in C++."""
    pairs = _script_members(module)["named_attributes_r"]
    return tuple(item for _, item in pairs if not isinstance(item, torch.ScriptObject))


def pytree_node(thing: Any) -> Any:
    """Returns the functions that flatten and rebuild one level of the object, if it has any."""
    return _PYTREE_NODES.get(_pytree_type(thing))
