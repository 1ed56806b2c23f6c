"""One call of a model that carries a cache or state.

Both sides get the same tokens, as a rule the reference's. The reference feeds its own cache, and so does the
candidate.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from graphcheck.interface import carrying, state_links
from graphcheck.interface.candidate import Observation, Refusal, Runnable
from graphcheck.interface.feeding import Misfit
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import failures, trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import generation, record, sampling
from graphcheck.reference.model import Case, Reference, label_of
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.lazy import Outputs

# A fault of the cache shows at the second or third call, and further calls cost little beside the layers.
USUAL_STEPS = 8

Chunk = tuple[int, Sample]  # what one step reads, with its number among the samples
Slots = Mapping[str, np.ndarray]  # a candidate's state
Chosen = Callable[[], torch.Tensor | None]  # the tokens that follow the last call; None for the likeliest


@dataclass(frozen=True, eq=False)
class SteppedPart:
    """One part of a deployment, and the module of the model that it holds."""

    reference: Reference
    candidate: Runnable  # its feeding is settled
    links: StateLinks
    paths: Mapping[str, str] = field(default_factory=dict)  # the model's input for each slot
    optional_outputs: tuple[str, ...] = ()  # patterns of the model's outputs that the part need not have
    made_inputs: tuple[str, ...] = ()  # that generation itself makes, and that no probe may change
    precedes: bool = False  # it runs before the decoder of the same step, as an encoder does
    inherits: str | None = None  # the precision of such a part, where that is coarser than its own

    @property
    def file(self) -> str | None:
        return self.candidate.interface.part


class StepCall:
    """One step. Making it runs both sides plainly."""

    def __init__(
        self,
        part: SteppedPart,
        step: int,
        index: int,
        sample: Sample,
        state: Slots,
        after: Sequence[Sample] = (),
    ) -> None:
        """`sample` has the reference's own state, and `state` is the candidate's.

        Where the model keeps its state inside, it runs `after` its earlier calls.
        """
        self.part = part
        self.step = step
        self.index = index
        self.sample = sample
        self.state = state
        self.after = after
        self.label = label_of(sample, index, step)

        by_port = {port: state[slot] for port, slot in part.links.takes.items() if slot in state}
        self.candidate = carrying.with_own_state(part.candidate, by_port)
        self.inputs = part.reference.inputs(sample)
        self.output, self.named = run_plainly(part.reference, sample, after)
        self.results = [sampling.plain(torch.as_tensor(leaf)) for leaf in self.named.values()]
        self._observation = self._observed()
        self._kept_columns = self._shorter_states()
        for position, columns in self._kept_columns.items():
            self.results[position] = self.results[position][..., -columns:]

    def _observed(self) -> Observation:
        observation = self.candidate.observe(self)
        refusal = observation.refusal
        if refusal is None:
            return observation
        if isinstance(refusal.error, Misfit):
            # At a later step, a cache of fixed length has ended. On the first sample, the file is another's.
            is_a_fault = not self.step and bool(self.index)
        else:
            is_a_fault = refusal.is_a_fault(has_run=bool(self.step or self.index))
        if not is_a_fault:
            raise refusal.error
        return observation

    def _shorter_states(self) -> dict[int, int]:
        """Return how many columns the candidate keeps of each output that it keeps fewer of, by position.

        transformers keeps as many inputs as a kernel is long, and the next step reads all but the oldest.
        A file that keeps too few shows that in its next convolution.
        """
        positions = {name: position for position, name in enumerate(self.named)}
        kept = {}
        for name, path in self.candidate.cache.items():
            if name not in self.deployed or path not in positions:
                continue
            theirs, ours = self.deployed[name].shape, self.results[positions[path]].shape
            is_of_a_convolution = state_links.holds_last_inputs(self.part.links.gives[name])
            if is_of_a_convolution and theirs[:-1] == ours[:-1] and 0 < theirs[-1] < ours[-1]:
                kept[positions[path]] = theirs[-1]
        return kept

    @property
    def refusal(self) -> Refusal | None:
        return self._observation.refusal

    def discard(self) -> None:
        """Free the candidate's outputs, where no step follows."""
        self._observation.discard()

    @property
    def deployed(self) -> Outputs:
        """The candidate's outputs; none if it refused the step, which its examination then shows."""
        return self._observation.outputs

    def next_state(self) -> Slots:
        """Return the candidate's state for the next step, and free this step's outputs."""
        state = dict(self.state)
        for name, slot in self.part.links.gives.items():
            if name not in self.deployed:
                continue
            array = self.deployed[name].read()
            if name in self.candidate.interface.windows:  # the rest of such a buffer is not specified
                array = array[:, :, : generation.length_of_text(self.sample) or None]
            if array.size or slot not in self.state:  # a merged decoder leaves empty what has not changed
                state[slot] = np.array(array)
        self._observation.discard()
        return state

    @property
    def is_adoptable(self) -> bool:
        """Whether the reference can take all of the candidate's state for its own."""
        return not self.after and all(theirs.shape == ours.shape for _, theirs, ours in self._both_states())

    def _both_states(self) -> Iterator[tuple[str, np.ndarray, torch.Tensor]]:
        """Yield the path of each part of the state, with the candidate's values and the model's."""
        leaves = dict(trees.named_inputs(self.part.reference.subject, self.sample))
        for slot, path in self.part.paths.items():
            if slot not in self.state or path not in leaves:
                continue
            yield path, _at_our_length(self.state[slot], leaves[path], slot), leaves[path]

    def case(self, *, adopting: bool) -> Case:
        """Return the step recorded. `adopting` the candidate's state leaves it no error of earlier steps."""
        reference = self.part.reference
        sample = self.sample
        if adopting:
            adopted = {}
            for path, theirs, ours in self._both_states():
                if theirs.shape == ours.shape:
                    adopted[path] = to_torch(theirs).to(ours)
            sample = generation.replaced(reference.subject, sample, adopted)
        case = reference.run(sample, self.index, after=self.after)
        for position, columns in self._kept_columns.items():
            case.tape.keep_end_of_output(position, columns)
        return dataclasses.replace(case, step=self.step, file=self.part.file)


