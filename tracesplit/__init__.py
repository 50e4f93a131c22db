"""The fastest forward and backward that fit a memory budget, with eager's gradients."""

from tracesplit.api import compile, last_split, split
from tracesplit.errors import BudgetError, TraceError, TraceSplitError
from tracesplit.report import Report
from tracesplit.report.saved_values import SavedValue
from tracesplit.results import Split
from tracesplit.runtime.manual import Gradients
from tracesplit.verification import Verification, verify

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "Gradients",
    "Report",
    "SavedValue",
    "Split",
    "TraceError",
    "TraceSplitError",
    "Verification",
    "compile",
    "last_split",
    "split",
    "verify",
]
