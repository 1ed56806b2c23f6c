"""Reads what a file declares: its method, ports and precision, and where its weights are.

The runtime's public API tells only the types and sizes of the ports. It serves where `private` fails.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.backends.driver import BadFile, Scale, Traits
from graphcheck.backends.executorch import private
from graphcheck.backends.executorch.graph import MethodGraph
from graphcheck.backends.executorch.program import (
    DTYPES,
    DelegateCall,
    KernelCall,
    PteMethod,
    PteTensor,
    tensors_in,
)
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Op

# By the namespace of their ops. The runtime has them only once their module is imported.
LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}
_FLOATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class PteReading:
    """One file, given the runtime's `Program` of it.

    Attributes:
        file: None if only the public API could read it. There is no `graph` then either.
        outputs: The position among the method's of each tensor that the model returns, by a name for it.
    """

    def __init__(self, path: Path, program: Any) -> None:
        self._notices: list[str] = []
        name = self._method_name(program)
        self.file: private.PteFile | None = None
        self.graph: MethodGraph | None = None
        self.why_unread = ""
        try:
            file = private.PteFile(path)
            self.method = file.method(name)
            self.weights_path = _add_weights(file, path) if file.missing else None
            if self.weights_path:
                self.method = file.method(name)
            self.graph = MethodGraph(self.method, self._input_names)
            self.file = file
        except BadFile:
            raise
        except Exception as error:  # another version may have changed anything
            self.why_unread = f"the file's contents could not be read ({error!r})"
            self.method = _public_method(name, program.metadata(name))
            self.weights_path = next(iter(_beside(path)), None)
            self._notices.append(
                f"Only the ports are known, as {self.why_unread}. So its precision is taken from their "
                "types, and its inputs are fed contiguous; give --precision if the file is quantized."
            )
        self.outputs = self._outputs()

    def _method_name(self, program: Any) -> str:
        """Return `forward`, or else the one method that takes inputs. The others only return settings."""
        names = sorted(program.method_names)
        working = [name for name in names if program.metadata(name).num_inputs()]
        if "forward" not in names and len(working) != 1:
            raise RuntimeError(
                f"it has no method forward, and nothing says which to run of {', '.join(working or names)}"
            )
        chosen = "forward" if "forward" in names else working[0]
        others = [name for name in working if name != chosen]
        if others:
            self._notices.append(f"Only the file's method {chosen} was checked, and not {', '.join(others)}.")
        return chosen

    @property
    def _input_names(self) -> list[str]:
        return _names("input", self.method.input_keys, len(self.method.inputs))

    def _outputs(self) -> dict[str, int]:
        # Inputs that the model changes are returned too, before its own results.
        keys, values = self.method.output_keys, self.method.outputs
        first = max(len(values) - len(keys), 0) if keys else 0
        outputs = {}
        for position, name in enumerate(_names("output", keys, len(values) - first), first):
            if isinstance(values[position], PteTensor):
                outputs[name] = position
            elif values[position] is not None:
                self._notices.append(f"The file's {name} is no tensor, and was not checked.")
        return outputs

    def calling(self) -> dict[str, Any]:
        """Return how the script is to call the file."""
        scales = self.graph.input_scales if self.graph else {}
        inputs: list[dict[str, Any]] = []
        for name, value in zip(self._input_names, self.method.inputs, strict=True):
            if isinstance(value, PteTensor):
                scale = as_pair(scales.get(name))
                inputs.append({"name": name, "dtype": value.dtype, "order": value.order, "scale": scale})
            else:
                inputs.append({"fixed": value})
        spaces = {
            each.op.partition("::")[0] for each in self.method.instructions if isinstance(each, KernelCall)
        }
        if self.graph is None:
            spaces.add("quantized_decomposed")
        return {
            "method": self.method.name,
            "weights": self.weights_path and str(self.weights_path),
            "libraries": [library for space, library in LIBRARIES.items() if space in spaces],
            "inputs": inputs,
        }

    def scale_of(self, name: str | None) -> Scale | None:
        """Return that of a result, if it has one."""
        return self.graph.results[name].scale if self.graph and name in self.graph.results else None

    def output_scale(self, position: int) -> Scale | None:
        return self.scale_of(self.graph.outputs[position]) if self.graph else None

    def traits(self) -> Traits:
        graph, method = self.graph, self.method
        ports, notices = [], list(self._notices)
        for name, value in zip(self._input_names, method.inputs, strict=True):
            if isinstance(value, PteTensor):
                ports.append(_port(name, value, is_quantized=bool(graph and name in graph.input_scales)))
            elif value is not None:
                notices.append(f"The file takes only {value!r} for its {name}, and was given that.")
        for reason, count in graph.closed.items() if graph else ():
            notices.append(
                f"Neither layers nor precision are known inside {count} of the file's delegates, for "
                f"{reason}. Give --precision if they compute in less than fp32."
            )

        results = list(graph.results.values()) if graph else []
        tensors = [
            *tensors_in(method.inputs),
            *tensors_in(method.outputs),
            *(each.tap.tensor for each in results),
        ]
        dtypes = {tensor.dtype for tensor in tensors}
        # numpy lacks bfloat16, and unread layers show nothing, so there the limits must hold everywhere.
        computed = "bf16" if "bfloat16" in dtypes else "fp32"
        if graph is None and computed == "fp32" and "float16" in dtypes:
            computed = "fp16"
        if computed != "fp32":
            notices.append(f"The file computes in {computed}.")
        return Traits(
            inputs=ports,
            outputs=list(self.outputs),
            named_outputs=[name for name in self.outputs if name in method.output_keys],
            floats=_narrowest_common(
                [each.tensor for each in graph.weights.values()] if graph else [], tensors
            ),
            quantized=_quantized(graph) if graph else None,
            computed=computed,
            rough=any(each.op.startswith("XNN") and each.tap.tensor.dtype == "float16" for each in results),
            is_plain=bool(graph) and not any(isinstance(each, DelegateCall) for each in method.instructions),
            hides_fixed_axes=True,
            notices=notices,
        )


def as_pair(scale: Scale | None) -> tuple[float, int] | None:
    """Return a scale as the script takes it."""
    return (scale.step, scale.zero_point) if scale else None


def _names(noun: str, keys: Sequence[str], count: int) -> list[str]:
    """Return a name for each port: its key if it has one of its own, or else its position."""
    keys = keys if len(keys) == count else [""] * count
    return [key if key and keys.count(key) == 1 else f"{noun} {place}" for place, key in enumerate(keys)]


def _port(name: str, tensor: PteTensor, *, is_quantized: bool) -> Port:
    """Return an input's port. A file says that a tensor is dynamic, but not along which axes."""
    if not tensor.dtype:
        raise RuntimeError(f"its {name} has a type that cannot be fed")
    dtype = np.dtype("float32" if is_quantized or tensor.dtype == "bfloat16" else tensor.dtype)
    if not tensor.is_dynamic:
        return Port(name, dtype, tensor.shape)
    shape = tuple(None if size > 1 else size for size in tensor.shape)
    return Port(name, dtype, shape, tuple(size if size > 1 else None for size in tensor.shape))


