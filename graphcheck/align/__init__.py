"""Alignment by value: record the reference run, replay it beside the candidate, and name each fault once."""
