"""Measures a sample that has no tape, at the floors of an examined one that took the same way."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from graphcheck.check.call.examination import Examination
from graphcheck.outputs.gauge import Gauge
from graphcheck.outputs.unrecorded import Precedent, Unrecorded
from graphcheck.reference.padding import Inputs
from graphcheck.results import Output
from graphcheck.tensors.lazy import Outputs


class Screen:
    """Stands in for the tape of the samples that are like an examined one."""

    def __init__(self, like: Examination) -> None:
        self.like = like
        self._precedent = Precedent(like.gauge.expectation)

    def measure(
        self,
        results: list[np.ndarray],
        deployed: Outputs,
        inputs: Inputs,
        index: int,
        aside: Collection[int] = (),
    ) -> dict[int, Output] | None:
        """Return each paired output but those `aside`; None where only the sample's own tape could tell.

        An output that fails here may yet pass by a measured limit, or have an excuse.
        """
        if not self._vouches_for(results, deployed, inputs):
            return None
        expectation = Unrecorded(self._precedent, results, inputs)
        gauge = Gauge(expectation)
        outputs = {}
        for position, name in self.like.pairs.items():
            if position in aside:
                continue
            if not expectation.knows(position):
                return None
            output = gauge.measure(position, deployed[name].read(), calibrate=False)
            outputs[position] = dataclasses.replace(output, sample=index)
        return outputs

    def _vouches_for(self, results: list[np.ndarray], deployed: Outputs, inputs: Inputs) -> bool:
        """Say whether a call takes the same way as the examined one, as a step and its prompt do not."""
        like = self.like
        if (
            not like.pairs
            or like.refusal
            or like.pairing.misnamed
            or like.outputs.keys() != like.pairs.keys()
        ):
            return False  # the examined call itself has outputs that are missing or out of place
        same_ports = inputs.keys() == like.case.inputs.keys() and deployed.keys() == like.deployed.keys()
        same_results = len(results) == len(like.case.tape.outputs)
        return same_ports and same_results and not like.other_numbers_in(inputs)
