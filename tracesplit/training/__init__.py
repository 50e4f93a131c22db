"""A target and an optimizer -> one whole training step within one budget.

`step.py` runs forward through a dispatcher, whose plan also says when the optimizer runs. Then
`updates.py` runs backward, the clipping and the optimizer in that way. `optimizers.py` steps some
parameters without the others, and `sizes.py` finds out what the optimizer allocates.

Weights, optimizer state and the gradients' norm equal those of the loop by hand, bit for bit.
"""

# ruff: noqa: F401
from tracesplit.training.step import TrainStep, check_arguments, refuse_distributed
