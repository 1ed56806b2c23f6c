"""Compares two dumps with no model at hand: pairs their tensors, and finds where they first part."""

from graphcheck.dumps.diff.report import diff
from graphcheck.dumps.diff.series import diff_all

__all__ = ["diff", "diff_all"]
