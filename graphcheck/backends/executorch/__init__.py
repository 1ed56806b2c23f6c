"""ExecuTorch's `.pte` files."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="ExecuTorch",
    suffixes=(".pte",),
    install='pip install ".[executorch]"',
    driver="graphcheck.backends.executorch.driver:ExecuTorchDriver",
)
