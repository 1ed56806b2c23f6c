"""Finds the branches, loops and Python numbers in a model's source that an export cannot keep.

The tape knows only the lines that ran an op. So the source file is parsed, and the construct is sought on
such a line, around it, or elsewhere in its function. Each is returned as one piece of advice: the place, the
line's text, and how to write it.
"""

from __future__ import annotations

import ast
import dataclasses
import linecache
from collections.abc import Sequence

from graphcheck.reference.tape import Site

_Code = ast.stmt | ast.expr

_FOR_A_BRANCH = (
    "is a Python branch, of which an export keeps one side. Compute both sides and choose with torch.where, "
    "or use torch.cond with the dynamo exporter."
)
_FOR_A_LOOP = "is a Python loop, whose number of turns an export fixes. Use tensor ops, or torch.while_loop."

_NUMBER_OF_A_TENSOR = "makes a Python number of a tensor, which an export stores as a constant."
_FOR_A_CONVERSION = f"{_NUMBER_OF_A_TENSOR} Keep it a tensor: leave the conversion out, or use .to(dtype)."
_FOR_LEAVING_TORCH = f"{_NUMBER_OF_A_TENSOR} Keep it a tensor, and go on with torch's own ops."
# By the name of the function or method that is called.
_FOR_A_CALL = {
    "len": f"{_NUMBER_OF_A_TENSOR} Keep it a tensor: write x.shape[0] for len(x).",
    "int": _FOR_A_CONVERSION,
    "float": _FOR_A_CONVERSION,
    "bool": _FOR_A_CONVERSION,
    "tensor": "copies values into a new tensor, which an export stores as a constant. Use torch.stack.",
    "item": _FOR_LEAVING_TORCH,
    "tolist": _FOR_LEAVING_TORCH,
    "numpy": _FOR_LEAVING_TORCH,
}

_NUMBER_OF_A_SIZE = "makes a Python number of a size, which an export stores as a constant."
_FOR_LEN = f"{_NUMBER_OF_A_SIZE} Write x.shape[0] for len(x)."
_FOR_INT_OF_A_SIZE = f"{_NUMBER_OF_A_SIZE} Leave int() out, and divide sizes with //."


def that_freeze_values(sites: set[Site], *, turns_vary: bool) -> list[str]:
    """Return advice on the innermost construct on or around each site that an export cannot keep.

    Args:
        turns_vary: The module runs more steps on some inputs than on others, so a `for` loop is a suspect.
    """
    remedies: dict[Site, str] = {}
    sites_with_source = [site for site in sites if site.file]
    for site in sorted(sites_with_source, key=lambda site: site.line):
        enclosing = [code for code in _code_in(site.file) if _covers(code, site)]
        for code in sorted(enclosing, key=lambda code: (-code.lineno, _rank_on_its_line(code))):
            remedy = _remedy_for_a_value(code, turns_vary=turns_vary)
            if remedy:
                remedies[dataclasses.replace(site, line=code.lineno)] = remedy
                break
    return [_advice_at(site, remedy) for site, remedy in remedies.items()]


def that_freeze_sizes(*, first: Sequence[Site], resized: Sequence[Site]) -> list[str]:
    """Return advice on the lines that turn a size into a number, a branch or a count of turns.

    Args:
        first: The site of each step of one module, at the sizes at which the file is right.
        resized: The same at sizes at which it is wrong.
    """
    run_at_one_size_only = set(first) ^ set(resized)
    lines = that_freeze_values(run_at_one_size_only, turns_vary=False)
    for site in dict.fromkeys(first):
        repeats_with_size = site in resized and first.count(site) != resized.count(site)
        # A line that only computes with sizes runs no op, so the tape has no site on it.
        for code in _code_in_the_function_of(site):
            remedy = None
            if isinstance(code, ast.For | ast.While) and repeats_with_size and _covers(code, site):
                remedy = _FOR_A_LOOP
            elif isinstance(code, ast.Call):
                remedy = _remedy_for_a_size(code)
            if remedy:
                lines.append(_advice_at(dataclasses.replace(site, line=code.lineno), remedy))
    return list(dict.fromkeys(lines))


def _advice_at(site: Site, remedy: str) -> str:
    text = linecache.getline(site.file or "", site.line).strip()
    return f"{site.source}  `{text}` {remedy}"


def _remedy_for_a_value(code: _Code, *, turns_vary: bool) -> str | None:
    """Return how to write a construct that may freeze what the model computes; None for any other."""
    if isinstance(code, ast.If | ast.IfExp):
        return _FOR_A_BRANCH
    if isinstance(code, ast.While) or (turns_vary and isinstance(code, ast.For)):
        return _FOR_A_LOOP
    if isinstance(code, ast.Call) and isinstance(code.func, ast.Attribute):
        return _FOR_A_CALL.get(code.func.attr)
    if isinstance(code, ast.Call) and isinstance(code.func, ast.Name):
        return _FOR_A_CALL.get(code.func.id)
    return None


def _remedy_for_a_size(call: ast.Call) -> str | None:
    """Return how to write a call that makes a Python number of a size; None for any other."""
    function = ast.unparse(call.func)
    if function == "len" and any(isinstance(argument, ast.Name) for argument in call.args):
        return _FOR_LEN
    if function == "int":
        attributes = {node.attr for node in ast.walk(call) if isinstance(node, ast.Attribute)}
        if attributes & {"shape", "size"}:
            return _FOR_INT_OF_A_SIZE
    return None


def _rank_on_its_line(code: _Code) -> int:
    """Order what starts on one line: a branch first, and a `for` loop after the number that it runs over."""
    if isinstance(code, ast.If | ast.IfExp | ast.While):
        return 0
    if isinstance(code, ast.Call):
        return 1
    return 2


def _covers(code: _Code, site: Site) -> bool:
    return code.lineno <= site.line <= (code.end_lineno or code.lineno)


def _code_in_the_function_of(site: Site) -> list[_Code]:
    """Return all statements and expressions of the innermost function around a site."""
    functions = [code for code in _code_in(site.file) if isinstance(code, ast.FunctionDef)]
    enclosing = [function for function in functions if _covers(function, site)]
    if not enclosing:
        return []
    return _code_under(max(enclosing, key=lambda function: function.lineno))


def _code_in(file: str | None) -> list[_Code]:
    """Return all statements and expressions of a source file."""
    if not file:
        return []
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has changed since it ran, and the finding's own line is given
        return []
    return _code_under(tree)


def _code_under(tree: ast.AST) -> list[_Code]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
