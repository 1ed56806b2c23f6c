"""Turns pairs that disagree into findings: which modules, which op and which line."""

from graphcheck.align.blame.culprits import (
    MOST_MODULES,
    Cause,
    busy_steps,
    cause_of,
    code_at,
    finding_at,
    folded_into,
    known_shape,
    likeliest_first,
    located,
    modules_of,
    moved_to,
    nodes_of,
    picture_of,
    unflattened,
)

__all__ = [
    "MOST_MODULES",
    "Cause",
    "busy_steps",
    "cause_of",
    "code_at",
    "finding_at",
    "folded_into",
    "known_shape",
    "likeliest_first",
    "located",
    "modules_of",
    "moved_to",
    "nodes_of",
    "picture_of",
    "unflattened",
]
