"""Says which line to change, and how, where the captured program is not the model."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence

from graphcheck.reference.model import Case
from graphcheck.reference.tape import Site
from graphcheck.repair.bugs.faults import Fault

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


def for_source(fault: Fault, cases: Sequence[Case]) -> list[str]:
    """Return what the user can change in the model. `cases` show which lines run only on some inputs."""
    finding, names = fault.finding, fault.finding.modules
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
    if finding.stage not in ("capture", "export", None):
        return []
    runs = [{s.site for s in case.tape.steps if s.site.module in names} for case in (fault.seen.case, *cases)]
    deciding = {step.site for step in fault.decisions}
    sometimes = set.union(*runs) - set.intersection(*runs)
    turns = _varies(fault, cases)
    said = dict(_frozen(deciding | sometimes, turns=turns))
    if finding.stage == "capture" and not said:
        said = dict(_frozen(runs[0], turns=turns))
    lines = (
        f"{site.source}  `{linecache.getline(site.file or '', site.line).strip()}` {how}"
        for site, how in said.items()
    )
    return list(lines) or [_EAGER.format(source=finding.source or fault.place)] * (finding.stage == "capture")


_EAGER = "{source} runs otherwise while it is exported. Let it take the same path as in eager mode."


def _varies(fault: Fault, cases: Sequence[Case]) -> bool:
    name = fault.finding.modules[0]
    return (
        len({sum(s.site.module == name for s in case.tape.steps) for case in (fault.seen.case, *cases)}) > 1
    )


def _frozen(sites: set[Site], *, turns: bool) -> Iterator[tuple[Site, str]]:
    """Find the construct on or around each line that an export cannot keep."""
    for site in sorted((site for site in sites if site.file), key=lambda site: site.line):
        nodes = [n for n in _nodes(site.file or "") if n.lineno <= site.line <= (n.end_lineno or n.lineno)]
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
