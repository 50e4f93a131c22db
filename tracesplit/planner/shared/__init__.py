"""One limit for several calls, from the first forward to the last backward.

Each call has a *menu* of plans. The *ledger* knows what the calls that still await their backward
hold, and so how much room the next one has. A *forecast*, made from earlier steps with the same
order of calls, says how much of that room to leave to the calls that follow.
"""

from tracesplit.planner.shared.forecasts import Menu, Offer
from tracesplit.planner.shared.ledger import Ledger, Visit

__all__ = ["Ledger", "Menu", "Offer", "Visit"]
