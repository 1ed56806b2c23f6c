"""A sample with its reference run."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from graphcheck.align.record import record
from graphcheck.align.tape import Tape
from graphcheck.errors import GraphcheckError, InputError, first_line
from graphcheck.graph.file import Graph
from graphcheck.loading import failures, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.metrics import as_real


@dataclass
class Case:
    """What the reference did on one sample."""

    index: int
    sample: Sample
    inputs: dict[str, np.ndarray]  # by path
    tape: Tape
    probe: str | None = None
    degenerate: bool = False  # healthy runtimes differ on such inputs, so a finding is only a warning

    @property
    def label(self) -> str:
        return f"probe '{self.probe}'" if self.probe else f"sample {self.index}"

    @property
    def sizes(self) -> list[int]:
        """The bytes of each computed result."""
        computed = (value for step in self.tape.steps if not step.moves for value in step.outputs)
        return [value.size * value.dtype.itemsize for value in computed if value.dynamic]


class Reference:
    """The torch model, or the ONNX file that stands in for one."""

    def __init__(self, subject: Subject, seed: int, scratch: Path) -> None:
        self.subject, self.seed, self._scratch = subject, seed, scratch

    @functools.cached_property
    def graph(self) -> Graph:
        assert self.subject.onnx is not None
        return Graph(self.subject.onnx, self._scratch)

    def run(self, sample: Sample, index: int) -> Case:
        """Record one sample; the model's own refusal is an `InputError`."""
        subject = self.subject
        inputs = {}
        for path, leaf in trees.named_inputs(subject, sample):
            if isinstance(leaf, torch.Tensor | np.ndarray | bool | int | float):
                array = to_numpy(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
                inputs[path] = as_real(array) if array.dtype.kind == "c" else array
        if subject.onnx is not None:
            from graphcheck.align import onnx_tape  # imports onnxruntime

            tape = onnx_tape.record(self.graph, inputs)
        else:
            tape = self._record(sample)
        if not tape.outputs:
            raise InputError(
                f"{subject.name} returns no tensor, so there is nothing to compare.", "return one."
            )
        return Case(index, sample, inputs, tape)

    def _record(self, sample: Sample) -> Tape:
        """A model that runs, but not under a dispatch mode, still has outputs to compare."""
        errors: list[Exception] = []
        for whole in (False, True):
            try:
                tape = record(self.subject, sample, self.seed, whole=whole)
            except GraphcheckError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            for cause in errors:
                self.subject.notices.append(
                    f"Low coverage: only outputs were compared, as recording raised {first_line(cause)}"
                )
            return tape
        raise failures.forward_failed(self.subject, sample, errors[-1]) from errors[-1]
