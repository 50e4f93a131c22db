"""Traced call and limits -> plans, for a whole step or for a backward alone.

The planner decides which rewrites apply, and what is measured when. The limits select among plans,
and a larger limit never selects a plan that is predicted to be slower.
"""

# ruff: noqa: F401
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.general_plans import GeneralPlan, SearchResult, SizedPlan
from tracesplit.planner.plan_set import PlansAtSizes, PlanSet
from tracesplit.planner.scope import planning
from tracesplit.planner.slices import shrunk
from tracesplit.planner.steps import StepPlanner, TracedCall
