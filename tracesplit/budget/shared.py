"""A `Budget` on one device: the calls that await their backward, and the room that is left.

A call's *room* is the most that it may take at its peak, given what earlier calls hold. Its
*target* is at most that, and is what it should take: "auto" keeps a reserve, and a share is granted
for the largest step so far but aims at the current one.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from tracesplit.budget.profiles import (
    BackwardOrder,
    CallProfile,
    PlanOptions,
    StepProfile,
)
from tracesplit.budget.records import CallKeys, CallRecord
from tracesplit.kernels.availability import Reserve, available_bytes
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.host_memory import begin_step, release_host_memory
from tracesplit.limits import Limit

_MOST_PROFILES = 8
_STEPS_REMEMBERED = 40
"""A profile is forgotten once this many steps have gone by without its sequence of calls."""


class SharedBudget:
    def __init__(self, limit: Limit | None, devices: Sequence[torch.device]) -> None:
        """`limit` is None under "auto", where the free memory of the devices is the limit."""
        self.limit, self.devices = limit and dataclasses.replace(limit), devices
        self.open: list[CallRecord] = []
        """The calls whose forward has run and whose backward has not ended, oldest first."""
        self.gradients: dict[int, int] = {}
        """The bytes of the gradients that this step's backwards have left, by their leaf's id."""
        self.profiles: dict[CallKeys, StepProfile] = {}
        self.recent: deque[CallKeys] = deque(maxlen=_STEPS_REMEMBERED)
        self.target = 0.0
        """What a share should come to in this step, or 0 if that is not known."""
        self.guess = 0.0
        """The share comes to these bytes if every call has grown as much as the step's first one.
        It can raise a call's room, which prevents refusals, but never raises its target."""
        self.reserve, self.lost = Reserve(), 0.0
        """Under "auto", targets are lowered by `lost` bytes after forwards ran out of memory."""
        self.was_refused = False
        """After a refusal, calls take small plans until a step has come to its backward."""
        self.is_tight = False
        """Whether the latest call would have been faster with more room."""

    @property
    def most(self) -> float:
        """What a share allows in this step."""
        return max(self.limit.largest if self.limit else 0, self.guess)

    def admit(
        self, caller: Hashable, arguments: Sequence[Tensor], sharded: Sequence[Tensor] = ()
    ) -> CallRecord:
        """Starts a call. `sharded` are its weights, if FSDP2 gathers them for it."""
        for each in self.open:
            each.await_end()
            each.count_gathered_weights()
        self.settle()
        if not self.open:
            self.gradients.clear()
            self.target = self.guess = 0.0
        record = CallRecord(self, caller, arguments, sharded)
        if not self.open and not record.is_rerun and CPU in self.devices:
            begin_step(self.limit or Limit(int(record.target)))
        return record

    def settle(self, running: CallRecord | None = None) -> None:
        """Books the gradients of backwards, and gives later calls the room of finished ones.

        The outputs of a finished call may live on. A live call with a retained graph drops
        what its backward has rebuilt, unless it is the one that is `running`.
        """
        for each in self.open:
            if each.has_failed or (each.is_live and each.is_retained and each is not running):
                self.take_back(each)
        calls, self.open, freed = self.open, [], 0
        for each in calls:
            each.widen(freed)
            if each.has_begun:
                freed -= sum(
                    each.new_gradients[k] for k in each.new_gradients - self.gradients.keys()
                )
                self.gradients |= each.new_gradients
            if each.is_open:
                self.open.append(each)
            else:
                freed += max(each.plan.held + each.waiting - each.options.outputs, 0)

    def later(self, call: CallRecord) -> list[CallRecord]:
        return self.open[self.open.index(call) + 1 :] if call in self.open else []

    def rebook(self, call: CallRecord, freed: int) -> None:
        """Notes that a call holds `freed` bytes less, which go to the calls after it."""
        call.plan = call.plan._replace(held=call.plan.held - freed)
        call.given_up += freed
        for each in self.later(call):
            each.widen(freed)

    def take_back(self, call: CallRecord) -> int:
        """Makes a call free what it can compute again, and returns the bytes."""
        freed = min(call.give_up(), call.plan.held)
        self.rebook(call, freed)
        return freed

    def room_and_target(self, keys: CallKeys, taken: int, waiting: int) -> tuple[float, float]:
        """Returns a call's room and its target.

        The step already holds `taken` bytes, and earlier calls will get `waiting` bytes of
        cotangents. Under a share the target is 0 until `follow_sizes` sets it.
        """
        if self.limit is None:
            if self.is_tight and not self.open and CPU in self.devices:
                release_host_memory()
            free = min(map(available_bytes, self.devices)) - waiting
            reserve = self.reserve.share(self.devices[0], is_new_step=not self.open)
            return free, free * (1 - reserve) - self.lost
        if self.limit.nbytes is not None:
            return (self.limit.nbytes - taken - waiting,) * 2
        is_known = self.limit.largest and (self.target or self.profile_for(keys))
        return self.most - taken - waiting if is_known else math.inf, 0

    def profile_for(self, keys: CallKeys) -> StepProfile | None:
        """Returns the largest profile that begins with these calls, for all their backwards."""
        known = [each for own, each in self.profiles.items() if own[: len(keys)] == keys]
        largest = max(known, key=lambda each: each.eager_peak, default=None)
        return largest and largest.allowing(max(each.order for each in known))

    def follow_sizes(
        self, call: CallRecord, options: PlanOptions, profile: StepProfile | None
    ) -> None:
        """A share follows the first call's size, and rises if a later call is larger than that."""
        if (limit := self.limit) is None or limit.share is None:
            return
        before = self.most
        if profile is not None:
            limit.admit(profile.eager_peak)
            if not call.earlier:
                usual = limit.at(profile.eager_peak).target
                self.guess = usual * profile.scale(0, options)
                self.target = min(self.guess, usual)
        if profile is not None or self.target:
            so_far = (*(each.as_profile() for each in call.earlier), CallProfile(options))
            limit.admit(eager := self.eager_peak(so_far))
            self.target = max(self.target, limit.at(eager).target)
        for each in call.earlier:
            each.room += self.most - before
        if self.target:
            used = call.taken + sum(each.waiting for each in call.earlier)
            call.room, call.target = self.most - used, self.target - used

    def eager_peak(self, calls: tuple[CallProfile, ...]) -> int:
        return StepProfile(calls).eager_peak + sum(self.gradients.values())

    def backward_begins(self, call: CallRecord) -> int:
        """Makes room for a call's backward, and returns the bytes by which it may still not fit."""
        self.settle(call)
        is_repeated = call.has_begun
        call.begin()
        if call not in self.open:
            return 0
        for each in self.open[: self.open.index(call)]:
            each.is_overtaken = True
        if not self.open[-1].step_keys:
            self.update_profile()
        self.note_backward_order(call)
        if call.is_live:  # It asks for more room when an op needs it.
            call.set_backward_room(self.backward_room(call))
            return 0
        need = call.plan.peak + (call.gradients if is_repeated else 0)
        if call.given_up:  # Its forward runs again, beside what it has kept.
            need += call.plan.held
            self.rebook(call, -call.given_up)
        need += call.plan.held if call.is_retained else 0
        if (lack := need - self.backward_room(call)) > 0:
            lack -= call.reclaim(lack)
        return math.ceil(max(lack, 0))

    def backward_room(self, call: CallRecord) -> float:
        """Returns the most that a call may take in a backward that begins now."""
        room, made = call.room - call.left, self.gradients if call.is_overtaken else {}
        for each in self.later(call):
            if each.is_retained or not each.has_begun:
                room -= max(each.plan.held - each.options.outputs, 0)
            if not each.has_begun:  # Its gradients are in `call.left`, but do not exist yet.
                existing = sum(n for leaf, n in each.new_gradients.items() if leaf in made)
                room += max(each.gradients_before.get(id(call), 0) - existing, 0)
        return room

    def update_profile(self) -> None:
        """Remembers the open calls, at the first backward after the last of them was made."""
        keys, calls = tuple(e.key for e in self.open), tuple(e.as_profile() for e in self.open)
        for each in self.open:
            each.step_keys = keys
            if self.limit and self.target:  # Only now are the sizes of all calls known.
                each.target = each.room - self.most + self.limit.at(self.eager_peak(calls)).target
        known = self.profiles.pop(keys, None)
        self.profiles[keys] = known.merged(calls) if known else StepProfile(calls)
        self.recent.append(keys)
        self.was_refused = False
        wanted = [item for item in self.profiles.items() if item[0] in self.recent]
        self.profiles = dict(wanted[-_MOST_PROFILES:])

    def correct_eager_peak(self, call: CallRecord, peak: int) -> None:
        """A live call knows eager's peak only after its backward, and gave an estimate before."""
        if known := self.profiles.get(call.step_keys):
            options = call.options._replace(eager=call.options.eager._replace(peak=peak))
            calls = (
                e._replace(options=options) if e.options is call.options else e for e in known.calls
            )
            self.profiles[call.step_keys] = StepProfile(tuple(calls), known.order)

    def note_backward_order(self, call: CallRecord) -> None:
        """Makes later steps plan for a backward that comes early, or retains a traced graph."""
        order = BackwardOrder.REVERSED
        if any(each.is_retained and not each.is_live for each in self.open):
            order = BackwardOrder.RETAINED
        elif not all(each.has_begun for each in self.later(call)):
            order = BackwardOrder.ANY
        if known := self.profiles.get(call.step_keys):
            self.profiles[call.step_keys] = known.allowing(order)
