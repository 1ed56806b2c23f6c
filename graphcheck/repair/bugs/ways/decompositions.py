"""Rewrites the ops under suspicion as simpler ones, by torch's own decompositions or by their definitions.

An op that is no longer in the captured program is neither translated nor run, so it does not matter whether
its translation or its kernel is wrong.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from graphcheck.errors import ExportError
from graphcheck.repair.bugs.ways import definitions, measured_ops

_Program = Any  # a `torch.export.ExportedProgram`
_Overload = Any  # one signature of an op, such as `aten.sum.dim_IntList`
_Decompositions = dict[_Overload, Callable[..., Any]]


class Depth(enum.Enum):
    """How far the ops are taken apart, in the order in which that is tried. Values are the report's words."""

    TORCH = "with the faulty ops decomposed as torch defines them"
    CORE = "with every op decomposed into core ATen ops"
    DEFINED = "with the faulty ops written out from their definitions"
    MEASURED = "with the faulty ops as the tables or matrices that torch shows them to be"


def decomposed(program: _Program, depth: Depth, ops: Iterable[str]) -> _Program:
    """Return an exported program without `ops`, which are named as a tape names them."""
    defaults: _Decompositions = dict(torch.export.default_decompositions())
    suspects = {name.rpartition(".")[2].strip("_") for name in ops}
    if depth is Depth.MEASURED:
        return _as_measured(program, defaults, suspects)
    core = program.run_decompositions(defaults)
    if depth is Depth.CORE:
        return core
    if depth is Depth.DEFINED:
        return _as_defined(program, core, defaults, suspects)

    by_torch = _torchs_decompositions(suspects)
    if not by_torch:
        raise ExportError("torch has no decomposition of it")
    return _decomposed_into_aten(program, defaults | by_torch)


def code(depth: Depth, ops: Iterable[str]) -> list[str]:
    """Return the lines that make `program` in the user's script; none if the decomposition is not torch's."""
    if depth in (Depth.DEFINED, Depth.MEASURED):
        return []
    lines = ["table = torch.export.default_decompositions()"]
    if depth is Depth.TORCH:
        listed = ", ".join(f"torch.ops.{op}" for op in dict.fromkeys(ops) if op.startswith("aten."))
        lines.append(f"table.update(torch._decomp.get_decompositions([{listed}]))")
    lines.append("program = torch.export.export(model, args).run_decompositions(table)")
    return lines


def _as_measured(program: _Program, defaults: _Decompositions, suspects: set[str]) -> _Program:
    """Return the program with products in place of each suspect that is linear along each axis."""
    # A tape names the op that a composite one, such as `interpolate`, ends in. So the others go first.
    of_other_ops = {op: function for op, function in defaults.items() if _plain_name(op) not in suspects}
    program = program.run_decompositions(of_other_ops)
    as_products = {}
    for op in _ops_in(program):
        if _plain_name(op) in suspects:
            as_products[op] = functools.partial(measured_ops.as_products, op)
    return program.run_decompositions(as_products)


def _as_defined(program: _Program, core: _Program, defaults: _Decompositions, suspects: set[str]) -> _Program:
    """Return the program with the suspects written out. `core` is the same one in core ATen ops.

    A suspect without a definition is first decomposed by torch, since its parts may have one.
    """
    by_torch = _torchs_decompositions(suspects)
    by_torch = {op: function for op, function in by_torch.items() if op not in definitions.TABLE}
    simpler = _decomposed_into_aten(program, defaults | by_torch) if by_torch else core

    there_from_the_start = _ops_in(program) & _ops_in(core)
    by_definition = {}
    for op in _ops_in(simpler):
        # What a decomposition brings in is under the same suspicion.
        is_suspect = _plain_name(op) in suspects or op not in there_from_the_start
        if is_suspect and op in definitions.TABLE:
            by_definition[op] = definitions.TABLE[op]
    if not by_definition:
        raise ExportError("graphcheck has no definition of it")
    return simpler.run_decompositions(by_definition)


def _torchs_decompositions(suspects: set[str]) -> _Decompositions:
    """Return every decomposition that torch has of these ops, also those that an export does not use."""
    table = torch._decomp.decomposition_table
    return {op: function for op, function in table.items() if _plain_name(op) in suspects}


def _decomposed_into_aten(program: _Program, decompositions: _Decompositions) -> _Program:
    """Return a program after these decompositions, with the primitives that they end in as ATen ops.

    The exporter knows few primitives, and each has a form in ATen.
    """
    with_primitives = program.run_decompositions(decompositions)
    aten_forms = {}
    for name in torch._prims.__all__:
        if not hasattr(torch.ops.prims, name):
            continue
        primitive = getattr(torch.ops.prims, name).default
        if getattr(primitive, "impl_aten", None):
            aten_forms[primitive] = primitive.impl_aten
    return with_primitives.run_decompositions(aten_forms)


def _ops_in(program: _Program) -> set[_Overload]:
    return {node.target for node in program.graph.nodes if node.op == "call_function"}


def _plain_name(op: _Overload) -> str:
    """Return an op's name without namespace, overload or underscores; "" for a plain Python function."""
    if not hasattr(op, "overloadpacket"):
        return ""
    return op.overloadpacket.__name__.strip("_")
