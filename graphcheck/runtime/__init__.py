"""Execution providers, each in a process of its own."""
