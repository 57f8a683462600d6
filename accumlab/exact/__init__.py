"""The big batch's gradient from micro-batches. Needs torch only."""

from accumlab.exact.accumulation import accumulate
from accumlab.exact.coupled import accumulate_coupled
from accumlab.exact.refusals import BatchNormWarning, NotExactError
from accumlab.exact.window import windows

__all__ = ["BatchNormWarning", "NotExactError", "accumulate", "accumulate_coupled", "windows"]
