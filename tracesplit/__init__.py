"""The fastest forward and backward that fit a memory budget, with eager's gradients."""

from tracesplit.api import pickles as _pickles
from tracesplit.api.callables import _load_compiled as _load_compiled
from tracesplit.api.estimates import estimate
from tracesplit.api.functions import compile, last_split, split, train_step
from tracesplit.api.results import FrontierPlan as FrontierPlan
from tracesplit.api.results import Split
from tracesplit.api.verification import Verification, verify
from tracesplit.errors import BudgetError, TraceError, TraceSplitError
from tracesplit.estimating import Estimate
from tracesplit.estimating import Row as Row
from tracesplit.options import Budget
from tracesplit.report import Report
from tracesplit.report.saved_values import SavedValue
from tracesplit.runtime.manual import Gradients

__version__ = "0.1.0"

_pickles.keep_old_paths()
_pickles.use_package_name(_load_compiled, Budget, BudgetError, TraceError, TraceSplitError)
_pickles.use_package_name(Estimate, Row, FrontierPlan, Gradients, Report, SavedValue, Verification)

__all__ = [
    "Budget",
    "BudgetError",
    "Estimate",
    "Gradients",
    "Report",
    "SavedValue",
    "Split",
    "TraceError",
    "TraceSplitError",
    "Verification",
    "compile",
    "estimate",
    "last_split",
    "split",
    "train_step",
    "verify",
]
