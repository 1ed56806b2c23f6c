"""Tensor stores and the measures of difference."""
