"""What runs before a decoder that takes embeddings: the vision encoder, and the embeddings' own file.

Each file is judged on the operands that it really gets, so a fault is one finding, in its own file. The
decoder then gets what those files made, and the reference what the model made, as with a cache. Where a file
is lacking, the model does its work for both sides.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from graphcheck.check.schedules.schedule import Check
from graphcheck.check.schedules.side_inputs import SideInputs
from graphcheck.check.schedules.step_call import Slots, StepCall, SteppedPart, run_plainly
from graphcheck.errors import InputError
from graphcheck.interface import assignments
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.feeding import OWN, Call, Feeding
from graphcheck.interface.output_forms import OutputForm
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import generation, pieces, sampling
from graphcheck.reference.pieces import EMBEDDINGS, FEATURES
from graphcheck.results import Gap
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.port import Port


@dataclass(frozen=True)
class Embedded:
    """One step's text as the decoder reads it."""

    sample: Sample  # the reference's
    slots: Slots  # what the candidate's decoder gets in place of the reference's embeddings
    text: Sample  # the same step with its tokens, from which the next one follows


class _AsRows(OutputForm):
    """Every host reads features as rows, however a file groups them by picture or tile."""

    def applied(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim else array


class Embedder:
    """Takes the tokens and pictures of each step to the decoder."""

    def __init__(self, check: Check, deployment: Deployment[Runnable], prompt: Sample) -> None:
        self._check = check
        self._reference = reference = check.reference
        self._model = reference.subject.module
        self._deployment = deployment
        self._decoder = deployment.prompt.interface
        self._arrival = reference.of(pieces.arrival_of(reference.subject))
        self._vision: SteppedPart | None = None  # bound at the first picture
        self.side_inputs = SideInputs(check, deployment.prompt)

        arrived, _ = run_plainly(self._arrival, _tokens_of(prompt))
        takes = {parameter.name for parameter in trees.parameters(self._model)}
        ports = takes.intersection(self._decoder.input_names)
        # The decoder's inputs that the model makes of tokens, as Gemma 3n makes one for each layer too.
        self.names = [name for name, value in arrived.items() if name in ports and _is_float(value)]
        self._width = arrived[EMBEDDINGS].shape[-1]
        self._embedding = self._embedding_part(deployment.embedding, prompt) if deployment.embedding else None
        if deployment.embedding is None:
            check.log.notices.append(
                f"{self._decoder.part} takes embeddings, and got the model's own: what makes "
                "them in your deployment was not checked."
            )

    @property
    def slots(self) -> list[str]:
        """The decoder's inputs that other files make."""
        if self._embedding:
            return self.names
        return [EMBEDDINGS] if self._deployment.vision else []

    @property
    def gaps(self) -> list[Gap]:
        vision = self._deployment.vision
        if vision is None or self._vision is not None:
            return []
        return [
            Gap(vision.interface.part or vision.label, "no sample has a picture; give some with --inputs")
        ]

    def as_the_model_does(self, step: int, text: Sample) -> Embedded:
        """Return a step with the model's own embeddings; the prompt with its own positions too."""
        arrived, _ = run_plainly(self._arrival, _tokens_of(text) if step else text)
        given = generation.without_pictures(text.kwargs)
        positions = None if step else arrived.get("position_ids")
        # A picture's are by row and column, and embeddings do not say where it lies.
        is_by_rows = positions is not None and positions.dim() == 3
        if is_by_rows or (positions is not None and "position_ids" in self._decoder.input_names):
            given["position_ids"] = positions
        text_alone = Sample((), given, text.name)

        given = {name: value for name, value in given.items() if name != "input_ids"}
        embedded = Sample((), given | {name: arrived[name] for name in self.names}, text.name)
        if not step:
            self.side_inputs.settle(text, embedded, arrived)
        return Embedded(self.side_inputs.kept(embedded), {}, text_alone)

    def calls(self, step: int, index: int, text: Sample) -> Generator[StepCall, None, Embedded | None]:
        """Yield the calls before a step's decoder. Returns None where one has left it nothing to read."""
        own = self.as_the_model_does(step, text)
        ids = text.kwargs["input_ids"]
        features = None
        pictures = pieces.picture_inputs(self._reference.subject, text)
        if pictures:
            made = yield from self._features(index, pictures)
            if made is None:
                return None
            features = to_torch(made[FEATURES]).to(own.sample.kwargs[EMBEDDINGS])

        slots = {name: sampling.plain(own.sample.kwargs[name]) for name in self.slots}
        if self._embedding:
            sample = self._for_embedding(self._embedding.candidate, text, features)
            made = yield from _outputs_of(StepCall(self._embedding, step, index, sample, {}))
            if made is None:
                return None
            slots = dict(made)
            if FEATURES in sample.kwargs:
                features = None  # the file has merged them
        if features is not None and EMBEDDINGS in slots:  # as the host does
            embeddings = to_torch(slots[EMBEDDINGS]).to(features)
            slots[EMBEDDINGS] = sampling.plain(pieces.merged(self._model, ids, embeddings, features))
        return Embedded(own.sample, slots, own.text)

    # The vision encoder.

    def _features(self, index: int, pictures: Sample) -> Generator[StepCall, None, Slots | None]:
        candidate = self._deployment.vision
        if candidate is None:
            if self._embedding:  # or else the note on the embeddings says it
                self._check.log.notices.append("There is no vision encoder: the model's own took its place.")
            own = self._reference.of(pieces.vision_of(self._reference.subject, pictures))
            return {FEATURES: sampling.plain(run_plainly(own, pictures)[1][FEATURES])}
        self._vision = self._vision or self._vision_part(candidate, pictures)
        return (yield from _outputs_of(StepCall(self._vision, 0, index, pictures, {})))

    def _vision_part(self, candidate: Runnable, pictures: Sample) -> SteppedPart:
        reference = self._reference.of(pieces.vision_of(self._reference.subject, pictures))
        interface, inputs = candidate.interface, reference.inputs(pictures)
        paths = assignments.required(interface, inputs)[0]
        output = FEATURES if FEATURES in interface.outputs else interface.outputs[0]
        return SteppedPart(
            reference,
            candidate.fed(Feeding(paths, output_forms={output: _AsRows()})),
            StateLinks(gives={output: FEATURES}),
            # Grids, sizes and masks describe the pixels, and mean nothing by themselves.
            made_inputs=tuple(path for path in inputs if path != "pixel_values"),
            precedes=True,
        )

    # The embeddings.

    def _embedding_part(self, candidate: Runnable, prompt: Sample) -> SteppedPart:
        interface = candidate.interface
        gives = {name: name for name in self.names if name in interface.outputs}
        if EMBEDDINGS not in gives:
            gives[interface.outputs[0]] = EMBEDDINGS
        of_features = [port for port in interface.inputs if port.name.endswith("_features")]
        of_tokens = [port for port in interface.inputs if port not in of_features]
        if len(of_tokens) != 1 or set(gives.values()) != set(self.names):
            raise InputError(
                f"{interface.name} does not make {' and '.join(self.names)} of tokens.{interface.listing()}",
                "name the decoder's file with --onnx, which then gets the model's own embeddings.",
            )
        paths = {port.name: FEATURES if port.name == FEATURES else OWN for port in of_features}
        paths[of_tokens[0].name] = "input_ids"

        def convert(call: Call) -> Inputs:
            arrays = {port.name: self._no_features(port) for port in of_features}  # as for sound
            return arrays | {port: call.inputs[path] for port, path in paths.items() if path in call.inputs}

        piece = pieces.embeddings_of(self._reference.subject, self.names, _tokens_of(prompt))
        fed = candidate.fed(Feeding(paths, convert))
        return SteppedPart(self._reference.of(piece), fed, StateLinks(gives=gives), precedes=True)

    def _for_embedding(self, candidate: Runnable, text: Sample, features: torch.Tensor | None) -> Sample:
        """Return the tokens; for a file that merges them, with the features in the form that it takes."""
        port = next((port for port in candidate.interface.inputs if port.name == FEATURES), None)
        if port is None or features is None:
            return _tokens_of(text)
        if port.shape is not None and len(port.shape) == 3:
            of_each = port.shape[1] if isinstance(port.shape[1], int) else len(features)
            if len(features) % of_each == 0:
                features = features.reshape(-1, of_each, self._width)
        return Sample((), {"input_ids": text.kwargs["input_ids"], FEATURES: features}, text.name)

    def _no_features(self, port: Port) -> np.ndarray:
        """Return features of no token, which onnxruntime-genai feeds where there is no picture."""
        counts = (port.shape or (None, None))[:-1]
        shape = [count if isinstance(count, int) else 1 for count in counts]
        dynamic = [axis for axis, count in enumerate(counts) if not isinstance(count, int)]
        if dynamic:
            shape[dynamic[-1]] = 0
        return np.zeros((*shape, self._width), port.dtype)


def first_that_fits(check: Check, vision: Runnable, prompts: Iterator[Sample]) -> Sample:
    """Return the first of these made-up prompts whose picture the vision encoder takes."""
    reference, tried = check.reference, []
    for prompt in prompts:
        pictures = pieces.picture_inputs(reference.subject, prompt)
        assert pictures is not None
        tried.append(reference.inputs(pictures))
        if assignments.possible(vision.interface, tried[-1]):
            return prompt
    raise InputError(
        f"No made-up picture fits {vision.interface.name}.{vision.interface.listing()}"
        f"\n  The model gets: {assignments.listing(tried[0])}",
        "give a picture of the size that the file was exported for, with --inputs.",
    )


def _outputs_of(call: StepCall) -> Generator[StepCall, None, Slots | None]:
    """Yield a call. Returns what the candidate made; None if it refused, or gave other shapes."""
    yield call
    made = call.next_state()
    for name, own in call.named.items():
        if name not in made or made[name].shape != tuple(own.shape):
            return None
    return made


def _tokens_of(text: Sample) -> Sample:
    return Sample((), {"input_ids": text.kwargs["input_ids"]}, text.name)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
