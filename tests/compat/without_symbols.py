"""Programs that import tracesplit into a torch that lacks symbols. Each needs its own process."""

import importlib.util
import sys
import tempfile
import warnings

import pytest
import torch


def check_calls(symbol, expected):
    """Checks that a call runs as `expected` says, "live" or "plain", and names the symbol."""
    import tracesplit

    runs, x = [], torch.ones(3, requires_grad=True)

    def program(x):
        runs.append(1)
        return x.sin().cos()

    compiled = tracesplit.compile(program, budget="1MiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (grad,) = torch.autograd.grad(compiled(x).sum(), x)
    assert grad.equal(torch.autograd.grad(x.sin().cos().sum(), x)[0])
    (message,) = (str(each.message) for each in caught)
    assert symbol in message
    assert {"live": "runs live", "plain": "budget does not apply"}[expected] in message

    traced = tracesplit.compile(program, budget="1MiB", mode="traced")
    for call in (lambda: traced(x), lambda: tracesplit.split(program, (x,))):
        with pytest.raises(tracesplit.TraceError, match=symbol):
            call()
    assert len(runs) == 2
    with torch.no_grad():
        traced(x)


def check_live_step():
    """Checks that a live call still reruns ops to keep its budget, with eager's gradients."""
    import tracesplit
    from tests.oracles import mlp, rand, same_steps, step_peak

    model, x = mlp(8), rand(512, 64)
    same_steps(model, x, budget="min", modes=("live",))
    eager = step_peak(model, x)
    assert step_peak(tracesplit.compile(model, budget=eager * 3 // 4, mode="live"), x) < eager * 0.8


def import_anew(name, hidden=()):
    """Imports a part of tracesplit with a binder that finds none of the hidden paths.

    Returns each path that was bound, and whether live calls need it.
    """
    for each in [each for each in sys.modules if each.partition(".")[0] == "tracesplit"]:
        del sys.modules[each]
    package = importlib.util.find_spec("tracesplit")
    file = f"{package.submodule_search_locations[0]}/compat/binding.py"
    spec = importlib.util.spec_from_file_location("tracesplit.compat.binding", file)
    binding = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(binding)
    bind, find, paths = binding._bind, binding._find, {}

    def noting(path, *notes):
        paths[path] = paths.get(path, False) or len(notes) == 2
        return bind(path, *notes)

    def find_others(path):
        if path in hidden:
            raise AttributeError(path)
        return find(path)

    binding._bind, binding._find = noting, find_others
    if name != "tracesplit":  # An empty package keeps the rest from being imported.
        sys.modules["tracesplit"] = importlib.util.module_from_spec(package)
    importlib.import_module(name)
    return paths


def hide_each_symbol():
    with tempfile.TemporaryDirectory() as sys.pycache_prefix:
        sys.dont_write_bytecode = False
        paths = import_anew("tracesplit.compat")
        assert len(paths) > 100
        for path, is_for_live in paths.items():
            import_anew("tracesplit.compat", {path})
            compat = sys.modules["tracesplit.compat"]
            assert path in compat.why_no_traces()
            assert not is_for_live or path in compat.why_no_live_calls()
        sys.dont_write_bytecode = True


def hide_all_symbols():
    paths = import_anew("tracesplit.compat")
    import_anew("tracesplit", paths)
    check_calls(sys.modules["tracesplit.compat"].missing_for_live_calls[0], "plain")


def hide_all_that_only_traces_need():
    paths = import_anew("tracesplit.compat")
    hidden = [path for path, is_for_live in paths.items() if not is_for_live]
    import_anew("tracesplit", [path for path in hidden if not any(f"{path}." in p for p in paths)])
    check_calls(hidden[0], "live")
    check_live_step()


def remove(path, expected):
    """Removes a symbol or a module from torch itself."""
    parent, _, name = path.rpartition(".")
    delattr(importlib.import_module(parent), name)
    sys.modules[path] = None
    check_calls(path, expected)
