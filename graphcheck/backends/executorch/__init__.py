"""ExecuTorch's `.pte` files."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="ExecuTorch",
    suffixes=(".pte",),
    install='pip install ".[executorch]"',
    driver="graphcheck.backends.executorch.driver:ExecuTorchDriver",
    capture="export",
    needs_largest_sizes=True,
    plain_kernels="on the portable kernels, without the XNNPACK delegate",
    plain_by_conversion=True,
    script="graphcheck.backends.executorch.script",
)
