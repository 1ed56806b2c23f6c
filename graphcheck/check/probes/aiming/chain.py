"""Runs the steps from the model's inputs to an aim's operands, for a search that tries many inputs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch

from graphcheck.check.probes.aiming.aim import Aim
from graphcheck.check.probes.aiming.hazards import counts_of, peak
from graphcheck.check.probes.allowance import LARGEST_COUNT, Allowance, work_of
from graphcheck.check.probes.contents import is_binary_mask
from graphcheck.check.probes.probe import TapeInputs
from graphcheck.reference.tape import Step, Value, span

_RUNS_OF_A_GRADIENT = 2  # a backward pass costs so many forward ones
_ELEMENTWISE_WITHOUT_TAG = ("to_copy", "cat", "stack", "flip", "hardtanh")


class Chain:
    """The steps from the model's inputs to an aim's operands. Each run is paid for from the allowance."""

    def __init__(self, aim: Aim, allowance: Allowance) -> None:
        self.aim = aim
        self._allowance = allowance
        self._steps, roots = span(aim.operands, ())
        self._leaves = [*roots, *(value for value in aim.operands if value.step is None)]
        self._work = work_of(self._steps)
        self.free_inputs = [value for value in dict.fromkeys(self._leaves) if _may_be_changed(value)]

    def is_elementwise(self) -> bool:
        """Say whether each element of the operands depends on one element of the inputs."""
        return all(_is_elementwise(step) for step in self._steps if step.outputs[0].dynamic)

    def has_embedding(self) -> bool:
        """Say whether a step turns integers from the inputs into rows of floats."""
        return any(_is_embedding(step) for step in self._steps)

    def read(self, inputs: TapeInputs) -> torch.Tensor | None:
        """Return the elements that the aim is about, in one row, with these in place of the sample's inputs.

        None means that the allowance is spent, or that the inputs are no way to the aim.
        """
        if not self._allowance.pay_for_search(self._work):
            return None
        held = {value: value.data for value in self._leaves} | inputs
        try:
            with warnings.catch_warnings(action="ignore"):
                for step in self._steps:
                    if any(peak(held[count]) > LARGEST_COUNT for count in counts_of(step)):
                        return None
                    results = step.run([held[value] for value in step.inputs], False)
                    held.update(zip(step.outputs, results, strict=True))
                operands = [held[value] for value in self.aim.operands]
                return self.aim.read(*operands).flatten()
        except Exception:  # an op refuses these values, or their gradient
            return None

    def gradient(
        self, result: torch.Tensor, weights: torch.Tensor, inputs: TapeInputs
    ) -> Sequence[torch.Tensor]:
        """Return the gradient of a weighted sum of a result for each input; zeros where an op has none."""
        self._allowance.pay_for_search(_RUNS_OF_A_GRADIENT * self._work)
        tensors = list(inputs.values())
        try:
            return torch.autograd.grad(
                result, tensors, weights.to(result), retain_graph=True, materialize_grads=True
            )
        except RuntimeError:
            return [torch.zeros_like(tensor) for tensor in tensors]


def _may_be_changed(leaf: Value) -> bool:
    """Say whether a leaf is a plain input, and no mask."""
    if not leaf.dynamic or leaf.opaque or leaf.grid or not leaf.size:
        return False
    return leaf.size == 1 or not is_binary_mask(leaf.data)


def _is_elementwise(step: Step) -> bool:
    op = getattr(step.call, "op", None)
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
    return step.moves or is_pointwise or step.name in _ELEMENTWISE_WITHOUT_TAG


def _is_embedding(step: Step) -> bool:
    if not step.name.startswith("embedding"):
        return False
    return step.outputs[0].dynamic and step.outputs[0].dtype.is_floating_point
