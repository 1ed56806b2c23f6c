"""Finds the pairs that disagree, and gets the two sides back in step after each."""
