"""Finds the outputs that a random draw reaches only through a size, which the tape does not show."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from graphcheck.precision import FP32
from graphcheck.reference import kinds
from graphcheck.reference.tape import Tape
from graphcheck.tensors.metrics import difference

_RUNS = 32  # a size that changes in a third of all runs then stays unseen a few times in a million


def mark_outputs(tape: Tape, repeat: Callable[[int], Iterator[list[np.ndarray]]]) -> None:
    """Mark as random each output that changes from run to run, where a draw may decide a size."""
    steady = {position for position, output in enumerate(tape.outputs) if not output.random}
    sizing = (step for step in tape.steps if kinds.reads_number(step) or kinds.sized_by_values(step))
    if not steady or not any(value.random for step in sizing for value in step.inputs):
        return
    draws = [step.outputs[0] for step in tape.steps if step.draws and step.outputs]
    for results in repeat(_RUNS):
        if len(results) != len(tape.results):
            continue
        for position in sorted(steady):
            first, again = tape.results[position], results[position]
            if first.shape != again.shape or difference(first, again).error > FP32.gate:
                tape.make_random(tape.outputs[position], draws)
                steady.remove(position)
        if not steady:
            return
