"""Record a running loop into a log, judge the log, and report."""

from accumlab.tools.checker.findings import KINDS, Finding
from accumlab.tools.checker.report import Report
from accumlab.tools.checker.watching import watch

__all__ = ["KINDS", "Finding", "Report", "watch"]
