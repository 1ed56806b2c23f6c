"""What the package's modules may import, besides the order of the rooms."""

import ast
import graphlib
from pathlib import Path

import graphcheck

PACKAGE = Path(graphcheck.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_package_uses_no_mocks():
    assert [path.name for path in PACKAGE.rglob("*.py") if "unittest.mock" in imported(path)] == []


def test_the_modules_of_ops_import_each_other_in_no_circle():
    paths = (path for path in (PACKAGE / "ops").rglob("*.py") if path.stem != "__init__")
    graph = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): set(imported(p)) for p in paths}
    graphlib.TopologicalSorter(graph).prepare()
