"""The values that a traced plan holds for backward, each with the reason why."""

from dataclasses import dataclass

import torch

from tracesplit import costs
from tracesplit.ir import Op, Value, dataflow
from tracesplit.kernels import devices_of, size_on
from tracesplit.planner.choice import Choice
from tracesplit.reconstructor import Saved
from tracesplit.report.wording import short_op
from tracesplit.rewrites.chunking import scaled


@dataclass(frozen=True)
class SavedValue:
    """One storage that the call allocates and holds for backward."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    op: str
    module: str
    source: str
    reason: str
    host_bytes: int = 0
    """The bytes that an offloaded value takes on the host. Its `nbytes` is then 0."""


def saved_values(choice: Choice, spec: Saved) -> tuple[SavedValue, ...]:
    plan, priced = choice.chosen
    joint, devices = priced.joint, devices_of(priced.joint.ops)
    producer = dataflow.producers(joint.forward)
    unpacked = {form.packed: form.value for form in joint.forms}
    on_host = {form.packed: form.value for form in joint.forms if form.is_on_host}
    order, boundary = plan.schedule
    readers = dataflow.readers(priced.ops[index] for index in order[boundary:])
    direct = dataflow.readers(joint.backward)

    def reason(value: Value, op: Op) -> str:
        if value in on_host:
            pinned = (
                f"cannot be rerun: {op.pinned}" if op.pinned else "cheaper copied than recomputed"
            )
            return f"offloaded to the host; {pinned}"
        if value in unpacked:
            ratio = unpacked[value].nbytes / value.nbytes
            return f"packed without loss, {ratio:.0f} times smaller"
        if value not in readers:
            return "kept in case backward starts from other outputs"
        if value in direct:
            use = f"read by {short_op(direct[value][0].name)}"
        else:
            use = f"needed to rerun {short_op(readers[value][0].name)}"
        if value in direct and direct[value][0].target is scaled:
            return "a gradient that was made with the loss, and waits for the cotangent"
        if op.pinned:
            return f"{use}; cannot be rerun: {op.pinned}"
        if costs.overridden(op, choice.options.save, ()):
            return f"{use}; named by save="
        if value in joint.outputs:
            return f"{use}; free, as it is an output"
        return f"{use}; cheaper kept than recomputed"

    values = []
    for name, value in spec.activations.items():
        op = producer[unpacked.get(value, value)]
        shape, _, dtype, *_ = on_host.get(value, value).layout
        fields = name, shape, dtype, size_on(value, devices), op.name, *op.origin[:2]
        values.append(SavedValue(*fields, reason(value, op), value.nbytes * (value in on_host)))
    return tuple(values)
