"""A cached trace with symbols, which takes a plan of its own at each size."""

import functools
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tracesplit import pipeline
from tracesplit.api.cached_trace import CachedTrace, subset
from tracesplit.api.fallback import LiveOutlook
from tracesplit.errors import RecordingFailed
from tracesplit.ir import Layout
from tracesplit.ir.layouts import strides_like
from tracesplit.ir.resizing import Resizer
from tracesplit.options import Options
from tracesplit.planner import Ladder, Ladders, Pick, Rung
from tracesplit.runtime.chain import Chain
from tracesplit.tracer import LOCK, Call, Cotangents

MOST_SIZES = 32


class Unfit(Exception):
    """Its backwards would have to be planned anew at each size."""


class _Code(NamedTuple):
    """A rung's chains, with formulas for their sizes."""

    plain: Chain
    fused: Chain | None = None
    holds: Callable[[Sequence[int], int], bool] = lambda values, peak: False


class SizedTrace(CachedTrace):
    def __init__(self, ladder: Ladder, call: Call, options: Options, warned: set[Any]) -> None:
        super().__init__(ladder.program, LiveOutlook(*ladder.measured, call), options, warned)
        self.usual = self.cotangents = ladder.cotangents
        self.holds = self.program.symbols.test()
        self.plans = {self.usual: (Ladders(ladder, options), self.holds)}
        """For each kind of backward. One that is recorded later may have further conditions."""
        self.general: dict[Rung, _Code] = {}
        self.recent: dict[tuple[Cotangents, tuple[int, ...]], Chain] = {}

    def known_chains(self) -> Iterable[Chain]:
        return list(self.recent.values())[-1:]

    def chain_for(self, bound: list[Any], granted: int) -> Chain:
        if self.wanted is not None or self.has_unbounded_backward:
            with LOCK:
                self.switch(bound, self.options)
        if (chain := self.recent.get((self.cotangents, bound[-1]))) is None:
            with LOCK:
                chain = self.chain_of(self.pick(bound, granted), bound, granted)
                recent = list(self.recent.items())[1 - MOST_SIZES :]
                self.recent = dict([*recent, ((self.cotangents, bound[-1]), chain)])
        return chain

    def pick(self, bound: list[Any], granted: int) -> Pick:
        values, wanted = bound[-1], self.cotangents
        if wanted != self.usual and not self.plans[wanted][1](values):
            wanted = self.usual
        # Other strides can take more memory than there is. The usual plan then warns in backward.
        for cotangents in dict.fromkeys(
            (wanted, self.usual if subset(wanted) == subset(self.usual) else wanted)
        ):
            ladders = self.plans[cotangents][0]
            if pick := ladders.pick(bound, granted, self.search(cotangents, bound)):
                return pick
        raise ladders.refusal(values, self.program.symbols.sources, self.holds)

    def search(self, cotangents: Cotangents, bound: list[Any]) -> Callable[[], Ladder]:
        return functools.partial(pipeline.ladder_for, self.program, cotangents, bound, self.options)

    def chain_of(self, pick: Pick, bound: list[Any], granted: int) -> Chain:
        if pick.rung not in self.general:
            ladders = [each for plans, _ in self.plans.values() for each in plans.ladders]
            rungs = {rung for ladder in ladders for rung in ladder.rungs}
            self.general = {rung: code for rung, code in self.general.items() if rung in rungs}
            self.general[pick.rung] = self.code_for(pick, bound)
        plain, fused, holds = self.general[pick.rung]
        general = fused if fused and holds(pick.values, pick.peak) else plain
        settle = functools.partial(pipeline.settled, general.step, pick.values, granted)
        step = general.step.at(Resizer(bound[-1]), settle)
        step.held = pick.saved
        step.peak, step.eager_peak, limit = pick.peak, pick.eager_peak, pick.limits["peak"]
        share = limit if isinstance(self.options.budget, Fraction) and isinstance(limit, int) else 0
        return general.at(step, share)

    def code_for(self, pick: Pick, bound: list[Any]) -> _Code:
        plain = Chain(pipeline.lowered(pick.ladder, pick.rung), self.listener)
        if self.options.executor != "inductor":
            return _Code(plain)
        step, holds = pipeline.fused(plain.step, pick, bound)
        return _Code(plain, Chain(step, self.listener), holds)

    def switch(self, bound: list[Any], options: Options) -> None:
        if self.has_unbounded_backward and self.program.symbols.values:
            raise Unfit("backward has create_graph or batched cotangents")
        wanted, self.wanted = self.wanted, None
        if wanted is None:
            return
        cotangents = self.general_cotangents(wanted)
        if cotangents not in self.plans:
            try:
                ladder = pipeline.ladder_for(self.program, cotangents, bound, options)
            except RecordingFailed as failure:
                if not self.program.symbols.values:
                    return
                raise Unfit(f"backward raised {failure.error!r:.200}") from None
            self.plans[cotangents] = Ladders(ladder, self.options), self.program.symbols.test()
        self.cotangents = cotangents

    def general_cotangents(self, wanted: Cotangents) -> Cotangents:
        return tuple(map(_general, wanted, self.program.autograd.natural))


def _general(real: Any, natural: Any) -> Any:
    """The formulas for a cotangent that has come, from those of its output."""

    def unexplained(dim: int) -> int:
        raise Unfit("a cotangent has gaps, or is a subclass")

    if real is None:
        return None
    if not isinstance(real, Layout) or not isinstance(natural, Layout):
        unexplained(0)
    return real._replace(shape=natural.shape, stride=strides_like(real, natural.shape, unexplained))
