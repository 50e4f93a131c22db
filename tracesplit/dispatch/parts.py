"""Decides which modules of a live call run as traced parts.

Each module that the live call reaches is traced if it can be, and otherwise runs live, so that its
submodules are tried in turn. A refusal or a pinned size knows the modules that were running, which
rules them all out at once, together with every module that is built like one of them.

With `exact=True`, the first step traces the parts but still runs them live. It shows whether the
program does something in backward for which a trace would not give eager's bits.
"""

import contextlib
import dataclasses
import logging
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tracesplit import compat, live
from tracesplit.dispatch.cached_trace import CachedTrace
from tracesplit.dispatch.fallback import LiveReason, Miss
from tracesplit.dispatch.part_accounts import PartAccount
from tracesplit.dispatch.trace_cache import TraceCache
from tracesplit.errors import BudgetError, TraceError, Warner
from tracesplit.options import Budget, Options
from tracesplit.planner import TracedCall
from tracesplit.tracer import Call, global_state

_FEWEST_OPS = 8
"""A module with fewer ops in its two passes takes less time live than its guard would."""
_MOST_MISFITS = 2
_MOST_NAMED = 6
_TOO_SMALL = "It is too small to be worth a trace."
_NO_ROOM = "None of its plans fits the budget."

logger = logging.getLogger("tracesplit")


class Part(TraceCache):
    """The traces of one module, or of several whose guards have proved to be the same."""

    def __init__(self, options: Options, warn: Warner) -> None:
        super().__init__(options, warn)
        self.first_steps: weakref.WeakKeyDictionary[CachedTrace, int] = weakref.WeakKeyDictionary()
        self.misfits: set[int] = set()
        """The steps in which none of its plans has fitted."""

    def traced(self, call: Call, options: Options) -> TracedCall:
        traced = super().traced(call, options)
        program = traced.program
        effects, lineage = program.convention.effects, program.convention.lineage
        backward = program.autograd.backward(traced.cotangents).ops
        is_small = len(program.forward.forward) + len(backward) < _FEWEST_OPS
        if torch.is_grad_enabled() and (is_small or not backward):
            raise TraceError(_TOO_SMALL)
        if effects.updates or effects.flags or lineage.is_divisible:
            raise TraceError("It changes an argument, or its outputs have separate backwards.")
        return traced

    def name_of(self, call: Call) -> str:
        return f"the part {type(call.args[0]).__name__}"

    def accepts(self, call: Call) -> bool:
        return any(not trace.guard.explain(call) for trace in self.traces[:1])

    def run(self, call: Call, account: PartAccount, step: int, may_run: bool) -> Any:
        """Returns the call's result, a `LiveReason`, or a `Miss` if it has only made a trace."""
        misses: list[Miss] = []
        for executor in self.candidates(call, global_state(), account, misses):
            if isinstance(executor, LiveReason):
                return executor
            if may_run:
                result = executor.run(call, account)
            elif isinstance(bound := executor.guard.check(call), int):
                result = Miss()
            else:
                result, account.eager_held = None, executor.usual.at(bound.sizes).eager.held
            if type(result) is not Miss:
                # Equal modules use a trace many times in the step that made it.
                executor.uses = 1 + (self.first_steps.setdefault(executor, step) != step)
                self.promote(executor)
                return result if may_run else Miss()
            misses.append(result)
        return Miss()


class Parts:
    """The parts of one compiled callable."""

    def __init__(self, options: Options, history: live.LiveHistory) -> None:
        shared = Budget("min") if options.has_limit else None
        self.options = Options(exact=options.exact, executor=options.executor, is_part=True)
        self.options = dataclasses.replace(self.options, shared=shared, offload=options.offload)
        self.are_possible = options.mode == "auto" and not (options.save or options.recompute)
        self.history, self.steps = history, 0
        self.structures: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self.by_module: weakref.WeakKeyDictionary[nn.Module, Part] = weakref.WeakKeyDictionary()
        self.by_structure: dict[int, Part] = {}
        self.described: tuple[list[int], str] = [], ""
        """The ids of the latest call's parts, and the sentences that name them."""
        self.live: dict[int, str] = {}
        """The structures that run live, each with the reason if that was found in a part."""

    def structure_of(self, module: nn.Module) -> int:
        """Returns a hash of the classes and the weights' shapes in the module and below it."""
        if (known := self.structures.get(module)) is None:
            self.structures[module] = 0  # A module may contain itself.
            with compat.no_torch_function():
                weights = module.parameters(recurse=False)
                shapes = [() if nn.parameter.is_lazy(w) else w.shape for w in weights]
            children = map(self.structure_of, module.children())
            known = self.structures[module] = hash((type(module), *shapes, *children))
        return known

    def rule_out(self, modules: Iterable[nn.Module], reason: str = "") -> None:
        for module in filter(_is_hashable, modules):
            self.live.setdefault(self.structure_of(module), reason)

    def part_for(self, module: nn.Module, call: Call) -> Part:
        if (part := self.by_module.get(module)) is None:
            part = self.by_structure.get(structure := self.structure_of(module))
            if part is None or not part.accepts(call):
                part = self.by_structure[structure] = Part(self.options, self.history.warn)
            self.by_module[module] = part
        return part


