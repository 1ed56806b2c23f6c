"""Finds out whether XNNPACK computes a file in fp16.

It does if the file's metadata allows that and the CPU has such arithmetic, and nothing reports it. So it is
given one sum under the same metadata, whose result fp16 cannot hold.
"""

from __future__ import annotations

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graphcheck.backends.litert import script
from graphcheck.backends.litert.model_file import IDENTIFIER, ModelFile

_PERMISSION = "reduced_precision_support"
_SCHEMA_VERSION = 3
_BETWEEN_HALVES = np.float32(1 + 2**-12)  # fp16 steps by 2**-10 here


def computes_in_fp16(file: ModelFile) -> bool:
    """Say whether the default kernels round every result of a file to fp16."""
    permission = file.metadata(_PERMISSION)
    if permission is None:
        return False
    interpreter = script.interpreter_for(_doubling(permission), plain=False)
    script.invoke(interpreter, None, {0: np.full(1, _BETWEEN_HALVES)})
    return bool(script.read(interpreter, 0, 1)[0] != 2 * _BETWEEN_HALVES)


def _doubling(permission: bytes) -> bytes:
    """Return a file whose tensor 1 is the sum of its tensor 0 with itself."""
    node = schema.OperatorT(
        inputs=[0, 0],
        outputs=[1],
        builtinOptionsType=schema.BuiltinOptions.AddOptions,
        builtinOptions=schema.AddOptionsT(),
    )
    tensors = [schema.TensorT(shape=[1], name=name) for name in ("x", "sum")]
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.ADD)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[node])],
        buffers=[schema.BufferT(), schema.BufferT(data=list(permission))],
        metadata=[schema.MetadataT(name=_PERMISSION, buffer=1)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())