def _at_our_length(theirs: np.ndarray, ours: torch.Tensor, slot: str) -> np.ndarray:
    """Return a part of the candidate's state for as many of the latest positions as the model keeps."""
    if theirs.ndim != ours.dim() or theirs.ndim <= 2:
        return theirs
    if state_links.holds_last_inputs(slot) and theirs.shape[:-1] == ours.shape[:-1]:
        older = max(ours.shape[-1] - theirs.shape[-1], 0)  # columns that only the model has
        return np.concatenate([sampling.plain(ours)[..., :older], theirs[..., -ours.shape[-1] :]], axis=-1)
    if not state_links.has_fixed_size(slot) and theirs.shape[-2] > ours.shape[-2]:
        return theirs[..., theirs.shape[-2] - ours.shape[-2] :, :]  # the model's layer has a window
    return theirs


def likeliest() -> None:
    """Leave the next tokens to the reference."""


class Script(Protocol):
    """How a model goes from one step to the next."""

    @property
    def later(self) -> SteppedPart:
        """The part that takes the steps after the first."""

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Yield the chunks of each run of steps, which starts from a fresh state."""

    def calls(self, run: list[Chunk], chosen: Chosen = likeliest) -> Iterator[StepCall]:
        """Yield the calls of a run, up to one that the candidate refuses."""


def run_plainly(
    reference: Reference, sample: Sample, after: Sequence[Sample] = ()
) -> tuple[Any, dict[str, Any]]:
    """Return the reference's output as it is, and its leaves by the names that a tape gives them."""
    if reference.graph:
        results = map(to_torch, reference.plain(sample))
        return None, dict(zip(reference.graph.outputs, results, strict=False))
    try:
        return record.call(reference.subject, sample, reference.seed, after)
    except Exception as error:
        raise failures.forward_failed(reference.subject, sample, error) from error
