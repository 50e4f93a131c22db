"""The invariants of a joint trace, which the tests check after every rewrite."""

from tracesplit.ir.checker import Scope


def check_joint(joint):
    """Checks a joint trace. An overwritten version may be read: lowering copies or rebuilds it."""
    scope = Scope("joint")
    scope.receive(joint.inputs)
    for op in joint.forward:
        scope.run(op)
    scope.read((*joint.outputs, *joint.reserve))
    for form in joint.forms:
        scope.run(form.pack)
        scope.read(form.unpack.reads)
    scope.receive(joint.cotangents)
    for op in joint.backward:
        scope.run(op)
    scope.read(joint.gradient_values)
    return joint
