"""Imports point one way, as docs/architecture.md lists them."""

import ast
from pathlib import Path

import graphcheck

ROOMS = [
    "__main__",
    "cli pytest_plugin",
    "__init__",
    "api",
    "zoo ops repair",
    "report jobs",
    "pipeline",
    "explain dumping",
    "check",
    "outputs",
    "align",
    "candidates reference",
    "graph export preflight reproducer",
    "loading",
    "runtime dumps",
    "precision",
    "tensors verdict",
    "layouts results options progress cache_dir collector versions",
    "files",
    "errors _version",
]
LEVEL = {name: level for level, names in enumerate(ROOMS) for name in names.split()}
PACKAGE = Path(graphcheck.__file__).parent


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}.".split(".") for alias in node.names]
            yield from (
                parts[1] if parts[1] in LEVEL else "__init__" for parts in names if parts[0] == "graphcheck"
            )


def test_no_module_imports_from_a_room_beside_or_above_its_own():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        wrong += [
            (path.name, own, room)
            for room in imported_rooms(path)
            if room != own and LEVEL[room] <= LEVEL[own]
        ]
    assert wrong == []
