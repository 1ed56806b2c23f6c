"""Measures a sample that has no tape, at the floors of an examined one that took the same way."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from graphcheck.candidates import Outputs
from graphcheck.check.call.examination import Examination
from graphcheck.outputs.gauge import Gauge
from graphcheck.outputs.unrecorded import Precedent, Unrecorded
from graphcheck.reference.padding import Inputs
from graphcheck.results import Output


class Screen:
    """Stands in for the tape of the samples that are like an examined one."""

    def __init__(self, like: Examination) -> None:
        self.like = like
        self._pattern = Precedent(like.gauge.expectation)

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
        expectation = Unrecorded(self._pattern, results, inputs)
        gauge, outputs = Gauge(expectation), {}
        for position, name in self.like.pairs.items():
            if position in aside:
                continue
            if not expectation.knows(position):
                return None
            output = gauge.measure(position, deployed[name].read(), calibrate=False)
            outputs[position] = dataclasses.replace(output, sample=index)
        return outputs

    def _vouches_for(self, results: list[np.ndarray], deployed: Outputs, inputs: Inputs) -> bool:
        """A sample with other inputs or outputs takes another way, as a step does beside its prompt."""
        like = self.like
        is_sound = not (like.refusal or like.pairing.misnamed) and like.outputs.keys() == like.pairs.keys()
        same_ports = (inputs.keys(), deployed.keys()) == (like.case.inputs.keys(), like.deployed.keys())
        same_results = len(results) == len(like.case.tape.outputs)
        return (
            bool(like.pairs)
            and is_sound
            and same_ports
            and same_results
            and not like.other_numbers_in(inputs)
        )
