"""Compares two dumps with no model at hand: pairs their tensors, and finds where they first part."""

from graphcheck.dumps.diff.report import diff

__all__ = ["diff"]
