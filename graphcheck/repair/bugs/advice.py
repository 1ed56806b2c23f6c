"""Says what the user can change, and on which line, where a file is not the model."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphcheck.interface.feeding import Misfit
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Site
from graphcheck.repair.bugs.faults import Fault

_OF_THE_SOURCE = ("capture", "export", None)  # the stages that a line of the model may be to blame for
_BRANCH = (
    "is a Python branch, of which an export keeps one side. Compute both sides and choose with torch.where, "
    "or use torch.cond with the dynamo exporter."
)
_LOOP = "is a Python loop, whose number of turns an export fixes. Use tensor ops, or torch.while_loop."
_NUMBER = "makes a Python number of a tensor, which an export stores as a constant. Keep it a tensor"
_HOW = {
    "len": f"{_NUMBER}: write x.shape[0] for len(x).",
    **dict.fromkeys(("int", "float", "bool"), f"{_NUMBER}: leave the conversion out, or use .to(dtype)."),
    "tensor": "copies values into a new tensor, which an export stores as a constant. Use torch.stack.",
    **dict.fromkeys(("item", "tolist", "numpy"), f"{_NUMBER}, and go on with torch's own ops."),
}
_BUDGET = (
    "fix lowers a file anew only if that is in int8 or fp16 and runs in one call, and MODEL is in float32. "
    "The finding names the layers that cost most."
)
_STATE = (
    "The model keeps state between calls, which no graph can. Let forward take that state as an argument and "
    "return the new one, export again, and name the pair in STATE."
)
_SIZE = "makes a Python number of a size, which an export stores as a constant."
_HOW_FOR_SIZES = {
    "len": f"{_SIZE} Write x.shape[0] for len(x).",
    "int": f"{_SIZE} Leave int() out, and divide sizes with //.",
}
_PORTS = (
    "The file's inputs or outputs are not the model's, and no exchange of names mends that. Export the model "
    "again with all of them, in its own order."
)


def for_frozen_numbers(numbers: Mapping[str, np.ndarray]) -> list[str]:
    """Return how the Python numbers of a file that passes can become its inputs."""
    return [
        f"The file holds only for {path} = {value}. For fix to make {path} an input, give samples that "
        "differ in it, or --strict."
        for path, value in numbers.items()
    ]


def after_repair(fault: Fault, cases: Sequence[Case]) -> list[str]:
    """Return what keeps the user's next export from being wrong again."""
    if fault.cause.frozen:
        return [
            f"The file has a new input, {path}, which each call must feed." for path in fault.cause.frozen
        ]
    if fault.sound and fault.finding.stage in _OF_THE_SOURCE:
        return _size_lines(fault)
    return for_source(fault, cases) if fault.finding.stage == "capture" else []


def for_source(fault: Fault, cases: Sequence[Case]) -> list[str]:
    """Return what the user can change in the model. `cases` show which lines run only on some inputs."""
    finding, names = fault.finding, fault.finding.modules
    if fault.cause.frozen:
        return [
            *(_to_make_an_input(path) for path in fault.cause.frozen),
            *_lines(_deciding(fault), turns=False),
        ]
    if misfit := _misfit(fault):
        return [f"{misfit.cause} fix keeps the sizes that a file declares: {misfit.next_step}"]
    if finding.kind == "interface" and not fault.seen.refusal:
        return [_PORTS]
    if finding.kind == "state":
        return [f"{finding.source}: " * bool(finding.source) + _STATE]
    if (
        fault.cause.value is None
        and finding.kind in ("budget", "precision")
        and fault.seen.tolerance.budgeted
    ):
        return [_BUDGET]
    if finding.stage == "inputs":
        return [f"Let to_onnx_inputs compute what {finding.modules[0] or 'the model'} does."]
    if finding.stage not in _OF_THE_SOURCE:
        return []
    if fault.sound:
        return _size_lines(fault) or [_frozen_size(fault)]
    runs = [{s.site for s in case.tape.steps if s.site.module in names} for case in (fault.seen.case, *cases)]
    sometimes = set.union(*runs) - set.intersection(*runs)
    turns = _varies(fault, cases)
    lines = _lines(_deciding(fault) | sometimes, turns=turns)
    if finding.stage != "capture":
        return lines
    return lines or _lines(runs[0], turns=turns) or [_EAGER.format(source=finding.source or fault.place)]


_EAGER = "{source} runs otherwise while it is exported. Let it take the same path as in eager mode."


