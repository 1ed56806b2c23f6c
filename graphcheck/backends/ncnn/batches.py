"""Says which axis of each input and output is the batch.

ncnn keeps the batch apart from a blob's other axes, and a file does not declare which one that is. pnnx says
it in a script that it writes beside the file. Where that is gone, the layers that read an input must tell.
"""

from __future__ import annotations

import collections
import re
from pathlib import Path
from typing import NamedTuple

from graphcheck.backends.ncnn import pnnx_script_of
from graphcheck.backends.ncnn.graph import ParamGraph, ParamLayer
from graphcheck.backends.ncnn.script import NO_BATCH

_MOST_AXES = 4  # of a blob
_RECURRENT = "RNN|LSTM|GRU"
# The axes of a blob that these layers read, without the batch.
_RANKS = {
    r"Embed|Spectrogram": 1,
    r"(Conv|Deconv|Pool).*1D": 2,
    r"(Conv|Deconv|Pool).*3D": 4,
    r".*[Cc]onv.*|Pooling|SDPA|GridSample|PixelShuffle|Reorg|ShuffleChannel|Unfold": 3,
}
_TAKES_ANY_RANK_BEHIND_A_BATCH = r".*Norm|Interp|Padding|PReLU|LRN|Fold"
_CHANGES_RANK = r"Reshape|Flatten|Squeeze|ExpandDims|Reduction|InnerProduct|Gemm|MatMul|Einsum"
_IN_AXIS, _OUT_AXIS = 12, 13  # the parameters of a Reshape that moves the batch
_HAS_MASK = 5  # a parameter of MultiHeadAttention

# Lines of pnnx's script. Its earlier releases squeeze the batch away.
_FED = re.compile(r'ex\.input\("(\w+)", ncnn\.Mat\((?:.*(?:batch_index=|\.squeeze\()(\d+))?')
_READ = re.compile(r"out\.append\(.*\b(out\d+)\b(?:.*(?:batch_index=|\.unsqueeze\()(\d+))?")
_MADE_OF_INTEGERS = re.compile(r"(\w+) = torch\.randint\(")


class Batching(NamedTuple):
    """An input with more axes than `rank` has a batch. That is one of `axes`, by preference one of size 1."""

    rank: int
    axes: list[int]

    @classmethod
    def along(cls, axis: int) -> Batching:
        return cls(_MOST_AXES, [0]) if axis == NO_BATCH else cls(1, [axis])


class Batches:
    """The batch axes of one file.

    Attributes:
        guessed: The inputs of which only their readers tell.
        integers: The inputs that pnnx was given as integers.
    """

    def __init__(self, graph: ParamGraph, path: Path) -> None:
        self._graph = graph
        script = pnnx_script_of(path)
        text = script.read_text(encoding="utf-8", errors="replace") if script.is_file() else ""
        self._stated = {
            blob: int(axis or NO_BATCH) for blob, axis in _FED.findall(text) + _READ.findall(text)
        }
        self.integers = _MADE_OF_INTEGERS.findall(text)
        self.guessed = [blob for blob in graph.inputs if blob not in self._stated]
        self.inputs = {
            blob: self._guess(blob) if blob in self.guessed else Batching.along(self._stated[blob])
            for blob in graph.inputs
        }

    def axis_of(self, blob: str) -> int:
        """Return where a result's batch belongs, if it has one."""
        if self._stated.get(blob, NO_BATCH) != NO_BATCH:  # pnnx loses track of some, such as a state's
            return self._stated[blob]
        if blob not in self._graph.outputs:
            return NO_BATCH  # the aligner needs no axis of size 1, and finds the order of the others
        for layer in reversed(self._graph.layers):
            if blob not in layer.writes:
                continue
            if layer.op == "Reshape" and str(_OUT_AXIS) in layer.parameters:
                return layer.number(_OUT_AXIS)
            if re.fullmatch(_RECURRENT, layer.op) and blob != layer.writes[0]:
                return 1  # of a state
            if layer.op == "Input" and self.inputs[blob].rank < _MOST_AXES:
                return self.inputs[blob].axes[0]
            blob = layer.reads[0] if layer.reads else blob
        return NO_BATCH

    def _guess(self, blob: str) -> Batching:
        """Return what an input's own line, or else the nearest layer that depends on a batch, suggests."""
        if shape := self._graph.inputs[blob].declared_shape:
            return Batching(len(shape), [0])
        pending = collections.deque([(blob, True)])
        seen = set()
        while pending:
            reached, has_its_rank = pending.popleft()
            for layer in self._graph.readers[reached]:
                batching = _needed_by(layer, reached)
                if batching is not None:
                    return batching if has_its_rank else Batching.along(0)
                keeps_rank = has_its_rank and not re.fullmatch(_CHANGES_RANK, layer.op)
                pending += [(written, keeps_rank) for written in layer.writes if written not in seen]
                seen.update(layer.writes)
        # Without such a layer pnnx keeps every axis. The converters before it always dropped the first.
        is_by_pnnx = re.fullmatch(r"(in|out)\d+", blob)
        return Batching.along(NO_BATCH if is_by_pnnx else 0)


def _needed_by(layer: ParamLayer, blob: str) -> Batching | None:
    """Return how a layer takes the batch of one of its operands; None if it does not show."""
    if layer.op == "Reshape" and str(_IN_AXIS) in layer.parameters:
        return Batching.along(layer.number(_IN_AXIS))
    if re.fullmatch(_RECURRENT, layer.op):
        return Batching(2, [0, 1] if blob == layer.reads[0] else [1])
    if layer.op == "MultiHeadAttention":
        is_the_mask = layer.number(_HAS_MASK) and blob == layer.reads[-1]
        return Batching.along(NO_BATCH) if is_the_mask else Batching(2, [0, 1])
    for pattern, rank in _RANKS.items():
        if re.fullmatch(pattern, layer.op):
            return Batching(rank, [0])
    return Batching.along(0) if re.fullmatch(_TAKES_ANY_RANK_BEHIND_A_BATCH, layer.op) else None
