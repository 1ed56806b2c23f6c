"""Writes the tensors and the op calls of the eager run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphcheck.dumps.checks import DTYPES
from graphcheck.dumps.statistics import summarize
from graphcheck.dumps.writer import Writer
from graphcheck.errors import RunError
from graphcheck.reference.calls import Blank, Slot
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.tensors.convert import dtype_name, to_numpy

Wanted = Callable[[str, str, list[str]], bool]  # asked of a tensor's name, op and modules
_RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "detach", "alias")
_BY_NAME = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class TorchSide:
    """Walks a tape once, holding no more tensors than eager mode would."""

    def __init__(self, tape: Tape, writer: Writer, wanted: Wanted | None) -> None:
        self._tape, self._writer, self._wanted = tape, writer, wanted
        self._records: dict[Value, dict[str, Any]] = {}
        self._sources: dict[Value, list[str]] = {}  # the written tensors that each value is, or is made of
        self._counts: Counter[str] = Counter()
        self.calls: list[dict[str, Any]] = []
        self.outputs: list[str] = []

    def write(self) -> None:
        for value in self._tape.inputs:
            if _has_array(value) and self._is_wanted(value.name, "", []):
                self._add(value, value.name, value.data, "input")
        replay = Replay()
        for step in self._tape.steps:
            operands = replay.get_all(step.inputs)
            results = replay.advance(step)
            if any(result is None for result in results):
                raise RunError(
                    f"{step.op} in {step.site.place} could not be run a second time.",
                    "dump the other side with --side onnx.",
                )
            self._step(step, operands, results)

    def _step(self, step: Step, operands: list[Any], results: list[Any]) -> None:
        parents = list(dict.fromkeys(name for value in step.inputs for name in self._sources.get(value, ())))
        self._sources |= dict.fromkeys(step.outputs, parents)
        if step.op == "output":
            self._output(step, results[0], parents)
            return
        kept = [
            (value, result)
            for value, result in zip(step.outputs, results, strict=True)
            if self._is_layer(value)
        ]
        if not kept:
            return
        module = step.site.module
        node = self._unique(f"{step.site.first_path}/{step.name}" if module else step.name)
        returned = [back.module for value, _ in kept for back in self._tape.returns.get(value, ())]
        if not self._is_wanted(node, step.op, [module, *returned]):
            return
        place = {
            "node": node,
            "op": step.op,
            "module": module,
            "modules": [module],
            "source": step.site.source,
        }
        arguments = None if step.moves or step.call is None else self._arguments(step, operands, place)
        for value, result in kept:
            slot = step.outputs.index(value)
            result = result.reshape(_final_shape(value))
            role = "result" if value.dynamic or not self._tape.inputs else "constant"
            self._add(
                value, f"{node}:{slot}" if slot else node, result, role, **place, parents=self._known(parents)
            )
        if arguments:
            outputs = [_tensor({**self._records[value], "shape": value.shape}) for value, _ in kept]
            self.calls.append({"op": str(step.call.op), "module": module, **arguments, "output": outputs})

    def _output(self, step: Step, tensor: Any, parents: list[str]) -> None:
        source, (value,) = step.inputs[0], step.outputs
        known = self._reshaped(source)
        if known is None or tuple(known["shape"]) != value.shape:
            if not (_has_array(value) and self._is_wanted(value.name, "output", [])):
                return
            name = self._unique(value.name)
            self._add(value, name, tensor, "result", node=name, op="output", parents=self._known(parents))
        self.outputs.append((self._records.get(value) or known or {})["name"])

    def _is_layer(self, value: Value) -> bool:
        """A view counts only where a module returns it; by-products that nothing reads do not."""
        step = value.step
        if step is None or not _has_array(value) or not (value.users or value is step.outputs[0]):
            return False
        if not step.moves:
            return True
        returns = self._tape.returns.get(value, ())
        own = any(back.module == step.site.module and not back.custom for back in returns)
        return (
            own
            and value.dynamic
            and step.name in ("view", "reshape", "unsafe_view")
            and self._only_moved(step)
        )

    def _only_moved(self, step: Step) -> bool:
        """Whether the step is all that its module does, as in `nn.Flatten`."""
        before = step.inputs[0].step
        return before is None or before.site.module != step.site.module

    def _is_wanted(self, name: str, op: str, modules: list[str]) -> bool:
        return self._wanted is None or self._wanted(name, op, modules)

    def _known(self, parents: list[str]) -> list[str] | None:
        """A part of a model is no graph."""
        return parents if self._wanted is None else None

    def _unique(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def _add(self, value: Value, name: str, tensor: Any, role: str, **described: Any) -> None:
        self._records[value] = self._writer.add(name, to_numpy(tensor), role, **described)
        self._sources[value] = [name]

    def _arguments(self, step: Step, operands: list[Any], place: dict[str, Any]) -> dict[str, Any]:
        """Spell a call's arguments as msprobe does."""

        def spell(leaf: Any) -> Any:
            if isinstance(leaf, list | tuple):
                return [spell(item) for item in leaf]
            if isinstance(leaf, Slot):
                value, tensor = step.inputs[leaf.position], operands[leaf.position]
                return spell(tensor.item()) if leaf.scalar else self._operand(value, tensor, place)
            if isinstance(leaf, Blank):
                return _tensor({"dtype": dtype_name(leaf.dtype), "shape": leaf.shape, "statistics": {}})
            if isinstance(leaf, complex):
                return {"type": "complex", "value": [leaf.real, leaf.imag]}
            if isinstance(leaf, bool | int | float | str):
                return {"type": type(leaf).__name__, "value": leaf}
            kind = f"torch.{type(leaf).__name__}" if isinstance(leaf, _BY_NAME) else type(leaf).__name__
            return (
                None
                if leaf is None
                else {"type": kind, "value": str(leaf) if isinstance(leaf, _BY_NAME) else None}
            )

        return {
            "input_args": spell(step.call.args),
            "input_kwargs": {k: spell(v) for k, v in step.call.kwargs.items()},
        }

    def _operand(self, value: Value, tensor: Any, place: dict[str, Any]) -> dict[str, Any]:
        """Refer to the tensor that an op reads. A weight is written here, as its first reader sees it."""
        if not _has_array(value):
            return {"type": "opaque", "value": None}
        if value not in self._records and not value.dynamic and self._wanted is None:
            name, sources = _weight_name(value) or f"{place['node']}/constant", self._sources.get(value, [])
            self._add(value, self._unique(name), tensor, "constant", **{**place, "node": None, "op": None})
            self._sources[value] = sources
        if (base := self._reshaped(value)) is not None:
            return _tensor({**base, "shape": value.shape})
        array: np.ndarray = to_numpy(tensor)
        return _tensor({"dtype": array.dtype.name, "shape": array.shape, "statistics": summarize(array)})

    def _reshaped(self, value: Value) -> dict[str, Any] | None:
        """Return the record of the tensor that `value` is another shape of."""
        while value not in self._records:
            if value.step is None or value.step.name not in _RESHAPES:
                return None
            value = value.step.inputs[0]
        return self._records[value]


