"""ncnn's files: a `.param` with its `.bin`."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="ncnn",
    suffixes=(".param",),
    beside=(".bin",),
    install="graphcheck providers install ncnn",
    requirements=("ncnn>=1.0.20261020", "pnnx>=20261020"),
    driver="graphcheck.backends.ncnn.driver:NcnnDriver",
    capture="trace",
    converts_onnx=True,
    plain_kernels="on the CPU without packing, Winograd, sgemm and 16-bit storage",
    script="graphcheck.backends.ncnn.script",
)
