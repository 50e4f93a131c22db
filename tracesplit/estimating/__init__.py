"""A target, an optimizer and a device's size -> whether a training step would fit, and how.

`stages.py` traces the step without data, and moves the trace to the target device (`devices.py`).
`plans.py` sends it through the planner's own rewrites and prices, with estimated times and
workspace. Nothing asks the machine about the device. `models.py` serves the command line.
"""

# ruff: noqa: F401
from tracesplit.estimating.contexts import Context
from tracesplit.estimating.devices import Target
from tracesplit.estimating.results import Estimate, Row
from tracesplit.estimating.stages import Question, estimated
