"""A torch that lacks a private symbol costs a trace or the budget, and never breaks a program."""

import ast
import pathlib
import subprocess
import sys

import pytest
import torch

from tracesplit import compat

pytestmark = pytest.mark.only_on("cpu")

ROOT = pathlib.Path(__file__).parents[2]


def in_a_new_process(call):
    code = f"from tests.compat.without_symbols import *; {call}"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_this_torch_has_every_symbol():
    assert not compat.why_no_traces()


def test_a_symbol_is_bound_without_a_wrapper():
    assert compat.no_torch_function is torch._C.DisableTorchFunction
    assert compat.dispatch_mode_count is torch._C._len_torch_dispatch_stack


@pytest.mark.slow
def test_any_one_symbol_may_be_missing_and_is_named():
    in_a_new_process("hide_each_symbol()")


@pytest.mark.slow
def test_a_call_runs_plain_without_any_private_symbol():
    in_a_new_process("hide_all_symbols()")


@pytest.mark.slow
def test_a_live_call_keeps_its_budget_without_the_symbols_that_only_traces_need():
    in_a_new_process("hide_all_that_only_traces_need()")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("torch._functionalize_unsafe_set", "live"),
        ("torch._C._storage_Use_Count", "plain"),
        ("torch._functorch.pyfunctorch", "plain"),
        ("torch._dynamo.eval_frame.DynamoStance", "plain"),
    ],
)
def test_a_call_runs_live_or_plain_after_a_symbol_is_removed_from_torch(path, expected):
    in_a_new_process(f"remove({path!r}, {expected!r})")


def private_paths(node):
    """Yields the dotted paths into torch that have a private part, except in code for mypy."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
    if isinstance(node, ast.Import | ast.ImportFrom):
        parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        paths = [parent + alias.name for alias in node.names]
    for path in paths:
        is_private = any(part[:1] == "_" and part[-2:] != "__" for part in path.split("."))
        if is_private and path.startswith("torch.") and not path.startswith("torch.ops."):
            yield path
    for child in ast.iter_child_nodes(node):
        yield from private_paths(child)


def test_no_private_symbol_bypasses_the_binder():
    files = set((ROOT / "tracesplit").rglob("*.py")) - {ROOT / "tracesplit/compat/compilers.py"}
    found = {(f.name, path) for f in files for path in private_paths(ast.parse(f.read_text()))}
    assert found == {("transforms.py", "torch.autograd.forward_ad._current_level")}