def _to_make_an_input(path: str) -> str:
    return (
        f"To make {path} an input, pass it to the export as a tensor, and let forward use it only in torch's "
        f"own ops: no item(), float() or int(), and torch.where for an if. If the file is meant for one "
        f"value of it, give samples with that value and add --skip-input {path}."
    )


def _misfit(fault: Fault) -> Misfit | None:
    try:
        fault.seen.candidate.feeds(fault.seen.case)
    except Misfit as misfit:
        return misfit
    return None


def _frozen_size(fault: Fault) -> str:
    assert fault.sound
    return (
        f"The file is right on {fault.sound.case.label}, and not at the sizes of {fault.seen.case.label}; "
        f"that shows at {fault.finding.source or fault.place}. Keep each size there an expression of "
        "x.shape, or export with that axis fixed."
    )


def _size_lines(fault: Fault) -> list[str]:
    """Name the lines of the faulty module that turn a size into a number, a branch or a count of turns."""
    assert fault.sound
    module = fault.finding.modules[0]
    first, resized = (
        [step.site for step in seen.case.tape.steps if step.site.module == module]
        for seen in (fault.sound, fault.seen)
    )
    lines = _lines(set(first) ^ set(resized), turns=False)
    for site in dict.fromkeys(first):
        repeats_with_size = site in resized and first.count(site) != resized.count(site)
        for node in _in_the_function_of(site):
            how = None
            if isinstance(node, ast.For | ast.While) and repeats_with_size and _holds(node, site):
                how = _LOOP
            elif isinstance(node, ast.Call) and _reads_a_size(node):
                how = _HOW_FOR_SIZES[ast.unparse(node.func)]
            if how:
                lines.append(_line(Site(site.module, site.file, node.lineno, site.first_path), how))
    return list(dict.fromkeys(lines))


def _in_the_function_of(site: Site) -> list[ast.stmt | ast.expr]:
    """A line that only computes with sizes runs no op, so the tape has no site on it."""
    nodes = _nodes(site.file) if site.file else []
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and _holds(node, site)]
    if not functions:
        return []
    innermost = max(functions, key=lambda node: node.lineno)
    return [node for node in ast.walk(innermost) if isinstance(node, ast.stmt | ast.expr)]


def _reads_a_size(call: ast.Call) -> bool:
    if ast.unparse(call.func) == "len":
        return any(isinstance(argument, ast.Name) for argument in call.args)
    attributes = {node.attr for node in ast.walk(call) if isinstance(node, ast.Attribute)}
    return ast.unparse(call.func) == "int" and bool(attributes & {"shape", "size"})


def _holds(node: ast.stmt | ast.expr, site: Site) -> bool:
    return node.lineno <= site.line <= (node.end_lineno or node.lineno)


def _deciding(fault: Fault) -> set[Site]:
    return {step.site for step in fault.decisions}


def _lines(sites: set[Site], *, turns: bool) -> list[str]:
    return [_line(site, how) for site, how in dict(_frozen(sites, turns=turns)).items()]


def _line(site: Site, how: str) -> str:
    return f"{site.source}  `{linecache.getline(site.file or '', site.line).strip()}` {how}"


def _varies(fault: Fault, cases: Sequence[Case]) -> bool:
    name = fault.finding.modules[0]
    return (
        len({sum(s.site.module == name for s in case.tape.steps) for case in (fault.seen.case, *cases)}) > 1
    )


def _frozen(sites: set[Site], *, turns: bool) -> Iterator[tuple[Site, str]]:
    """Find the construct on or around each line that an export cannot keep."""
    for site in sorted((site for site in sites if site.file), key=lambda site: site.line):
        nodes = [n for n in _nodes(site.file or "") if _holds(n, site)]
        for node in sorted(nodes, key=lambda node: (-node.lineno, _rank(node))):
            if how := _how(node, turns=turns):
                yield Site(site.module, site.file, node.lineno, site.first_path), how
                break


def _how(node: ast.AST, *, turns: bool) -> str | None:
    if isinstance(node, ast.If | ast.IfExp):
        return _BRANCH
    if isinstance(node, ast.While) or (turns and isinstance(node, ast.For)):
        return _LOOP
    if isinstance(node, ast.Call):
        return _HOW.get(getattr(node.func, "attr", getattr(node.func, "id", "")))
    return None


def _rank(node: ast.AST) -> int:
    """Of one line: a branch first, and a loop after the number that it runs over."""
    return 0 if isinstance(node, ast.If | ast.IfExp | ast.While) else 1 if isinstance(node, ast.Call) else 2


def _nodes(file: str) -> list[ast.stmt | ast.expr]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has changed since it ran, and the finding's own line is given
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
