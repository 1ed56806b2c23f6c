"""The reference, and what it did on one sample."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from graphcheck import progress, time_limits
from graphcheck.errors import GraphcheckError, InputError, RunError, TimedOut, first_line
from graphcheck.graph.ops import kind_of
from graphcheck.loading import failures, guard, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference import random_sizes, record, sampling
from graphcheck.reference.bounds import OutOfRange
from graphcheck.reference.padding import Inputs, Padding, placing_weights
from graphcheck.reference.tape import Tape
from graphcheck.results import Gap
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.trace import Op

if TYPE_CHECKING:
    from graphcheck.graph.file import Graph

# So many samples are all examined layer by layer, which costs several plain runs each; more of them stream.
SHORT_LIST = 16


Item = tuple[int, Sample] | Gap  # a sample with its number, or one that could not be read


def label_of(sample: Sample, index: int, step: int | None = None) -> str:
    label = f"sample {index} ({sample.name})" if sample.name else f"sample {index}"
    return f"step {step} of {label}" if step else label


@dataclass(frozen=True, eq=False)
class Case:
    """What the reference did on one sample."""

    index: int
    sample: Sample
    inputs: dict[str, np.ndarray]  # by path
    tape: Tape
    repeat: Callable[[int], Iterator[list[np.ndarray]]]  # the outputs of so many more runs, with new draws
    # For an output's position and shape, on inputs like these: False at the elements that are padding.
    counted: Callable[[int, tuple[int, ...], Inputs], np.ndarray]
    gaps: tuple[Gap, ...] = ()
    probe: str | None = None
    quick: bool = False  # one of the probes that run by default, whose values are like the sample's
    degenerate: bool = False  # healthy runtimes differ on such inputs, so a finding is only a warning
    step: int | None = None  # of a model that carries a cache or state
    file: str | None = None  # that holds this part of it
    peers: Callable[[], Sequence[Case]] = tuple  # those of `Reference.peers`, which may include this one

    @property
    def label(self) -> str:
        return f"probe '{self.probe}'" if self.probe else label_of(self.sample, self.index, self.step)

    @property
    def sizes(self) -> list[int]:
        """The bytes of each computed result."""
        computed = (value for step in self.tape.steps if not step.moves for value in step.outputs)
        return [value.size * value.dtype.itemsize for value in computed if value.dynamic]

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {value.shape for value in self.tape.values if value.dynamic}

    @property
    def quantizes(self) -> bool:
        """Quantization that the reference performs too is part of the model, and no loss."""
        return any(Op.QUANTIZED in kind_of(step.op) for step in self.tape.steps)


class _Loudest(NamedTuple):
    size: float  # the spread of its float inputs
    case: Callable[[], Case]  # recorded only if it is asked for


class Reference:
    """The torch model, or the ONNX file that stands in for one."""

    def __init__(self, subject: Subject, seed: int, scratch: Path) -> None:
        self.subject, self.seed, self._scratch = subject, seed, scratch
        self._padding = Padding()
        self._way = 0  # of recording, that worked last
        self._loudest: _Loudest | None = None  # of the samples that have no case
        self._unrecorded: Gap | None = None  # why the ways before it did not

    def of(self, part: Subject) -> Reference:
        """Return the like for a part of the model."""
        return Reference(part, self.seed, self._scratch)

    @functools.cached_property
    def graph(self) -> Graph | None:
        if not self.subject.onnx:
            return None
        from graphcheck.graph.file import Graph  # imports onnx

        return Graph(self.subject.onnx, self._scratch)

    @functools.cached_property
    def cases(self) -> list[Case]:
        """One for each sample of a short list; of a long one or a stream, for the first."""
        progress.step("running the reference")
        if self.subject.made_up:
            return [self._made_up_case()]
        samples = self.subject.samples
        taped = samples if len(samples) <= SHORT_LIST else samples[:1]
        return [self.run(sample, index) for index, sample in enumerate(taped)]

    def _made_up_case(self) -> Case:
        try:
            return self.run(self.subject.samples[0], 0)
        except TimedOut:
            raise
        except RunError as refusal:
            if not self._loads_whole():  # which no input can mend
                raise
            if not self.fit_made_up_sample():
                cause = f"{refusal.cause}\nNo other made-up sizes or values were found to fit."
                raise RunError(cause, refusal.next_step) from refusal
        return self.run(self.subject.samples[0], 0)

    def fit_made_up_sample(self) -> bool:
        """If the file refuses the subject's made-up sample, look for another. Say whether one now fits."""
        from graphcheck.loading import onnx_inputs, other_guesses  # import onnx

        assert self.graph
        if not self._loads_whole():
            return False
        run = self._whole
        first = self.inputs(self.subject.samples[0])
        if other_guesses.is_taken(first, run):
            return True

        progress.step("looking for inputs that fit")
        with guard.seeded(self.seed):
            feeds = other_guesses.first_that_runs(self.graph.model, self.graph.given, first, run)
        if feeds is not None:
            onnx_inputs.adopt(self.subject, feeds)
        return feeds is not None

    def _loads_whole(self) -> bool:
        try:
            return self._whole is not None
        except Exception:  # recording the file names the node at fault
            return False

    def meet(self, index: int, sample: Sample, inputs: Mapping[str, np.ndarray]) -> None:
        """Note a sample that has no case, and hold on to it if its inputs are the largest so far."""
        floats = [array for array in inputs.values() if array.dtype.kind == "f" and array.size]
        with np.errstate(all="ignore"):
            size = sum(float(array.std(dtype=np.float32)) for array in floats)
        if 0 < size < math.inf and (self._loudest is None or size > self._loudest.size):
            self._loudest = _Loudest(size, functools.cache(functools.partial(self.run, sample, index)))

    def peers(self) -> list[Case]:
        """Return the cases that show what range the user's samples need: all of a list, or the loudest."""
        if self._loudest is None:
            return self.cases
        try:
            return [*self.cases, self._loudest.case()]
        except InputError:  # that sample's own turn reports it
            return self.cases

    def others(self) -> Iterator[Item]:
        """Start a pass over the samples that have no case, with their numbers."""
        subject, numbers = self.subject, itertools.count(len(self.cases))
        for item in itertools.chain(
            subject.samples[len(self.cases) :], subject.more() if subject.more else ()
        ):
            yield item if isinstance(item, Gap) else (next(numbers), item)

    def inputs(self, sample: Sample) -> dict[str, np.ndarray]:
        """Return a sample's tensors and numbers by their paths."""
        inputs = {}
        for path, leaf in trees.named_inputs(self.subject, sample):
            if isinstance(leaf, torch.Tensor):
                inputs[path] = sampling.plain(leaf)
            elif isinstance(leaf, np.ndarray | bool | int | float):
                inputs[path] = sampling.plain_array(np.asarray(leaf))
        return inputs

    def plain(self, sample: Sample) -> list[np.ndarray]:
        """Return the outputs that `run` would record, without a tape. The model's own errors pass through."""
        if self.graph:
            return self._whole(self.inputs(sample))
        (results,) = record.runs(self.subject, [sample], self.seed)
        return results

    def with_inputs(self, sample: Sample, inputs: Mapping[str, Any]) -> Sample:
        """Return a sample with other leaves at these paths. An array takes the form of what it replaces."""

        def replace(path: str, leaf: Any) -> Any:
            new = inputs.get(path, leaf)
            if isinstance(new, np.ndarray) and isinstance(leaf, torch.Tensor):
                tensor = to_torch(new)
                return (torch.view_as_complex(tensor) if leaf.is_complex() else tensor).to(leaf.device)
            if isinstance(new, np.ndarray) and not isinstance(leaf, np.ndarray):
                return new.item()
            return new

        return trees.map_inputs(replace, self.subject, sample)

    def plain_on(self, sample: Sample, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Return the outputs on a sample `with_inputs`; the model's own refusal is an `InputError`."""
        changed = self.with_inputs(sample, inputs)
        try:
            return self.plain(changed)
        except Exception as error:
            raise InputError(f"{self.subject.name} raised {first_line(error)}") from error

    @functools.cached_property
    def _whole(self) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
        from graphcheck.reference import onnx_tape

        assert self.graph
        return onnx_tape.whole(self.graph)

    @functools.cached_property
    def _runner(self) -> Any:
        from graphcheck.reference import onnx_tape

        assert self.graph
        return onnx_tape.NodeRunner(self.graph)

    def run(
        self, sample: Sample, index: int, *, after: Sequence[Sample] = (), most_steps: float = math.inf
    ) -> Case:
        """Record one sample, `after` other calls; the model's own refusal is an `InputError`."""
        subject, inputs = self.subject, self.inputs(sample)
        began = time.monotonic()
        if self.graph:
            from graphcheck.reference import onnx_tape  # imports onnxruntime

            tape, gaps = onnx_tape.record(self._runner, inputs), tuple[Gap, ...]()
            repeat = functools.partial(onnx_tape.runs, self.graph, inputs)
        else:
            tape, gaps = self._record(sample, after, most_steps)
            repeat = functools.partial(self._repeat, sample)
        time_limits.note_reference_run(time.monotonic() - began)
        rerun = functools.partial(self.plain_on, sample)
        filled = functools.cache(functools.partial(placing_weights, tape))  # most runs never ask
        counted = functools.partial(self._padding.counted, run=rerun, filled=filled)
        case = Case(index, sample, inputs, tape, repeat, counted, gaps, peers=self.peers)
        if not case.tape.outputs:
            raise InputError(f"{subject.name} returns no tensor, so nothing can be compared.", "return one.")
        random_sizes.mark_outputs(case.tape, case.repeat)
        return case

    def _repeat(self, sample: Sample, count: int) -> Iterator[list[np.ndarray]]:
        return record.runs(self.subject, itertools.repeat(sample, count), self.seed)

    def _record(
        self, sample: Sample, after: Sequence[Sample], most_steps: float
    ) -> tuple[Tape, tuple[Gap, ...]]:
        """A model that runs, but not under a dispatch mode, still has outputs to compare."""
        run = functools.partial(
            record.record, self.subject, sample, self.seed, after=after, most_steps=most_steps
        )

        def without_compiling() -> Tape:
            """torch.cond compiles its branches even in eager mode. Stopping that costs seconds of imports."""
            with torch.compiler.set_stance("force_eager"):
                return run()

        ways: list[Callable[[], Tape]] = [run, without_compiling, functools.partial(run, whole=True)]
        is_probe = most_steps < math.inf  # the model refuses many, so only the way that worked is tried
        for number in [self._way] if is_probe else range(len(ways)):
            try:
                tape = ways[number]()
            except GraphcheckError:
                raise
            except Exception as error:
                if is_probe or isinstance(error, OutOfRange) or number == len(ways) - 1:
                    raise failures.forward_failed(self.subject, sample, error) from error
                self._unrecorded = Gap("the layers", f"recording them raised {first_line(error)}")
            else:
                self._way = number
                break
        return tape, ((self._unrecorded,) if self._unrecorded and self._way == len(ways) - 1 else ())
