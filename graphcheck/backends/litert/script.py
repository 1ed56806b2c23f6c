"""Runs a `.tflite` file in LiteRT's interpreter."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def interpreter_for(source: str | bytes, *, plain: bool, keeps_all: bool = False) -> Any:
    """Return an interpreter of a path or a file's content, at the defaults or else without XNNPACK."""
    options: dict[str, Any] = {"model_path" if isinstance(source, str) else "model_content": source}
    if plain:
        options["experimental_op_resolver_type"] = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    if keeps_all:
        options["experimental_preserve_all_tensors"] = True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")  # that it takes memory
        return Interpreter(**options)


def invoke(interpreter: Any, signature: str | None, feeds: Mapping[int, np.ndarray]) -> None:
    """Run a signature, or else the first subgraph. The feeds are real numbers, by their tensors' indices."""
    if signature is not None:
        runner = interpreter.get_signature_runner(signature)
        ports = runner.get_input_details()
        runner(**{name: _as_fed(feeds[port["index"]], port) for name, port in ports.items()})
        return

    ports = interpreter.get_input_details()
    for port in ports:
        if feeds[port["index"]].shape != tuple(port["shape"]):
            interpreter.resize_tensor_input(port["index"], feeds[port["index"]].shape)
    interpreter.allocate_tensors()
    for port in ports:
        if feeds[port["index"]].size:
            interpreter.set_tensor(port["index"], _as_fed(feeds[port["index"]], port))
    interpreter.invoke()


def _as_fed(array: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    step, zero_point = port["quantization"]
    if step and np.issubdtype(port["dtype"], np.integer):
        return quantized(array, step, zero_point, port["dtype"])
    return np.asarray(array, order="C")


def quantized(array: np.ndarray, step: float, zero_point: int, dtype: Any) -> np.ndarray:
    """Return the integers that come nearest to some real numbers."""
    integers = np.iinfo(dtype)
    steps = np.round(np.nan_to_num(array).astype(np.float64) / step)
    return np.asarray(np.clip(steps + zero_point, integers.min, integers.max), dtype, order="C")


def real_numbers(array: np.ndarray, step: float, zero_point: int) -> np.ndarray:
    """Return what the integers of a quantized tensor stand for, and any other tensor as it is."""
    if not step or array.dtype.kind not in "iu":
        return array
    return np.asarray((array.astype(np.float32) - np.float32(zero_point)) * np.float32(step))


def read(interpreter: Any, subgraph: int, index: int) -> np.ndarray:
    """Return a copy of a tensor."""
    try:
        return np.asarray(interpreter.get_tensor(index, subgraph))
    except ValueError:  # an empty tensor may have no memory
        details = _details(interpreter, subgraph, index)
        if details["shape"].all():
            raise
        return np.zeros(details["shape"], details["dtype"])


def _details(interpreter: Any, subgraph: int, index: int) -> Mapping[str, Any]:
    return {details["index"]: details for details in interpreter.get_tensor_details(subgraph)}[index]


def run(
    path: str, tensor: str, feeds: Mapping[str, np.ndarray], device: str | None, plain: bool
) -> np.ndarray:
    """Return one tensor in real numbers. `tensor` says in JSON where it lies, and where the feeds go."""
    place = json.loads(tensor)
    interpreter = interpreter_for(str(path), plain=plain, keeps_all=not place["is_output"])
    invoke(interpreter, place["signature"], dict(zip(place["inputs"], feeds.values(), strict=True)))
    step, zero_point = _details(interpreter, place["subgraph"], place["index"])["quantization"]
    return real_numbers(read(interpreter, place["subgraph"], place["index"]), step, zero_point)
