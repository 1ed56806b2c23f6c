"""Small ONNX graphs, and other helpers of the runtime's tests."""

import time

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), f"{op}_{outputs}", **attributes)


def save(folder, nodes, inputs, outputs="y", weights=None, shapes=None):
    typed = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), (shapes or {}).get(name, array.shape)
        )
        for name, array in inputs.items()
    ]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    graph = helper.make_graph(nodes, "graph", typed, results, constants)
    path = folder / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def endless_loop(folder):
    def scalars(**types):
        return [helper.make_tensor_value_info(name, kind, []) for name, kind in types.items()]

    body = helper.make_graph(
        [node("Identity", "go", "more"), node("Neg", "a", "b")],
        "body",
        scalars(i=TensorProto.INT64, go=TensorProto.BOOL, a=TensorProto.FLOAT),
        scalars(more=TensorProto.BOOL, b=TensorProto.FLOAT),
    )
    weights = {"trips": np.int64(2**62), "yes": np.True_}
    return save(folder, [node("Loop", "trips yes x", "y", body=body)], {"x": np.float32(0)}, weights=weights)


def has_ended(process, seconds=20):
    deadline = time.monotonic() + seconds
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    return True
