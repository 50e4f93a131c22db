"""Program, cotangents and limits -> the plan to run, for a whole step or for a backward alone.

It decides which rewrites apply and what is measured when. The limits select among plans, and a
larger limit never selects one that is predicted to be slower.
"""

from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.climbing import Ladders
from tracesplit.planner.confirming import Planner, confirmed
from tracesplit.planner.ladder import Ladder, Pick, Rung
from tracesplit.planner.resuming import BackwardPlanner, FinishedForward
from tracesplit.planner.slices import shrunk
from tracesplit.planner.steps import StepPlanner

__all__ = [
    "BackwardPlanner",
    "Candidate",
    "Choice",
    "FinishedForward",
    "Ladder",
    "Ladders",
    "Pick",
    "Planner",
    "Rung",
    "StepPlanner",
    "confirmed",
    "shrunk",
]
