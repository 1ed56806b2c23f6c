"""Reads a `.param` file: after a header, a line for each layer with the blobs that it reads and writes."""

from __future__ import annotations

import collections
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import ncnn

from graphcheck.backends.driver import BadFile
from graphcheck.tensors.trace import Op

_MAGIC = b"7767517"
_KINDS = {
    Op.REARRANGES: r"Reshape|Flatten|Permute|Squeeze|ExpandDims|Noop|DeepCopy|Packing",
    Op.SIZED: r"Reshape",
    Op.PRODUCT: r".*[Cc]onv.*|InnerProduct|Gemm|MatMul|Einsum|RNN|LSTM|GRU|MultiHeadAttention|SDPA",
    Op.ATTENDS: r"MultiHeadAttention|SDPA",
    Op.NORM: r".*Norm|Normalize|MVN",
    Op.AFFINE: r"BatchNorm|Scale|Bias",
    Op.QUANTIZED: r"Quantize|Dequantize|Requantize",
}
_ADDS_OR_MULTIPLIES = (0, 2)  # among the operations of a BinaryOp
_BY_PNNX = re.compile(r"out(\d+)")  # its names for the model's outputs


@dataclass(frozen=True)
class ParamLayer:
    op: str
    name: str
    reads: list[str]
    writes: list[str]
    parameters: dict[str, str]  # by their numbers

    def number(self, key: int, default: int = 0) -> int:
        """Return a parameter that is a whole number."""
        return int(self.parameters.get(str(key), default))

    @property
    def kind(self) -> Op:
        kind = Op.by_table(_KINDS, lambda pattern: re.fullmatch(pattern, self.op))
        if self.op == "BinaryOp" and self.number(0) in _ADDS_OR_MULTIPLIES:
            kind |= Op.AFFINE
        return kind

    @property
    def operands(self) -> list[str]:
        """The blobs whose values it reads. Some layers read further ones for their sizes."""
        return self.reads[:1] if self.op in ("Reshape", "Crop", "Interp") else self.reads

    @property
    def declared_shape(self) -> tuple[int, ...]:
        """That of a MemoryData, or of an Input that has one."""
        return tuple(size for size in map(self.number, (2, 11, 1, 0)) if size)


class ParamGraph:
    """One file's layers, in execution order. Making it raises unless ncnn has them all."""

    def __init__(self, path: Path) -> None:
        text = path.read_bytes()
        self.layers = _layers(text)
        self.ends_a_line = text.rstrip(b" \t").endswith((b"\n", b"\r"))
        self.inputs = {layer.writes[0]: layer for layer in self.layers if layer.op == "Input"}
        self.readers: dict[str, list[ParamLayer]] = collections.defaultdict(list)
        self._originals: dict[str, str] = {}
        for layer in self.layers:
            for blob in layer.reads:
                self.readers[blob].append(layer)
            if layer.op == "Split":
                self._originals |= dict.fromkeys(layer.writes, self.original(layer.reads[0]))

        # What pnnx cannot translate keeps torch's name, and the constants of such an op become expressions.
        unknown = dict.fromkeys(layer.op for layer in self.layers if ncnn.layer_to_index(layer.op) < 0)
        if unknown:
            ops = [op for op in unknown if not op.startswith(("pnnx.", "prim::"))] or list(unknown)
            raise NotImplementedError(f"it has no layer for {', '.join(ops)}")

    def original(self, blob: str) -> str:
        """Return the blob that one is, as a Split only gives a blob further names."""
        return self._originals.get(blob, blob)

    @functools.cached_property
    def outputs(self) -> list[str]:
        """The blobs that pnnx numbered, in that order, and the others that nothing reads."""
        numbered = {}
        unread = []
        for layer in self.layers:
            for blob in layer.writes:
                if match := _BY_PNNX.fullmatch(blob):
                    numbered[blob] = int(match[1])
                elif not self.readers[blob] and layer.op not in ("Input", "MemoryData"):
                    unread.append(blob)
        # Beside pnnx's names, a bare number is a result that the model drops, such as an LSTM's state.
        others = [blob for blob in unread if not (numbered and blob.isdigit())]
        return [*sorted(numbered, key=numbered.__getitem__), *others]

    @property
    def named_outputs(self) -> list[str]:
        return [blob for blob in self.outputs if not (blob.isdigit() or _BY_PNNX.fullmatch(blob))]

    @functools.cached_property
    def _indices(self) -> set[str]:
        indices: set[str] = set()
        for layer in reversed(self.layers):
            if layer.op == "Embed" or not indices.isdisjoint(layer.writes):
                indices.update(map(self.original, layer.operands))
        return indices

    def dtype_of(self, blob: str) -> str:
        """Return how a blob's bytes are read. All are floats, but for those on the way to an embedding."""
        return "int32" if self.original(blob) in self._indices else "float32"


def _layers(text: bytes) -> list[ParamLayer]:
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if not lines or lines[0] != [_MAGIC]:
        has_a_mark = bool(lines) and lines[0][0].endswith(_MAGIC)
        reason = ", but with a byte order mark, which ncnn does not read" if has_a_mark else ""
        raise BadFile(f"it does not start with ncnn's number {_MAGIC.decode()}{reason}")
    try:
        layer_count, blob_count = map(int, lines[1])
        layers = [_layer([word.decode() for word in line]) for line in lines[2 : 2 + layer_count]]
    except (ValueError, IndexError) as error:
        raise BadFile("one of its lines is cut short or malformed") from error
    if not layers or len(layers) < layer_count:
        raise BadFile(f"it declares {layer_count} layers, and has {len(layers)}")

    written: set[str] = set()
    for layer in layers:
        if not written.issuperset(layer.reads):
            raise BadFile(f"its layer {layer.name} reads a blob that no earlier layer writes")
        written.update(layer.writes)
    if len(written) > blob_count:  # ncnn would write past the end of its list
        raise BadFile(f"it declares {blob_count} blobs, and has {len(written)}")
    return layers


def _layer(words: list[str]) -> ParamLayer:
    op, name, read_count, write_count, *rest = words
    first_write = int(read_count)
    first_parameter = first_write + int(write_count)
    if len(rest) < first_parameter:
        raise ValueError("too few blobs")
    parameters = dict(word.split("=", 1) for word in rest[first_parameter:])
    if not all(parameters.values()):
        raise ValueError("a parameter without a value")
    return ParamLayer(op, name, rest[:first_write], rest[first_write:first_parameter], parameters)
