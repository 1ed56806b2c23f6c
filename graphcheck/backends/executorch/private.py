"""All that is known here of ExecuTorch beyond its public API: where its schemas lie, and what they hold.

To tap a file, tensors are made further outputs of its method. A kernel's result is copied by an instruction
that is put in after it, so the memory plan stays as it is. A value inside an XNNPACK delegate becomes one
of that delegate's outputs. The public API then runs the changed file like any other.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib.resources
import json
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.backends.driver import BadFile, Scale
from graphcheck.backends.executorch import flat
from graphcheck.backends.executorch.flat import FlatSchema, FlatTable, NewTable, new
from graphcheck.backends.executorch.program import (
    DTYPES,
    DelegateCall,
    JumpCall,
    KernelCall,
    MoveCall,
    PteMethod,
    PteTap,
    PteTensor,
)

MOST_TAPS_INSIDE = 3072  # at once; the runtime refuses a delegate with over 4096 arguments

_PROGRAM = "exir/_serialize/program.fbs"
_WEIGHTS = "extension/flat_tensor/serialize/flat_tensor.fbs"
_XNNPACK = "backends/xnnpack/serialization/schema.fbs"
_SCALAR_TYPES = "exir/_serialize/scalar_type.fbs"

# Each header has a mark and its own length, and then places and sizes.
_PROGRAM_HEADER = struct.Struct("<4sIQQQ")  # the flatbuffer's size; the segments' place and size
_WEIGHTS_HEADER = struct.Struct("<4sIQQQQ")  # the flatbuffer's place and size; the segments'
_XNNPACK_HEADER = struct.Struct("<4x4sHIIIQ")  # the flatbuffer's place and size; the constants'
_HEADER_PLACE = 8  # of the first two, which lie inside their flatbuffers

_IN_A_SEGMENT = _EXTERNAL = _BOUNDED = 1  # of DataLocation, TensorDataLocation and TensorShapeDynamism
_XNN_OUTPUT = 2  # a value's flag
_XNN_DTYPES = {1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int32", 6: "int8", 7: "int32"}
_XNN_DTYPES |= {8: "int4", 10: "int4", 12: "int32", 14: "bfloat16"}
_SCALAR_TYPE = {dtype: number for number, dtype in DTYPES.items()}


@functools.cache
def _schema(name: str) -> FlatSchema:
    package = importlib.resources.files("executorch")
    return FlatSchema("\n".join(package.joinpath(each).read_text("utf-8") for each in (_SCALAR_TYPES, name)))


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _segments(root: FlatTable, data: memoryview, path: Path) -> list[memoryview]:
    """Return the segments of a file, given what follows its flatbuffer."""
    segments = []
    for segment in root["segments"]:
        segments.append(data[segment["offset"] :][: segment["size"]])
        if len(segments[-1]) < segment["size"]:
            raise BadFile(f"{path.name} is cut short")
    return segments


def named_data_in(path: Path) -> dict[str, memoryview]:
    """Return the contents of a `.ptd` file, by their keys."""
    if path.stat().st_size < _HEADER_PLACE + _WEIGHTS_HEADER.size:
        raise BadFile(f"{path.name} is cut short")
    data = _mapped(path)
    mark, _, _, _, start, size = _WEIGHTS_HEADER.unpack_from(data, _HEADER_PLACE)
    if mark != b"FH01" or start + size > len(data):
        raise BadFile(f"{path.name} is cut short, or of another format")
    root = _schema(_WEIGHTS).root("FlatTensor", data)
    segments = _segments(root, data[start:], path)
    return {entry["key"]: segments[entry["segment_index"]] for entry in root["named_data"]}


class PteFile:
    """A `.pte` file that the runtime has verified.

    Attributes:
        named_data: The constants that are known by a key. Those of a `.ptd` file are to be added.
        missing: The keys that `method` last looked for in vain.
    """

    def __init__(self, path: Path) -> None:
        data = _mapped(path)
        mark, _, size, start, _ = _PROGRAM_HEADER.unpack_from(data, _HEADER_PLACE)
        if mark != b"eh00":  # it has no segments
            size = start = len(data)
        self._root = _schema(_PROGRAM).root("Program", data[:size])
        self._tail = data[start or size :]
        self._segments = _segments(self._root, self._tail, path)
        self._plans = {plan["name"]: plan for plan in self._root["execution_plan"]}
        self.named_data = {
            each["key"]: self._segments[each["segment_index"]] for each in self._root["named_data"]
        }
        self.missing: set[str] = set()

    def method(self, name: str) -> PteMethod:
        plan = self._plans[name]
        self.missing = set()
        tables = [value["val"] for value in plan["values"]]
        values = [self._value(index, table) for index, table in enumerate(tables)]
        for index, table in enumerate(tables):
            if table.type.endswith("TensorList"):
                values[index] = [values[item] for item in table["items"] if item >= 0]

        (chain,) = plan["chains"]
        ops = [operator["name"] for operator in plan["operators"]]
        delegates = plan["delegates"]
        instructions: list[KernelCall | DelegateCall | JumpCall | MoveCall | None] = []
        for step in (instruction["instr_args"] for instruction in chain["instructions"]):
            if step.type == "KernelCall":
                *operands, returned = (values[index] for index in step["args"])
                results = returned if isinstance(returned, list) else [returned]
                tensors = [result for result in results if isinstance(result, PteTensor)]
                instructions.append(KernelCall(ops[step["op_index"]], operands, tensors))
            elif step.type == "DelegateCall":
                arguments = [values[index] for index in step["args"]]
                instructions.append(self._delegate_call(delegates[step["delegate_index"]], arguments))
            elif step.type == "JumpFalseCall":
                instructions.append(JumpCall(step["destination_instruction"]))
            elif step.type == "MoveCall":
                instructions.append(MoveCall(values[step["move_from"]], values[step["move_to"]]))
            else:
                instructions.append(None)

        trees = plan["container_meta_type"]
        return PteMethod(
            name,
            [values[index] for index in plan["inputs"]],
            [values[index] for index in plan["outputs"]],
            instructions,
            _keys_of(trees and trees["encoded_inp_str"]),
            _keys_of(trees and trees["encoded_out_str"]),
        )

    def _value(self, index: int, table: FlatTable) -> Any:
        """Return a tensor, a number or a string; None for anything else."""
        if table.type in ("Int", "Bool", "Double", "String"):
            return table[f"{table.type.lower()}_val"]
        if table.type != "Tensor":
            return None
        order, planned = tuple(table["dim_order"]), table["allocation_info"]
        place = None
        if planned:
            place = (planned["memory_id"], planned["memory_offset_high"] << 32 | planned["memory_offset_low"])
        data = self._data_of(table)
        return PteTensor(
            index=index,
            dtype=DTYPES.get(table["scalar_type"], ""),
            shape=table["sizes"],
            order=() if order == tuple(sorted(order)) else order,
            is_dynamic=bool(table["shape_dynamism"]),
            place=place,
            data=None if planned else data,  # a state's first value is no constant
        )

    def _data_of(self, tensor: FlatTable) -> memoryview | None:
        """Return the bytes at which a constant starts."""
        extra, index = tensor["extra_tensor_info"], tensor["data_buffer_idx"]
        if extra and extra["location"] == _EXTERNAL:
            return self._named(extra["fully_qualified_name"])
        if not index or tensor["allocation_info"]:
            return None
        if self._constant_offsets:
            return self._segments[self._root["constant_segment"]["segment_index"]][
                self._constant_offsets[index] :
            ]
        return self._root["constant_buffer"][index]["storage"]

    @functools.cached_property
    def _constant_offsets(self) -> Sequence[int]:
        segment = self._root["constant_segment"]
        return segment["offsets"] if segment else ()

    def _named(self, key: str) -> memoryview:
        if key not in self.named_data:
            self.missing.add(key)
        return self.named_data.get(key, memoryview(b""))

    def _delegate_call(self, delegate: FlatTable, arguments: list[Any]) -> DelegateCall:
        backend = delegate["id"]
        if backend != "XnnpackBackend":
            return DelegateCall(backend, arguments, why_closed="only XNNPACK's can be opened")
        try:
            return DelegateCall(backend, arguments, list(self._nodes(*self._xnn_graph(delegate))))
        except (LookupError, ValueError, OSError, struct.error) as error:  # such as an op of a later version
            return DelegateCall(backend, arguments, why_closed=f"it could not be read ({error!r})")

    def _xnn_graph(self, delegate: FlatTable) -> tuple[FlatTable, memoryview]:
        """Return a delegate's graph, and the constants that follow it."""
        where = delegate["processed"]
        if where["location"] == _IN_A_SEGMENT:
            data = self._segments[where["index"]]
        else:
            data = self._root["backend_delegate_data"][where["index"]]["data"]
        mark, _, start, size, constants, _ = _XNNPACK_HEADER.unpack_from(data)
        if mark != b"XH00":
            raise ValueError(f"its header is {mark!r}")
        return _schema(_XNNPACK).root("XNNGraph", data[start : start + size]), data[constants:]

    def _nodes(self, graph: FlatTable, tail: memoryview) -> Iterator[KernelCall]:
        constants: list[memoryview | None] = [None]
        for entry in graph["constant_data"][1:]:
            key = entry["named_key"]
            constants.append(self._named(key) if key else tail[entry["offset"] :][: entry["size"]])
        tensors = [_xnn_tensor(value["xvalue_union"], constants) for value in graph["xvalues"]]
        by_id = {tensor.index: tensor for tensor in tensors}

        for node in (each["xnode_union"] for each in graph["xnodes"]):
            ids = [name for name in node.fields if name.endswith("_id")]
            operands = [by_id.get(node[name]) for name in ids if not name.startswith("output")]
            if node.variant.startswith("XNNConcatenate"):  # its table has room for five
                operands = operands[: int(node.variant[-1])]
            yield KernelCall(
                node.variant, operands, [by_id[node[name]] for name in ids if name.startswith("output")]
            )

    def tapped(self, name: str, taps: Mapping[PteTap, int | None]) -> bytes:
        """Return a file whose method has these further outputs, in their order.

        Each comes with the number of elements that it needs room for, or with None if it has its own shape.
        """
        plan = self._plans[name]
        values, arenas = plan["values"], list(plan["non_const_buffer_sizes"]) or [0]
        arenas.append(0)
        outputs = {}
        for tap, room in taps.items():
            outputs[tap] = len(values)
            values.append(new("EValue", val=_planned(tap.tensor, room, len(arenas) - 1, arenas[-1])))
            size = (tap.tensor.size if room is None else room) * tap.tensor.bits // 8
            arenas[-1] += size + -size % flat.ALIGNMENT + flat.ALIGNMENT  # XNNPACK reads past the end

        (chain,) = plan["chains"]
        instructions, delegates, segments = chain["instructions"], plan["delegates"], self._root["segments"]
        tail: list[bytes | memoryview] = [self._tail, bytes(-len(self._tail) % flat.ALIGNMENT)]
        inside: dict[int, list[PteTap]] = collections.defaultdict(list)
        copies: dict[int, list[NewTable]] = collections.defaultdict(list)
        for tap, output in outputs.items():
            if tap.is_inside:
                inside[tap.position].append(tap)
            else:
                copy = new(
                    "KernelCall", op_index=len(plan["operators"]), args=[tap.tensor.index, output, output]
                )
                copies[tap.position].append(new("Instruction", instr_args=copy))

        # Two calls may share a delegate, so each gets one of its own, and the old ones are left unloaded.
        loaded: list[FlatTable | NewTable] = []
        for position, step in enumerate(each["instr_args"] for each in instructions):
            if step.type != "DelegateCall":
                continue
            delegate, arguments, own = delegates[step["delegate_index"]], step["args"], inside[position]
            if own:
                blob = _opened(*self._xnn_graph(delegate), [tap.tensor for tap in own], len(arguments))
                where = new("BackendDelegateDataReference", location=_IN_A_SEGMENT, index=len(segments))
                segments = [*segments, new("DataSegment", offset=sum(map(len, tail)), size=len(blob))]
                tail.append(blob)
                delegate = delegate.changed(processed=where)
            call = step.changed(delegate_index=len(loaded), args=[*arguments, *map(outputs.get, own)])
            instructions[position] = new("Instruction", instr_args=call)
            loaded.append(delegate)

        plan = plan.changed(
            values=values,
            outputs=[*plan["outputs"], *outputs.values()],
            chains=[chain.changed(instructions=_interleaved(instructions, copies), stacktrace=[])],
            operators=[*plan["operators"], new("Operator", name="aten::alias_copy", overload="out")],
            delegates=loaded,
            non_const_buffer_sizes=arenas,
        )
        head = flat.rewritten(
            self._root.changed(execution_plan=[plan], segments=segments), _PROGRAM_HEADER.size
        )
        header = (b"eh00", _PROGRAM_HEADER.size, len(head), len(head), sum(map(len, tail)))
        _PROGRAM_HEADER.pack_into(head, _HEADER_PLACE, *header)
        return b"".join([head, *tail])


