"""Rewrites the ops under suspicion as simpler ones, by torch's own decompositions or by their definitions."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from graphcheck.errors import ExportError
from graphcheck.repair.bugs import definitions, measuring


class Depth(enum.Enum):
    """How far the ops are taken apart."""

    TORCH = "with the faulty ops decomposed as torch defines them"
    CORE = "with every op decomposed into core ATen ops"
    DEFINED = "with the faulty ops written out from their definitions"
    MEASURED = "with the faulty ops as the tables or matrices that torch shows them to be"


Table = dict[Any, Callable[..., Any]]


def decomposed(program: Any, depth: Depth, ops: Iterable[str]) -> Any:
    """Return an exported program without `ops`, which are named as a tape names them."""
    table: Table = dict(torch.export.default_decompositions())
    names = {name.rpartition(".")[2].strip("_") for name in ops}
    if depth is Depth.MEASURED:
        # A tape names the op that a composite one, such as `interpolate`, ends in.
        plain = program.run_decompositions({op: f for op, f in table.items() if _name(op) not in names})
        named = (op for op in _ops(plain) if _name(op) in names)
        return plain.run_decompositions({op: functools.partial(measuring.as_products, op) for op in named})
    core = program.run_decompositions(table)
    if depth is Depth.CORE:
        return core
    chosen = {op: f for op, f in torch._decomp.decomposition_table.items() if _name(op) in names}
    if depth is Depth.DEFINED:
        chosen = {op: function for op, function in chosen.items() if op not in definitions.TABLE}
    elif not chosen:
        raise ExportError("torch has no decomposition of it")
    result = program.run_decompositions(table | chosen).run_decompositions(_as_aten()) if chosen else core
    if depth is Depth.TORCH:
        return result
    # What a decomposition brings in is under the same suspicion.
    own = _ops(program) & _ops(core)
    suspects = {op for op in _ops(result) if _name(op) in names or op not in own}
    if not (defined := {op: definitions.TABLE[op] for op in suspects & definitions.TABLE.keys()}):
        raise ExportError("graphcheck has no definition of it")
    return result.run_decompositions(defined)


def _ops(program: Any) -> set[Any]:
    return {node.target for node in program.graph.nodes if node.op == "call_function"}


def _name(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_") if hasattr(op, "overloadpacket") else ""


def _as_aten() -> Table:
    """Decompositions end in primitives, of which the exporter knows few. Each has a form in ATen."""
    found = (
        getattr(torch.ops.prims, name).default
        for name in torch._prims.__all__
        if hasattr(torch.ops.prims, name)
    )
    return {op: op.impl_aten for op in found if getattr(op, "impl_aten", None)}


def code(depth: Depth, ops: Iterable[str]) -> list[str]:
    """Return the lines that make `program`; none where the decomposition is not torch's."""
    if depth in (Depth.DEFINED, Depth.MEASURED):
        return []
    lines = ["table = torch.export.default_decompositions()"]
    if depth is Depth.TORCH:
        named = ", ".join(f"torch.ops.{op}" for op in dict.fromkeys(ops) if op.startswith("aten."))
        lines.append(f"table.update(torch._decomp.get_decompositions([{named}]))")
    return [*lines, "program = torch.export.export(model, args).run_decompositions(table)"]
