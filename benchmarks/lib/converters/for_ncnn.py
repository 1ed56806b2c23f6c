"""ncnn through pnnx. For int8, ncnn2table and ncnn2int8 must be on the PATH: no wheel has them."""

import re
import shutil
import subprocess

import ncnn
import numpy as np
import pnnx
import torch

BUGS = ("avg_pool_ceil", "max_pool_ceil", "remainder_sign")
TYPES = {torch.float32: "f32", torch.int64: "i64", torch.int32: "i32", torch.bool: "bool"}
NO_BATCH = 233


def convert(model, inputs, folder, *options):
    """As `pnnx.export` does, which also imports the torch code that pnnx writes."""
    torch.jit.trace(model, inputs, check_trace=False).save(folder / "model.pt")
    shapes = ",".join(f"{list(tensor.shape)}{TYPES[tensor.dtype]}".replace(" ", "") for tensor in inputs)
    call(folder, pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}", *options)
    for name in ("model.pt", "model.pnnx.bin", "model.pnnx.onnx"):
        (folder / name).unlink(missing_ok=True)
    return folder / "model.ncnn.param"


def call(folder, *command):
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def batch_axes(path):
    """Return the batch axis of each input and output, as the script that pnnx wrote has them."""
    script = path.with_name("model_ncnn.py").read_text()
    return {blob: int(axis) for blob, axis in re.findall(r"(\w+)\.numpy\(.*batch_index=(\d+)", script)}


def quantize(model, samples, folder):
    missing = [tool for tool in ("ncnn2table", "ncnn2int8") if shutil.which(tool) is None]
    if missing:
        raise RuntimeError(f"{' and '.join(missing)} must be built from ncnn's source, and put on the PATH")
    if not all(tensor.is_floating_point() for tensor in samples[0]):
        raise RuntimeError("ncnn2table calibrates only on floats")
    path = convert(model, samples[0], folder)
    axes = batch_axes(path)

    lists, shapes = [], []
    for position, tensors in enumerate(zip(*samples, strict=True)):
        axis = axes[f"in{position}"]
        items = tensors if axis == NO_BATCH else torch.cat(tensors, axis).unbind(axis)
        names = [f"in{position}-{number}.npy" for number in range(len(items))]
        for name, item in zip(names, items, strict=True):
            np.save(folder / name, item.contiguous().numpy())
        lists.append(f"in{position}.txt")
        (folder / lists[-1]).write_text("\n".join(names) + "\n")
        shapes.append(str(list(items[0].shape[::-1])).replace(" ", ""))

    floats = (path.name, "model.ncnn.bin")
    options = (f"shape={','.join(shapes)}", "type=1", "thread=1")
    call(folder, "ncnn2table", *floats, ",".join(lists), "model.table", *options)
    call(folder, "ncnn2int8", *floats, "int8.param", "int8.bin", "model.table")
    return folder / "int8.param"


def strip(path):
    lines = path.read_text().splitlines()
    for number in range(2, len(lines)):
        op, _, *rest = lines[number].split()
        lines[number] = " ".join([op, f"n{number}", *rest])
    path.write_text("\n".join(lines) + "\n")


def run(path, inputs, **options):
    axes = batch_axes(path)
    net = ncnn.Net()
    for option, value in options.items():
        setattr(net.opt, option, value)
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("ncnn does not load the file")

    outputs = []
    with net.create_extractor() as extractor:
        for position, tensor in enumerate(inputs):
            array = (tensor.int() if tensor.dtype == torch.int64 else tensor).contiguous().numpy()
            array = np.atleast_1d(array)  # a Mat has at least one axis
            extractor.input(f"in{position}", ncnn.Mat(array, batch_index=axes[f"in{position}"]).clone())
        for blob in filter(lambda name: name.startswith("out"), axes):
            status, mat = extractor.extract(blob)
            if status:
                raise RuntimeError(f"ncnn returned {status} for {blob}")
            outputs.append(mat.numpy(batch_index=axes[blob]).copy())
    return outputs