def _narrowest_common(weights: Sequence[PteTensor], others: Sequence[PteTensor]) -> str:
    """Return the 16-bit type of most float weights or of most other floats, or else "fp32".

    XNNPACK keeps the weights of an fp16 convolution in float32.
    """
    for tensors in (weights, others):
        elements: collections.Counter[str] = collections.Counter()
        for tensor in tensors:
            if tensor.dtype in _FLOATS:
                elements[_FLOATS[tensor.dtype]] += tensor.size
        for name, _ in elements.most_common(1):
            if name != "fp32":
                return name
    return "fp32"


def _quantized(graph: MethodGraph) -> str | None:
    """Return the coarsest precision of a weight or an activation that is quantized."""
    bits = {weight.bits for weight in graph.weights.values() if weight.bits}
    if any(result.scale or Op.QUANTIZED in result.kind for result in graph.results.values()):
        bits.add(8)
    if not bits:
        return None
    return "int8" if min(bits) == 8 else "int4"


def _beside(path: Path) -> list[Path]:
    """Return the `.ptd` files in a file's folder, its namesake first."""
    found = [other for other in path.parent.iterdir() if other.suffix.lower() == ".ptd" and other.is_file()]
    return sorted(found, key=lambda other: (other.stem != path.stem, other.name))


def _add_weights(file: private.PteFile, path: Path) -> Path:
    """Give a file what it misses from the one `.ptd` file beside it that has it all, and return that."""
    fitting = {}
    faults = []
    for other in _beside(path):
        try:
            contents = private.named_data_in(other)
        except BadFile as error:
            if other.stem == path.stem:
                raise
            faults.append(f"; {error}")
            continue
        if file.missing <= contents.keys():
            fitting[other] = contents
    if not fitting:
        raise BadFile(f"it keeps its weights apart, and no one .ptd file beside it has them{''.join(faults)}")
    chosen = next(iter(fitting))
    if len(fitting) > 1 and chosen.stem != path.stem:
        names = ", ".join(other.name for other in fitting)
        raise BadFile(f"its weights may be those of {names}; call the right one {path.stem}.ptd")
    file.named_data |= fitting[chosen]
    return chosen


def _public_method(name: str, metadata: Any) -> PteMethod:
    """Return a method's ports. Any of their sizes may be the end of a dynamic axis."""

    def tensor(describe: Callable[[int], Any], position: int) -> PteTensor:
        info = describe(position)
        return PteTensor(
            index=position, dtype=DTYPES.get(info.dtype(), ""), shape=info.sizes(), is_dynamic=True
        )

    inputs = [tensor(metadata.input_tensor_meta, position) for position in range(metadata.num_inputs())]
    outputs: list[PteTensor | str] = []
    for position in range(metadata.num_outputs()):
        try:
            outputs.append(tensor(metadata.output_tensor_meta, position))
        except (IndexError, RuntimeError):
            outputs.append("no tensor")
    return PteMethod(name, inputs, outputs)
