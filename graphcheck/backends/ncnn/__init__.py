"""ncnn's files: a `.param` with its `.bin`."""

from pathlib import Path

from graphcheck.backend_registry import Backend


def pnnx_script_of(path: Path) -> Path:
    """Return the script that pnnx writes beside a `.param` file, which alone tells its batch axes."""
    return path.with_name(f"{path.stem.removesuffix('.ncnn').replace('-', '_')}_ncnn.py")


BACKEND = Backend(
    title="ncnn",
    suffixes=(".param",),
    beside=lambda path: [path.with_suffix(".bin"), pnnx_script_of(path)],
    install="graphcheck providers install ncnn",
    requirements=("ncnn>=1.0.20261020", "pnnx>=20261020"),
    driver="graphcheck.backends.ncnn.driver:NcnnDriver",
    capture="trace",
    converts_onnx=True,
    plain_kernels="on the CPU without packing, Winograd, sgemm and 16-bit storage",
    script="graphcheck.backends.ncnn.script",
)
