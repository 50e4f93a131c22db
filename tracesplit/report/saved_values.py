"""What a plan holds for backward, and why."""

from dataclasses import dataclass

import torch

from tracesplit import costs
from tracesplit.choice import Choice
from tracesplit.costs.model import size_on
from tracesplit.ir import Op, Value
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


def saved_values(choice: Choice, spec: Saved) -> tuple[SavedValue, ...]:
    plan, model = choice.chosen
    joint, device = model.joint, costs.device_of(model.joint)
    producer = {value: i for i, op in enumerate(joint.forward) for value in op.defines}
    unpacked = {form.packed: form.value for form in joint.forms}
    reader: dict[Value, int] = {}
    for index in reversed(plan.schedule.order[plan.schedule.boundary :]):
        reader.update(dict.fromkeys(model.ops[index].reads, index))
    direct = {value: op for op in reversed(joint.backward) for value in op.reads}

    def reason(value: Value, op: Op) -> str:
        if value in unpacked:
            ratio = unpacked[value].nbytes / value.nbytes
            return f"packed without loss, {ratio:.0f} times smaller"
        if value not in reader:
            return "kept in case backward starts from other outputs"
        if value in direct:
            use = f"read by {short_op(direct[value].name)}"
        else:
            use = f"needed to rerun {short_op(model.ops[reader[value]].name)}"
        if value in direct and direct[value].target is scaled:
            return "a gradient that was made with the loss, and waits for the cotangent"
        if op.pinned:
            return f"{use}; cannot be rerun: {op.pinned}"
        if costs.overridden(op, choice.options.save, ()):
            return f"{use}; named by save="
        if value in joint.outputs:
            return f"{use}; free, as it is an output"
        return f"{use}; cheaper kept than recomputed"

    found = []
    for name, value in spec.activations.items():
        op = joint.forward[producer[unpacked.get(value, value)]]
        shape, dtype = value.layout.shape, value.layout.dtype
        nbytes = size_on(value, device)
        found.append(
            SavedValue(name, shape, dtype, nbytes, op.name, *op.origin[:2], reason(value, op))
        )
    return tuple(found)
