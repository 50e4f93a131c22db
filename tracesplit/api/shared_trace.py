"""A cached trace under a shared `Budget`, which takes a plan of its own in each call."""

import copy
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from tracesplit import _torch, pipeline
from tracesplit.api.sized_trace import MOST_SIZES, SizedTrace
from tracesplit.errors import BudgetError, as_original_error, is_out_of_memory
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.options import Options, format_bytes
from tracesplit.planner import Ladder, Pick
from tracesplit.planner.choice import remedy
from tracesplit.planner.shared import Menu, Offer, Visit
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.eviction import forward_that_can_yield
from tracesplit.tracer import LOCK, Call, Cotangents


def within(options: Options, visit: Visit) -> Options:
    """The options with which a call is measured and searched."""
    room = visit.room - visit.extra
    return dataclasses.replace(options, budget="min" if room == math.inf else max(int(room), 1))


class SharedTrace(SizedTrace):
    def __init__(self, ladder: Ladder, call: Call, options: Options, warned: set[Any]) -> None:
        super().__init__(ladder, call, options, warned)
        self.devices = devices_of(self.program.forward.forward)
        self.menus: dict[Any, tuple[Menu, dict[Offer, Pick]]] = {}
        self.chains: dict[Any, Chain] = {}

    def known_chains(self) -> Iterable[Chain]:
        return list(self.chains.values())[-1:]

    def forward_within(self, bound: list[Any], visit: Visit) -> tuple[Chain, Any]:
        """Under "auto", a forward that runs out of memory is undone, for a smaller plan."""
        sources = self.program.convention.arguments.differentiable
        with _torch.no_torch_function():
            rest = visit.expect([bound[each.position] for each in sources])
        while True:
            with LOCK, as_original_error():
                if self.wanted is not None or self.has_unbounded_backward:
                    self.switch(bound, within(self.options, visit))
                chain = self.chain_within(bound, visit, rest)
            try:
                results, visit.give_up = forward_that_can_yield(chain.step, bound)
                return chain, results
            except RuntimeError as error:
                if not (
                    is_out_of_memory(error) and visit.ledger.limit == "auto" and self.may_retry
                ):
                    raise
                visit.ran_out_of_memory()
                if all(offer.peak > visit.room for offer in visit.menu.offers):
                    raise

    def chain_within(self, bound: list[Any], visit: Visit, rest: int | None) -> Chain:
        """It estimates, then measures, and only then searches."""
        values, cotangents = bound[-1], self.cotangents
        if not self.plans[cotangents][1](values):
            cotangents = self.usual
        ladders = self.plans[cotangents][0]
        # A checkpoint around the call runs it twice, and both runs must save the same.
        is_fixed = _torch.saved_tensor_hooks() is not None or visit.is_apart
        for effort in range(3):
            key = cotangents, values, None if is_fixed else rest, visit.extra
            if effort == 2 and not any(
                each.has_tried(values, visit.room) for each in ladders.ladders
            ):
                options = within(self.options, visit)
                ladders.add(pipeline.ladder_for(self.program, cotangents, bound, options))
                self.menus.clear()
            if effort or key not in self.menus:
                self.menus = dict(list(self.menus.items())[1 - MOST_SIZES :])
                self.menus[key] = self.menu(ladders.ladders, bound, visit, key[2], effort > 0)
            menu, picks = self.menus[key]
            offer = visit.take(menu, is_fixed)
            if offer is None and effort and visit.reclaim():
                offer = visit.take(menu, is_fixed)
            if offer is not None:
                break
        else:
            raise _refusal(ladders.ladders[-1], visit)
        if lack := visit.shortfall(menu):
            raise _late_refusal(lack, visit)
        self.listener.room, pick = visit.room - visit.extra, picks[offer]
        chain = self.chains.pop((pick.rung, pick.values), None) or self.chain_of(pick, bound, 0)
        self.chains = dict(list(self.chains.items())[1 - MOST_SIZES :])
        self.chains[pick.rung, pick.values] = chain
        return chain

    def menu(
        self,
        ladders: Iterable[Ladder],
        bound: list[Any],
        visit: Visit,
        rest: int | None,
        measures: bool,
    ) -> tuple[Menu, dict[Offer, Pick]]:
        picks: dict[Offer, Pick] = {}
        for ladder in ladders:
            convolutions = [op for op in ladder.erratic if "convolution" in op.name]
            is_in_doubt = ladder.erratic and (measures or devices_of(convolutions) != (CPU,))
            ceiling = int(min(visit.room, 2**62))
            workspaces = ladder.measure(bound, ceiling) if is_in_doubt else ()
            menu, own = ladder.menu(bound[-1], workspaces, rest, visit.extra)
            picks |= own
        return menu._replace(offers=tuple(picks)), picks

    def general_cotangents(self, wanted: Cotangents) -> Cotangents:
        return super().general_cotangents(wanted) if self.program.symbols.values else wanted


def _refusal(ladder: Ladder, visit: Visit) -> BudgetError:
    """Never the ladder's own error, whose traceback would keep the caller's batch alive."""
    choice, room = ladder.measured[1], max(int(min(visit.room - visit.extra, 2**62)), 0)
    return copy.copy(ladder.refusal) or choice.refusal("peak", room, [choice.smallest])


def _late_refusal(lack: int, visit: Visit) -> BudgetError:
    message = (
        "No plan fits the shared budget: with this call's gradients and outputs, the backward of "
        f"an earlier call would pass it by {format_bytes(lack)} ({lack:,} bytes)."
    )
    return BudgetError(message + remedy("budget"), int(visit.earlier[0].room) + lack, "", "")
