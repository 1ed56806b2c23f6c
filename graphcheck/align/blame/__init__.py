"""Turns pairs that disagree into findings: which modules, which op and which line.

The idea: both sides entered a failing row's span with the same tensors, and left it with different ones. So
the fault is one of the span's few steps, or something that the candidate does to an operand on its way there.
Blame orders those suspects by how likely each is, and names the modules and the line of the first.

The invariant: blame only reads the alignment that it is given. It adopts no pair there and drops none, so it
decides where a fault is said to be, and never which rows agree. Another precision is tried on a fresh
alignment. What blame returns is a `Cause`, which is frozen: a module that knows better returns another one.

The usual way from a row to a cause, whose names this package exports:

    culprits        describes a failing row, from the pieces below
    span_steps      orders the steps of a span, the likeliest first
    side_results    tells a wrong norm from the product that its weights were folded into
    tables          tells a wrong table from the layer that reads its rows
    extra_nodes     finds the module in which the candidate does something that the reference does not
    counterparts    says which module of a port stands for which of the model
    findings        fills in a finding's modules, source line and nodes
    shapes          shows a tensor in the shape that the user knows
    cause           the type that holds a finding and its evidence

The cases in which the failing row is not the whole story, or no row fails:

    repeats         several rows show one fault
    wholesale       every layer fails, by another precision or another checkpoint
    supplied        the user's `to_onnx_inputs` is wrong, and not the file
    processing      the file holds the model and more, such as a softmax or NMS
    approximations  the converter approximated an op on purpose
    frozen_calls    the export froze a branch or a loop that decides which modules run
    frozen_branches the export kept one way of an `if` inside a module
    frozen_numbers  the export froze a Python number, which does its harm later
    hidden          an output is wrong or missing, although every layer agrees
"""

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.culprits import cause_of
from graphcheck.align.blame.findings import (
    MOST_MODULES,
    finding_at,
    modules_of,
    moved_to,
    nodes_of,
    with_nodes_and_worst,
)
from graphcheck.align.blame.shapes import known_shape, picture_of, unflattened
from graphcheck.align.blame.span_steps import busy_steps, folded_into, likeliest_first

__all__ = [
    "MOST_MODULES",
    "Cause",
    "busy_steps",
    "cause_of",
    "finding_at",
    "folded_into",
    "known_shape",
    "likeliest_first",
    "modules_of",
    "moved_to",
    "nodes_of",
    "picture_of",
    "unflattened",
    "with_nodes_and_worst",
]
