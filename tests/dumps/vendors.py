"""Writes dumps as the vendors' tools do, from their documented formats, for tests and benchmarks."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np

from graphcheck.layouts import to_device

CANN_DTYPES = {
    "float32": 1,
    "float16": 2,
    "int8": 3,
    "uint8": 4,
    "int32": 7,
    "int64": 8,
    "bool": 11,
    "float64": 12,
}
CANN_FORMATS = {"NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "FRACTAL_NZ": 29}
START = 1_741_946_400_000_000


@dataclasses.dataclass
class Op:
    name: str
    kind: str
    inputs: list
    outputs: list
    module: str = ""
    tensors: tuple = ()  # the ONNX names of its outputs


def usual_layout(array):
    if array.dtype != np.float16 or array.ndim < 2:
        return "ND"
    return "NC1HWC0" if array.ndim == 4 else "FRACTAL_NZ"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def cann_tensor(is_output, dtype, layout, shape, size, original=None):
    """One input or output of a header; the numbers are the caller's, so that they can lie."""
    size_field, original_field = (6, 7) if is_output else (5, 6)
    body = field(1, dtype) + field(2, layout) + field(3, field(1, b"".join(map(varint, shape))))
    body += field(size_field, size)
    if original is not None:
        body += field(original_field, field(1, b"".join(map(varint, original))))
    return field(3 if is_output else 4, body)


def cann_file(name, tensors, data):
    header = field(1, b"2.0") + field(6, name.encode()) + tensors
    return len(header).to_bytes(8, "little") + header + data


def write_cann(folder, ops, layout=usual_layout):
    folder = Path(folder, "20250314093000/0/model/1/0")
    folder.mkdir(parents=True)
    for task, op in enumerate(ops):
        tensors, data = b"", b""
        for is_output, arrays in enumerate((op.inputs, op.outputs)):
            for array in arrays:
                device = to_device(array, layout(array))
                numbers = CANN_DTYPES[array.dtype.name], CANN_FORMATS[layout(array)]
                tensors += cann_tensor(is_output, *numbers, device.shape, device.nbytes, array.shape)
                data += device.tobytes()
        mangled = re.sub(r"[./\\ ]", "_", op.name)[:180]
        (folder / f"{op.kind}.{mangled}.{task}.2.{START + task}").write_bytes(
            cann_file(op.name, tensors, data)
        )
    return folder


def write_mindspore(folder, ops, layout=usual_layout, step=0):
    folder = Path(folder, f"rank_0/Net/0/{step}")
    folder.mkdir(parents=True)
    when = START
    for op in ops:
        for side, arrays in (("input", op.inputs), ("output", op.outputs)):
            for slot, array in enumerate(arrays):
                when += 1
                name = "DefaultFormat" if layout(array) == "ND" else layout(array)
                file = folder / f"{op.kind}.{op.name}.0.0.{when}.{side}.{slot}.{name}.npy"
                np.save(file, to_device(array, layout(array)))
    return folder


def write_msprobe(folder, ops, values=True):
    import torch

    folder = Path(folder, "step0/rank0")
    (folder / "dump_tensor_data").mkdir(parents=True)

    def record(name, array):
        wide = array.astype(np.float64)
        numbers = {
            "Max": wide.max(),
            "Min": wide.min(),
            "Mean": wide.mean(),
            "Norm": np.sqrt((wide**2).sum()),
        }
        if values:
            torch.save(torch.from_numpy(array.copy()), folder / "dump_tensor_data" / name)
            numbers["data_name"] = name
        return {"type": "torch.Tensor", "dtype": f"torch.{array.dtype}", "shape": array.shape, **numbers}

    data = {
        op.name: {
            "input_args": [record(f"{op.name}.input.{i}.pt", array) for i, array in enumerate(op.inputs)],
            "input_kwargs": {},
            "output": [record(f"{op.name}.output.{i}.pt", array) for i, array in enumerate(op.outputs)],
        }
        for op in ops
    }
    task = "tensor" if values else "statistics"
    (folder / "dump.json").write_text(json.dumps({"task": task, "level": "L0", "data": data}))
    return folder


def write_qnn(folder, tensors, sample=0, snpe=False, last=True, native=False, listed=None):
    """A stand-in for qnn-net-run, after its SDK's sample app; `listed` is the datatype in its metadata."""
    results, records = Path(folder, f"Result_{sample}"), []
    for name, array in tensors.items():
        name = name.lstrip("/") if snpe else re.sub(r"^(?=\d)|\W", "_", name)
        array = np.moveaxis(array, 1, -1) if last and array.ndim == 4 else array
        own = native and array.dtype != np.float32
        file = results / f"{name}{'_native' * own}.raw"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes((array if own else array.astype("f4")).tobytes())
        records.append(
            f"    - tensor_name: {name}\n      id: {len(records) + 2}\n"
            f"      datatype: QNN_DATATYPE_{listed}\n      dimensions: {list(array.shape)}\n"
        )
    if listed:
        head = "---\ncommand: qnn-net-run --model libnet.so --input_list /data/local/tmp/fed.txt --debug\n"
        graph = "inferences_completed: 1\ngraphs:\n  - graph_name: net\n    output_tensors:\n"
        Path(folder, "execution_metadata.yaml").write_text(head + graph + "".join(records))
    return Path(folder)


def write_plain(folder, arrays):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(Path(folder, f"{name}.npy"), array)
    return folder
