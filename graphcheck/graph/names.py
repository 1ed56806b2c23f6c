"""What the names in a graph say about the model that it was made from."""

from __future__ import annotations

import ast

import onnx

_LONGEST_NOTE = 4096  # far above any module path, and bounds the parser's work on a file from anyone


def module_of(node: onnx.NodeProto) -> str | None:
    """Return the module that an exporter noted for a node."""
    if scopes := next((e.value for e in node.metadata_props if e.key == "pkg.torch.onnx.name_scopes"), ""):
        try:
            return str(ast.literal_eval(scopes[:_LONGEST_NOTE])[-2])
        except (ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError, MemoryError):
            return None  # the note only helps with blame, and anyone may have written it
    module = ""
    for scope in node.name.split("/")[1:-1]:
        # The legacy exporter writes layer1.0.conv as /layer1/layer1.0/conv.
        parent, _, last = module.rpartition(".")
        while last.isdigit() and parent:
            parent, _, last = parent.rpartition(".")
        module = ".".join(filter(None, (parent if scope.startswith(f"{last}.") else module, scope)))
    return module if node.name.startswith("/") else None
