"""What the names in a graph say about the model that it was made from."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable

import onnx

_LONGEST_NOTE = 4096  # far above any module path, and bounds the parser's work on a file from anyone
# Such a name says nothing about what goes there.
_NUMBERED = re.compile(r"(input|output|args?|onnx::\w+?)?[._ ]?\d+")


def matching(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """For each of `theirs`, return the one of `ours` that is the same name, however it is spelled."""
    free = [[name for name in names if not _NUMBERED.fullmatch(name)] for names in (ours, theirs)]
    found: dict[str, str] = {}
    for spell in (str, _plain, _in_any_order, _last_word):
        left, right = (_by_unique(spell, names) for names in free)
        found |= {right[key]: left[key] for key in right if key and key in left}
        free = [[n for n in free[0] if n not in found.values()], [n for n in free[1] if n not in found]]
    return found


def _by_unique(spell: Callable[[str], str], names: list[str]) -> dict[str, str]:
    spelled: dict[str, list[str]] = {}
    for name in names:
        spelled.setdefault(spell(name), []).append(name)
    return {key: same[0] for key, same in spelled.items() if len(same) == 1}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _in_any_order(name: str) -> str:
    return " ".join(sorted(map(_plain, name.split("."))))


def _last_word(name: str) -> str:
    return "" if (word := _plain(name.rpartition(".")[2])).isdigit() else word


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