def _final_shape(value: Value) -> tuple[int, ...]:
    """`nn.Linear` multiplies a flattened batch; its users know the result by the shape that it returns."""
    if value.step and value.step.name in ("addmm", "mm", "bmm") and len(value.users) == 1:
        (user,) = value.users
        if user.name in ("view", "unsafe_view") and user.site == value.step.site:
            return user.outputs[0].shape
    return value.shape


def _has_array(value: Value) -> bool:
    return not value.opaque and dtype_name(value.dtype) in DTYPES


def _weight_name(value: Value) -> str:
    """`fc.weight`, or `fc.weight/t` for a view of it."""
    moves = []
    while value.step and value.step.moves and value.step.inputs:
        moves.append(value.step.name)
        value = value.step.inputs[0]
    return "/".join([value.name, *reversed(moves)]) if value.name else ""


def _tensor(record: dict[str, Any]) -> dict[str, Any]:
    low, high = (record["statistics"].get(key, 0) for key in ("min", "max"))
    if record["dtype"] == "bool" or "int" in record["dtype"]:
        low, high = map(bool if record["dtype"] == "bool" else int, (low, high))
    spelled = {"type": "torch.Tensor", "dtype": f"torch.{record['dtype']}", "shape": list(record["shape"])}
    return {
        **spelled,
        "Min": low,
        "Max": high,
        **({"data_name": record["name"]} if record.get("file") else {}),
    }