def _keys_of(tree: str | None) -> list[str]:
    """Return for each leaf of a written pytree the key under which it lies, or ""."""

    def keys(node: dict[str, Any], key: object) -> Iterator[str]:
        children = node["children_spec"]
        if node["type"] is None:
            yield key if isinstance(key, str) else ""
        context = node["context"]
        own = json.loads(context) if isinstance(context, str) and context.startswith("[") else ()
        for position, child in enumerate(children):
            yield from keys(child, own[position] if len(own) == len(children) else "")

    return list(keys(json.loads(tree)[1], "")) if tree and tree.startswith("[") else []


def _xnn_tensor(value: FlatTable, constants: Sequence[memoryview | None]) -> PteTensor:
    is_quantized = value.type == "XNNQuantizedTensorValue"
    table = value["tensor_value"] if is_quantized else value
    tensor = PteTensor(
        index=table["id_out"],
        dtype=_XNN_DTYPES.get(table["datatype"], ""),
        shape=table["dims"],
        data=constants[table["constant_buffer_idx"]],
        argument=table["external_id"] if table["flags"] else None,
    )
    if not is_quantized:
        return tensor
    grid = value["quant_params"]
    if grid.type == "PerTensorQuant":
        return dataclasses.replace(tensor, scale=Scale(grid["scale"], grid["zero_point"], tensor.dtype))
    if grid.type == "PerTokenDynamicQuant":
        return dataclasses.replace(tensor, is_rounded_at_run_time=True)
    stored = constants[grid["scale_buffer_idx"]]
    if stored is None:
        steps = np.array(grid["scale"], np.float32)
    elif grid.type == "PerChannelGroupQuant":  # in bfloat16
        steps = (np.frombuffer(stored, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        steps = np.frombuffer(stored, np.float32)
    steps = steps[: grid["num_scales"] or None]
    return dataclasses.replace(tensor, steps=steps, channel_axis=grid["channel_dim"])


def _planned(like: PteTensor, room: int | None, arena: int, offset: int) -> NewTable:
    """Return a tensor in an arena. One with `room` takes any shape that has no more elements."""
    rank = len(like.shape)
    high, low = divmod(offset, 1 << 32)
    return new(
        "Tensor",
        scalar_type=_SCALAR_TYPE[like.dtype],
        sizes=like.shape if room is None else [room, *[1] * rank][:rank],
        dim_order=like.order or range(rank),
        allocation_info=new(
            "AllocationDetails", memory_id=arena, memory_offset_low=low, memory_offset_high=high
        ),
        shape_dynamism=0 if room is None else _BOUNDED,
    )


def _opened(
    graph: FlatTable, constants: memoryview, tensors: Sequence[PteTensor], first_argument: int
) -> bytes:
    """Return a delegate that writes some of its tensors to further arguments."""
    arguments = {tensor.index: first_argument + number for number, tensor in enumerate(tensors)}
    values = graph["xvalues"]
    for position, value in enumerate(each["xvalue_union"] for each in values):
        is_quantized = value.type == "XNNQuantizedTensorValue"
        table = value["tensor_value"] if is_quantized else value
        if table["id_out"] in arguments:
            output = table.changed(flags=_XNN_OUTPUT, external_id=arguments[table["id_out"]])
            values[position] = new(
                "XValue", xvalue_union=value.changed(tensor_value=output) if is_quantized else output
            )
    output_ids = [*graph["output_ids"], *arguments]
    body = flat.rewritten(
        graph.changed(xvalues=values, num_externs=first_argument + len(tensors), output_ids=output_ids)
    )
    start = flat.ALIGNMENT
    header = _XNNPACK_HEADER.pack(
        b"XH00", _XNNPACK_HEADER.size, start, len(body), start + len(body), len(constants)
    )
    return b"".join([flat.padded(header), body, flat.padded(constants)])


def _interleaved(
    instructions: Sequence[FlatTable | NewTable], copies: Mapping[int, list[NewTable]]
) -> list[FlatTable | NewTable]:
    """Return the instructions with the copies that go before each, and with their jumps corrected."""
    merged: list[FlatTable | NewTable] = []
    arrivals = []  # where the copies before each old instruction start
    places = []  # and where it lies itself
    for position in range(len(instructions) + 1):
        arrivals.append(len(merged))
        merged += copies.get(position, ())
        places.append(len(merged))
        merged += instructions[position : position + 1]

    for position, instruction in enumerate(instructions):
        if isinstance(instruction, FlatTable) and instruction["instr_args"].type == "JumpFalseCall":
            jump = instruction["instr_args"]
            old = jump["destination_instruction"]
            # A loop must not copy again what came before it, whose memory it may have used since.
            destination = arrivals[old] if old > position else places[old]
            merged[places[position]] = new(
                "Instruction", instr_args=jump.changed(destination_instruction=destination)
            )
    return merged