class PartsOfCall:
    """Runs the module calls of one live call."""

    def __init__(self, parts: Parts, reason: LiveReason) -> None:
        self.parts, self.history = parts, parts.history
        self.is_on = parts.are_possible and reason.modules is not None
        self.is_on = self.is_on and not (self.history.has_higher_order or compat.missing_for_traces)
        self.may_run = self.history.has_run_backward or not parts.options.exact
        self.traced: list[nn.Module] = []
        self.occurrences = Counter[int]()
        self.modes = compat.dispatch_mode_count()
        self.hooks, self.has_gradients = compat.saved_tensor_hooks(), torch.is_grad_enabled()
        parts.steps += 1
        parts.rule_out(reason.modules or ())

    def patched(self) -> contextlib.AbstractContextManager[None]:
        if not self.is_on or self.hooks is not None:
            return contextlib.nullcontext()
        return compat.patched(compat.patches_for(module_calls=self.wrap))

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (self.is_on and self.is_candidate(module)):
                return original(module, *args, **kwargs)
            call = Call((module, *args), kwargs, original)
            self.occurrences[id(module)] += 1
            key = id(module), self.occurrences[id(module)]
            account = PartAccount(self.parts.options, self.history, key)
            result = self.as_part(module, call, account)
            if type(result) is LiveReason and result.modules is not None:
                return call.run()
            if type(result) not in (LiveReason, Miss):
                return result
            try:  # The module will be a part in a later step, so its submodules are not tried.
                self.is_on = False
                result = call.run()
                account.note_live_run()
                return result
            finally:
                self.is_on = True

        return call_module

    def is_candidate(self, module: nn.Module) -> bool:
        if not _is_hashable(module) or compat.transforms_active():
            return False
        if torch.is_grad_enabled() != self.has_gradients:
            return False
        if self.parts.structure_of(module) in self.parts.live:
            return False
        if type(module).__module__.startswith("torch.nn.") and not any(module.children()):
            return False
        return live.allows_part(self.modes, self.may_run)

    def as_part(self, module: nn.Module, call: Call, account: PartAccount) -> Any:
        parts = self.parts
        with account.unwatched():
            part = parts.part_for(module, call)
            try:
                result = part.run(call, account, parts.steps, self.may_run)
            except BudgetError:
                if account.has_begun:
                    raise
                if account.is_misfit():
                    part.misfits.add(parts.steps)
                has_given_up = len(part.misfits) >= _MOST_MISFITS
                modules = () if has_given_up or not parts.options.exact else None
                result = LiveReason(_NO_ROOM, is_choice=not has_given_up, modules=modules)
        if type(result) is not LiveReason:
            self.traced.append(module)
        elif result.modules is not None and (result.is_lasting or not result.is_choice):
            logger.info("%s runs live: %s", type(module).__name__, result.text)
            is_news = result.text != _TOO_SMALL
            parts.rule_out((module, *result.modules), result.text if is_news else "")
        return result

    def description(self, call: Call) -> str:
        """Returns the sentences that name the parts, and what keeps other modules live."""
        if not self.traced or self.history.has_higher_order:
            return ""
        traced = dict.fromkeys(self.traced)
        if self.parts.described[0] == (key := [*map(id, traced)]):
            return self.parts.described[1]
        path_of = live.ModulePaths(call.function, call.args, call.kwargs).path_of
        paths = (path_of(each)[0] or type(each).__name__ for each in traced)
        groups: dict[str, list[str]] = {}
        for path in paths:
            groups.setdefault(re.sub(r"\b\d+\b", "*", path), []).append(path)
        names = [name if group[1:] else group[0] for name, group in groups.items()]
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        text = f" These parts of it are traced: {', '.join(names[:_MOST_NAMED])}{more}."
        reasons = list(dict.fromkeys(filter(None, self.parts.live.values())))[:2]
        text += "".join(f" Another module runs live too: {reason}" for reason in reasons)
        self.parts.described = key, text
        return text


def _is_hashable(module: nn.Module) -> bool:
    return type(module).__hash__ is object.__hash__
