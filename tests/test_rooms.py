"""Imports point one way, as docs/architecture.md draws them, and the core knows no kind of candidate."""

import ast
import collections
from pathlib import Path

import pytest

import graphcheck

ROOMS = [
    "__main__",
    "cli pytest_plugin",
    "__init__",
    "api",
    "zoo ops repair",
    "report jobs",
    "pipeline",
    "preflight dump_command provisioning",
    "candidates",
    "explain",
    "check",
    "interface",
    "outputs",
    "align",
    "reference",
    "graph reproducer",
    "loading",
    "backends",
    "runtime dumps",
    "precision",
    "tensors verdict",
    "layouts results options time_limits progress disk cache_dir collector versions",
    "backend_registry",
    "files",
    "errors _version temporary",
]
LEVEL = {name: level for level, names in enumerate(ROOMS) for name in names.split()}
INNER_ROOMS = {
    "check": ["driver", "schedules", "probes totals", "call"],
    "align": ["alignment", "causes coverage report_rows", "quantized", "blame", "search", "match"],
}
CORE = ["check", "interface", "outputs", "align", "explain"]
OF_ONE_KIND = ["graphcheck.candidates", "graphcheck.graph", "graphcheck.runtime", "graphcheck.dumps"]
OF_ONE_KIND += ["graphcheck.backends", "graphcheck.backend_registry"]
OF_ONE_KIND += ["onnx", "onnx_ir", "onnxruntime", "onnxscript"]
PACKAGE = Path(graphcheck.__file__).parent
KINDS = sorted(path.parent.name for path in PACKAGE.glob("candidates/*/kind.py"))


def imports(folder):
    """Yield each module below a folder with each name that it imports, also inside functions."""
    for path in (PACKAGE / folder).rglob("*.py"):
        module = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)


def lies_in(name, package):
    return f"{name}.".startswith(f"{package}.")


def test_no_module_imports_from_a_room_beside_or_above_its_own():
    wrong = []
    for module, name in imports(""):
        if lies_in(name, "graphcheck"):
            room = f"{name}.".split(".")[1]
            room = room if room in LEVEL else "__init__"
            if room != module[0] and LEVEL[room] <= LEVEL[module[0]]:
                wrong.append((module, name))
    assert wrong == []


@pytest.mark.parametrize("room", INNER_ROOMS)
def test_the_rooms_inside_a_room_are_in_order_too(room):
    level = {name: level for level, names in enumerate(INNER_ROOMS[room]) for name in names.split()}
    wrong = []
    for module, name in imports(room):
        if lies_in(name, f"graphcheck.{room}") and level[name.split(".")[2]] < level[module[1]]:
            wrong.append((module, name))
    assert wrong == []


@pytest.mark.parametrize("room", CORE)
def test_the_core_imports_nothing_of_any_kind_of_candidate(room):
    wrong = [(module, name) for module, name in imports(room) if any(lies_in(name, p) for p in OF_ONE_KIND)]
    assert wrong == []


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_imports_another(kind):
    others = [f"graphcheck.candidates.{other}" for other in KINDS if other != kind]
    wrong = [name for _, name in imports(f"candidates/{kind}") if any(lies_in(name, p) for p in others)]
    assert others
    assert wrong == []


def test_each_public_class_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path.relative_to(PACKAGE).as_posix())
    shared = {name: sorted(paths) for name, paths in homes.items() if len(paths) > 1}
    assert shared == {
        "Case": ["ops/patterns.py", "reference/model.py"]
    }  # users import the first by that name
