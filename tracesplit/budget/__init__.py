"""A compiled callable's limits -> an account for each call, which chooses among the call's plans.

A plain limit bounds each call alone, and `accounts.py` is all that it needs. A `Budget` bounds
several calls together, from the first forward of a step to its last backward. For that,
`shared.py` tracks the calls that await their backward, and so the room for the next one, and
`profiles.py` uses earlier steps to say how much of that room to leave to the calls that follow.
"""

# ruff: noqa: F401
from tracesplit.budget.accounts import Account, OwnBudget
from tracesplit.budget.members import Member, alone
from tracesplit.budget.profiles import PlanCost, PlanOptions
from tracesplit.budget.records import CallRecord
from tracesplit.errors import Warner
from tracesplit.options import Options


def for_options(options: Options, warn: Warner) -> OwnBudget | Member:
    return OwnBudget(options, warn) if options.shared is None else Member(options)
