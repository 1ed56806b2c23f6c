"""Follows a method's instructions, and finds which result each node reads.

A file keeps no names, so a node is called by its op and its number. A view of fixed shape has no instruction:
it only lies where its base does. A tensor that is read where nothing was written is a state.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphcheck.backends.driver import Scale
from graphcheck.backends.executorch import weights
from graphcheck.backends.executorch.kinds import kind_of, short_name
from graphcheck.backends.executorch.program import (
    DelegateCall,
    JumpCall,
    KernelCall,
    MoveCall,
    PteMethod,
    PteTap,
    PteTensor,
    tensors_in,
)
from graphcheck.backends.executorch.weights import PteWeight
from graphcheck.tensors.trace import Op

_CASTS = ("_to_copy", "_to_dim_order_copy")
_NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")


@dataclass
class PteResult:
    """One tensor that a node computes."""

    name: str
    node: str
    op: str
    parents: Sequence[str]
    kind: Op
    tap: PteTap
    scale: Scale | None = None


class MethodGraph:
    """The wiring of one method, whose inputs have the given names.

    Attributes:
        results: By their names, in execution order.
        inputs: Those that are tensors, by their names.
        outputs: The result, input or weight that each of the method's outputs is; None if it is no tensor.
        input_scales: Those of the inputs that are quantized.
        closed: Why the delegates that are one node each are so, and how many there are for each reason.
    """

    def __init__(self, method: PteMethod, input_names: Sequence[str]) -> None:
        self.results: dict[str, PteResult] = {}
        self.weights: dict[str, PteWeight] = {}
        self.input_scales: dict[str, Scale] = {}
        self.closed: collections.Counter[str] = collections.Counter()
        self.has_state = False
        self._method = method
        self._nodes = 0
        self._names: dict[PteTensor, str] = {}  # of what each tensor holds now
        self._last_at: dict[tuple[int, int], PteTensor] = {}  # the tensor that was last written to each place
        self.inputs: dict[str, PteTensor] = {}
        for name, value in zip(input_names, method.inputs, strict=True):
            if isinstance(value, PteTensor):
                self.inputs[name] = value
                self._write(value, name)

        branching = _branching_ranges(method)
        position = 0
        while position < len(method.instructions):
            if position in branching:
                self._add_branches(position, branching[position])
            else:
                self._follow(position)
            position = branching.get(position, position + 1)
        self.outputs = [
            self._read(value, position) if isinstance(value, PteTensor) else None for value in method.outputs
        ]
        for name, scale in self.input_scales.items():
            self._quantize_input(name, scale)

    def _follow(self, position: int) -> None:
        """Add the nodes of an instruction."""
        instruction = self._method.instructions[position]
        if isinstance(instruction, KernelCall) and instruction.results:
            self._add_kernel(instruction, position)
        elif isinstance(instruction, DelegateCall) and instruction.why_closed:
            self._add_closed(instruction, position)
        elif isinstance(instruction, DelegateCall):
            inner_names: dict[PteTensor, str] = {}
            for node in instruction.nodes:
                self._add_inner(node, instruction, position, inner_names)
        elif isinstance(instruction, MoveCall) and isinstance(instruction.source, PteTensor):
            self._names[instruction.target] = self._read(instruction.source, position)

    def _add(self, op: str, parents: Sequence[str], kind: Op, taps: Sequence[PteTap]) -> list[PteResult]:
        """Add a node, and return its results."""
        self._nodes += 1
        node = f"{short_name(op).lstrip('_')}#{self._nodes}"
        results = []
        for number, tap in enumerate(taps):
            result = PteResult(f"{node}:{number}" if number else node, node, op, parents, kind, tap)
            self.results[result.name] = result
            results.append(result)
            if not tap.is_inside:
                self._write(tap.tensor, result.name)
        return results

    def _write(self, tensor: PteTensor, name: str) -> None:
        self._names[tensor] = name
        if tensor.place and tensor.size:
            self._last_at[tensor.place] = tensor

    def _read(self, tensor: PteTensor, position: int) -> str:
        """Return the name of what a tensor holds before an instruction."""
        if tensor not in self._names:
            base = self._base_of(tensor)
            if tensor.data is not None:
                self._names[tensor] = self._add_weight(weights.as_declared(tensor))
            elif base is not None:
                (view,) = self._add("view", [self._names[base]], kind_of("view"), [PteTap(position, tensor)])
                self._inherit_scale(view)
            else:
                self.has_state |= tensor.size > 0
                self._add("state", [], Op.OTHER, [PteTap(position, tensor)])
        return self._names[tensor]

    def _base_of(self, tensor: PteTensor) -> PteTensor | None:
        """Return the tensor of which an unwritten one is a view, if there is one."""
        base = self._last_at.get(tensor.place) if tensor.place else None
        return base if base and (base.size, base.dtype) == (tensor.size, tensor.dtype) else None

    def _add_weight(self, weight: PteWeight) -> str:
        name = f"constant#{len(self.weights)}"
        self.weights[name] = weight
        return name

    def _add_kernel(self, call: KernelCall, position: int) -> None:
        op, kind = short_name(call.op), kind_of(call.op)
        scaled = weights.as_scaled_by(call)
        if scaled and not scaled.gathered:
            self._write(call.results[0], self._add_weight(scaled))
            return

        is_in_place = op.endswith("_")
        read = [tensor for tensor in tensors_in(call.operands) if is_in_place or tensor not in call.results]
        if scaled:  # a weight that is quantized rounds no activation
            parents, kind = [self._add_weight(scaled), self._read(read[-1], position)], Op.OTHER
        else:
            parents = [self._read(tensor, position) for tensor in read]
        if op == "embedding" and parents[0] in self.weights:
            self.weights[parents[0]] = dataclasses.replace(self.weights[parents[0]], gathered=True)
        if op in _CASTS and read[0].dtype == call.results[0].dtype:
            kind = Op.REARRANGES

        results = self._add(call.op, parents, kind, [PteTap(position + 1, tensor) for tensor in call.results])
        first = results[0]
        has_one_scale = op.endswith("quantize_per_tensor") and isinstance(call.operands[1], float)
        if is_in_place:
            self._write(read[0], first.name)
        if has_one_scale and op == "quantize_per_tensor":
            first.kind, first.scale = Op.QUANTIZES, _scale_of(call, call.results[0])
        elif has_one_scale:
            first.kind, first.scale = Op.DEQUANTIZES, _scale_of(call, read[0])
            self._learn_scale(parents[0], first.scale)
        else:
            self._inherit_scale(first)

    def _add_inner(
        self, node: KernelCall, call: DelegateCall, position: int, names: dict[PteTensor, str]
    ) -> None:
        """Add a node of a delegate, given the `names` of the tensors that it has inside so far."""
        read = list(tensors_in(node.operands))
        for tensor in read:
            if tensor in names:
                continue
            if tensor.argument is None:
                names[tensor] = self._add_weight(weights.as_declared(tensor))
            else:
                names[tensor] = self._read(call.arguments[tensor.argument], position)
                if tensor.scale:
                    self._learn_scale(names[tensor], tensor.scale)

        first = node.results[0]
        kind, scale = kind_of(node.op), first.scale
        if node.op == "XNNConvert" and first.scale and not read[0].scale:
            kind = Op.QUANTIZES
        elif node.op == "XNNConvert" and read[0].scale and not first.scale:
            kind, scale = Op.DEQUANTIZES, read[0].scale
        elif first.is_rounded_at_run_time:
            kind = Op.QUANTIZED
        elif Op.PRODUCT in kind and read[-1].dtype == "int32":
            kind |= Op.SCALED_BIAS

        taps = []
        for tensor in node.results:
            if tensor.argument is None:
                taps.append(PteTap(position, tensor, is_inside=True))
            else:
                taps.append(PteTap(position + 1, call.arguments[tensor.argument]))
        results = self._add(node.op, [names[tensor] for tensor in read], kind, taps)
        results[0].scale = scale
        names.update(zip(node.results, (result.name for result in results), strict=True))

    def _add_closed(self, call: DelegateCall, position: int) -> None:
        """Add a delegate as one node. Its outputs start with the first argument that holds nothing yet."""
        self.closed[f"{call.backend}, as {call.why_closed}"] += 1
        arguments = list(tensors_in(call.arguments))
        parents = []
        for tensor in arguments[:-1]:
            if tensor not in self._names and tensor.data is None and not self._base_of(tensor):
                break
            parents.append(self._read(tensor, position))
        taps = [PteTap(position + 1, tensor) for tensor in arguments[len(parents) :]]
        self._add(call.backend, parents, Op.OTHER, taps)
        self.has_state = True  # for all that is known

    def _add_branches(self, start: int, end: int) -> None:
        """Add a condition or a loop as one node, since its own instructions do not run exactly once."""
        inside = _tensors_of(self._method.instructions[start:end])
        later = {*_tensors_of(self._method.instructions[end:]), *tensors_in(self._method.outputs)}
        known = [tensor for tensor in inside if tensor in self._names or tensor.data is not None]
        parents = [self._read(tensor, start) for tensor in known]
        for call in self._method.instructions[start:end]:
            for node in call.nodes if isinstance(call, DelegateCall) else ():
                constants = [tensor for tensor in tensors_in(node.operands) if tensor.data is not None]
                parents += [self._add_weight(weights.as_declared(tensor)) for tensor in constants]

        moved = {step.target for step in self._method.instructions[start:end] if isinstance(step, MoveCall)}
        made = [tensor for tensor in inside if tensor not in known and (tensor in later or tensor in moved)]
        self._add("branches", parents, Op.BRANCHES, [PteTap(end, tensor) for tensor in made])
        self.has_state = True  # likewise

    def _inherit_scale(self, result: PteResult) -> None:
        """Give integers that are only rearranged the scale that they had."""
        if Op.REARRANGES in result.kind and result.tap.tensor.dtype in _NARROW_INTEGERS:
            source = self.results.get(result.parents[0])
            result.scale = source.scale if source else self.input_scales.get(result.parents[0])

    def _learn_scale(self, name: str, scale: Scale) -> None:
        """Note the scale with which integers are read, unless it is known with which they were written."""
        while name in self.results and self.results[name].scale is None:
            result = self.results[name]
            result.scale = scale
            if Op.REARRANGES not in result.kind:
                return
            name = result.parents[0]
        if name in self.inputs:
            self.input_scales.setdefault(name, scale)

    def _quantize_input(self, name: str, scale: Scale) -> None:
        """Put a node between the real numbers that are fed and the integers that the file takes."""
        integers = f"{name} as integers"
        for result in self.results.values():
            result.parents = [integers if parent == name else parent for parent in result.parents]
        first = PteResult(
            integers, integers, "quantize", [name], Op.QUANTIZES, PteTap(0, self.inputs[name]), scale
        )
        self.results = {integers: first, **self.results}


def _scale_of(call: KernelCall, integers: PteTensor) -> Scale:
    """Return the scale of a kernel that quantizes or dequantizes a whole tensor."""
    _, step, zero_point, *_ = call.operands
    return Scale(step, zero_point, integers.dtype)


def _branching_ranges(method: PteMethod) -> dict[int, int]:
    """Return where each run of instructions ends that jumps lead over, by where it starts."""
    spans = []
    for position, instruction in enumerate(method.instructions):
        if isinstance(instruction, JumpCall):
            spans.append((min(position, instruction.destination), max(position + 1, instruction.destination)))
    ends: dict[int, int] = {}
    current = None
    for start, end in sorted(spans):
        if current is None or start >= ends[current]:
            current = start
        ends[current] = max(end, ends.get(current, 0))
    return ends


def _tensors_of(instructions: Sequence[Any]) -> list[PteTensor]:
    """Return the method's tensors that some instructions read or write, each once."""
    values: list[Any] = []
    for instruction in instructions:
        if isinstance(instruction, KernelCall):
            values += [*instruction.operands, *instruction.results]
        elif isinstance(instruction, DelegateCall):
            values += instruction.arguments
        elif isinstance(instruction, MoveCall):
            values += instruction
    return list(dict.fromkeys(tensors_in(values)))
