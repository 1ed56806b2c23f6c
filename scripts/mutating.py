"""Mutates random models' graphs and interfaces, and holds `compare` to an independent oracle.

A seed decides the model, the sample and the mutation, so `trial(seed, ...)` repeats a failure.
"""

from __future__ import annotations

import copy
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import numpy as np
import onnx
import oracle
import random_models
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from graphcheck import pipeline
from graphcheck.errors import GraphcheckError
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.results import Comparison
from graphcheck.runtime.client import Workers

_SEEDS_PER_MODEL = 4  # an export costs as much as a comparison
_SIZES = (0.003, 0.01, 0.05, 0.3, 1.0)  # of a change in values; the least is just over the oracle's band
_LIKE = (
    ("Relu", "Tanh", "Sigmoid", "Erf", "Elu", "LeakyRelu", "HardSwish", "Softsign"),
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Softmax", "LogSoftmax", "Hardmax"),
    ("ArgMax", "ArgMin"),
    ("Greater", "Less"),
    ("ReduceMean", "ReduceMax", "ReduceL2"),
)
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "alpha": lambda old: old * 1.1,
    "beta": lambda old: old * 0.9,
    "epsilon": lambda old: old * 1000,
    "axis": lambda old: old - 1,
    "axes": lambda old: [axis + 1 for axis in old],
    "perm": lambda old: sorted(old),
    "pads": lambda old: [old[0] + old[2], old[1], 0, old[3]],
    "keepdims": lambda old: 1 - old,
    "transB": lambda old: 1 - old,
    "count_include_pad": lambda old: 1 - old,
}

Mutation = Callable[[GraphProto, Random], None]
HARMFUL: dict[str, Mutation] = {}
HARMLESS: dict[str, Mutation] = {}
_Item = TypeVar("_Item")


class _NoPlace(Exception):
    """The graph has nothing that this mutation applies to. Raised before any edit."""


def _among(table: dict[str, Mutation]) -> Callable[[Mutation], Mutation]:
    return lambda mutation: table.setdefault(mutation.__name__.replace("_", " "), mutation)


def _pick(rng: Random, items: Iterable[_Item]) -> _Item:
    if not (items := list(items)):
        raise _NoPlace
    return rng.choice(items)


def _ports(graph: GraphProto) -> set[str]:
    return {port.name for port in (*graph.input, *graph.output)}


def _forms(graph: GraphProto) -> dict[str, tuple[int, ...]]:
    """Return the shape of each float tensor that depends on an input, in the order of computation."""
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {v.name: v.type.tensor_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}
    live = [port.name for port in graph.input]
    for node in graph.node:
        live += node.output if set(node.input) & set(live) else ()
    floats = (name for name in live if name in types and types[name].elem_type == TensorProto.FLOAT)
    return {name: tuple(dim.dim_value for dim in types[name].shape.dim) for name in floats}


def _computing(graph: GraphProto) -> list[NodeProto]:
    forms = _forms(graph)
    return [node for node in graph.node if node.output[0] in forms]


def _fresh(graph: GraphProto) -> str:
    taken = {name for node in graph.node for name in node.output} | {t.name for t in graph.initializer}
    return next(name for i in itertools.count() if (name := f"added_{i}") not in taken)


def _constant(graph: GraphProto, value: np.ndarray | np.generic) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := _fresh(graph)))
    return name


def append(
    graph: GraphProto, name: str, op: str, *constants: np.ndarray | np.generic, **attributes: Any
) -> None:
    """Pass a tensor through one more node, whose result takes over its name."""
    operands = [_constant(graph, value) for value in constants]
    at, producer = next((i, node) for i, node in enumerate(graph.node) if name in node.output)
    producer.output[list(producer.output).index(name)] = before = _fresh(graph)
    graph.node.insert(at + 1, helper.make_node(op, [before, *operands], [name], **attributes))


def _rename(graph: GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)


def _two(rng: Random, ports: Sequence[Any]) -> tuple[Any, Any]:
    return _pick(rng, itertools.combinations(ports, 2))


def _exchange(first: Any, second: Any) -> None:
    kept = copy.deepcopy(first)
    first.CopyFrom(second)
    second.CopyFrom(kept)


def _edit(graph: GraphProto, rng: Random, ranks: range, change: Callable[[np.ndarray], Any]) -> None:
    """Change one stored float tensor of such a rank."""
    stored = [*graph.initializer, *(node.attribute[0].t for node in graph.node if node.op_type == "Constant")]
    tensor = _pick(rng, (t for t in stored if t.data_type == TensorProto.FLOAT and len(t.dims) in ranks))
    changed = np.asarray(change(numpy_helper.to_array(tensor)), np.float32)
    tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))


def _noise(rng: Random, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(rng.getrandbits(32)).normal(0, rng.choice(_SIZES), shape)


def _one_of(rng: Random, count: int) -> np.ndarray:
    return np.arange(count) == rng.randrange(count)


@_among(HARMFUL)
def weights(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(2, 5), lambda w: w * (1 + _noise(rng, rng.choice(((), w.shape)))))


@_among(HARMFUL)
def one_weight(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1, 5), lambda w: w + _one_of(rng, w.size).reshape(w.shape) * rng.choice(_SIZES))


@_among(HARMFUL)
def weights_in_another_order(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1, 5), lambda w: rng.choice((w[::-1], w[..., ::-1], w.T.reshape(w.shape))))


@_among(HARMFUL)
def bias(graph: GraphProto, rng: Random) -> None:
    _edit(
        graph, rng, range(1, 2), lambda b: rng.choice((b * 0, b + _noise(rng, ()), b + _noise(rng, b.shape)))
    )


@_among(HARMFUL)
def scalar(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1), lambda c: rng.choice((c * (1 + rng.choice(_SIZES)), c + 0.1, c * 1e-5, -c)))


@_among(HARMFUL)
def one_channel(graph: GraphProto, rng: Random) -> None:
    forms = _forms(graph)
    name = _pick(rng, (node.output[0] for node in _computing(graph) if all(forms[node.output[0]] or [0])))
    shape = forms[name]
    axis = rng.randrange(len(shape))
    factors = np.where(_one_of(rng, shape[axis]), rng.choice((0, -1, 1 + rng.choice(_SIZES))), 1)
    append(graph, name, "Mul", factors.astype(np.float32).reshape(-1, *[1] * (len(shape) - axis - 1)))


@_among(HARMFUL)
def attribute(graph: GraphProto, rng: Random) -> None:
    old = _pick(rng, (each for node in graph.node for each in node.attribute if each.name in _ATTRIBUTES))
    old.CopyFrom(helper.make_attribute(old.name, _ATTRIBUTES[old.name](helper.get_attribute_value(old))))


@_among(HARMFUL)
def op_type(graph: GraphProto, rng: Random) -> None:
    node, like = _pick(rng, ((node, like) for node in graph.node for like in _LIKE if node.op_type in like))
    node.op_type = rng.choice([op for op in like if op != node.op_type])
    if like is _LIKE[0]:
        node.ClearField("attribute")


@_among(HARMFUL)
def dropped_node(graph: GraphProto, rng: Random) -> None:
    forms, ports = _forms(graph), _ports(graph)
    places = (
        (n, name) for n in _computing(graph) for name in n.input if forms.get(name) == forms[n.output[0]]
    )
    node, source = _pick(rng, places)
    if (name := node.output[0]) in ports:
        node.CopyFrom(helper.make_node("Identity", [source], [name]))
    else:
        graph.node.remove(node)
        _rename(graph, {name: source})


@_among(HARMFUL)
def inserted_node(graph: GraphProto, rng: Random) -> None:
    size = np.float32(rng.choice(_SIZES))
    steps = [("Relu",), ("Sigmoid",), ("Tanh",), ("Neg",), ("Abs",), ("Softmax",), ("Round",), ("Sqrt",)]
    steps += [("Add", size), ("Mul", np.float32(1 + size)), ("Clip", np.float32(-2), np.float32(2))]
    append(graph, _pick(rng, _computing(graph)).output[0], *rng.choice(steps))


@_among(HARMFUL)
def rewired_operand(graph: GraphProto, rng: Random) -> None:
    forms = _forms(graph)
    order = list(forms)
    places = (
        (node, at, other)
        for node in _computing(graph)
        for at, name in enumerate(node.input)
        for other in order[: order.index(node.output[0])]
        if other != name and forms[other] == forms.get(name)
    )
    node, at, other = _pick(rng, places)
    node.input[at] = other


@_among(HARMFUL)
def swapped_operands(graph: GraphProto, rng: Random) -> None:
    node = _pick(rng, (node for node in _computing(graph) if node.op_type in ("Sub", "Div", "Concat")))
    node.input.reverse()


@_among(HARMFUL)
def dropout_left_on(graph: GraphProto, rng: Random) -> None:
    name, ratio = _pick(rng, _computing(graph)).output[0], np.float32(rng.choice((0.02, 0.1, 0.5)))
    append(graph, name, "Dropout", ratio, np.True_, seed=rng.getrandbits(16))
    if rng.random() < 0.7:  # onnxruntime's optimizer deletes a Dropout whose mask nothing reads
        next(node for node in graph.node if name in node.output).output.append(mask := _fresh(graph))
        graph.node.append(helper.make_node("Not", [mask], [_fresh(graph)]))


@_among(HARMFUL)
def swapped_output_values(graph: GraphProto, rng: Random) -> None:
    """Names and order stay, and each holds the other's tensor."""
    first, second = _two(rng, graph.output)
    _rename(graph, {first.name: second.name, second.name: first.name})
    _exchange(first, second)


@_among(HARMFUL)
def swapped_output_names(graph: GraphProto, rng: Random) -> None:
    first, second = _two(rng, graph.output)
    _rename(graph, {first.name: second.name, second.name: first.name})


@_among(HARMFUL)
def dropped_output(graph: GraphProto, rng: Random) -> None:
    graph.output.remove(rng.choice(_two(rng, graph.output)))


@_among(HARMFUL)
def repeated_output(graph: GraphProto, rng: Random) -> None:
    """One output holds a copy of another."""
    kept, lost = rng.sample(_two(rng, graph.output), 2)
    name = lost.name
    _rename(graph, {name: _fresh(graph)})
    graph.node.append(helper.make_node("Identity", [kept.name], [name]))
    lost.CopyFrom(helper.make_value_info(name, kept.type))


@_among(HARMFUL)
def intermediate_among_outputs(graph: GraphProto, rng: Random) -> None:
    """It pushes an output back by one place, or takes its place."""
    at = rng.randrange(len(graph.output))
    graph.output.insert(at, _intermediate(graph, rng))
    if rng.random() < 0.5:
        del graph.output[at + 1]


@_among(HARMFUL)
def reshaped_output(graph: GraphProto, rng: Random) -> None:
    port = rng.choice(graph.output)
    first, last = np.array([0]), np.array([-1])
    steps = [("Transpose",), ("Reshape", last), ("Unsqueeze", first), ("Slice", first, last, last)]
    append(graph, port.name, *rng.choice(steps))
    port.type.tensor_type.ClearField("shape")


@_among(HARMFUL)
def recast_output(graph: GraphProto, rng: Random) -> None:
    port = rng.choice(graph.output)
    types = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL)
    to = rng.choice([each for each in types if each != port.type.tensor_type.elem_type])
    append(graph, port.name, "Cast", to=to)
    port.type.tensor_type.elem_type = to


@_among(HARMFUL)
def swapped_input_values(graph: GraphProto, rng: Random) -> None:
    """Names and order stay, and each goes where the other should."""
    first, second = _two(rng, graph.input)
    _rename(graph, {first.name: second.name, second.name: first.name})
    _exchange(first, second)


@_among(HARMFUL)
def swapped_input_names(graph: GraphProto, rng: Random) -> None:
    first, second = _two(rng, graph.input)
    _rename(graph, {first.name: second.name, second.name: first.name})


@_among(HARMLESS)
def nothing(graph: GraphProto, rng: Random) -> None:
    pass


@_among(HARMLESS)
def reordered_outputs(graph: GraphProto, rng: Random) -> None:
    """Harmless where the names are the model's; the oracle sees when it is not."""
    _exchange(*_two(rng, graph.output))


@_among(HARMLESS)
def reordered_inputs(graph: GraphProto, rng: Random) -> None:
    _exchange(*_two(rng, graph.input))


@_among(HARMLESS)
def renamed_outputs(graph: GraphProto, rng: Random) -> None:
    ports = rng.sample(list(graph.output), rng.randint(1, len(graph.output)))
    _rename(graph, {port.name: f"result_{rng.getrandbits(32):x}" for port in ports})


@_among(HARMLESS)
def renamed_inputs(graph: GraphProto, rng: Random) -> None:
    ports = rng.sample(list(graph.input), rng.randint(1, len(graph.input)))
    _rename(graph, {port.name: f"feed_{rng.getrandbits(32):x}" for port in ports})


@_among(HARMLESS)
def stripped_names(graph: GraphProto, rng: Random) -> None:
    inner = {name for node in graph.node for name in node.output} | {t.name for t in graph.initializer}
    _rename(graph, {name: f"t{i}" for i, name in enumerate(sorted(inner - _ports(graph)))})
    for node in graph.node:
        node.name = ""


@_among(HARMLESS)
def intermediate_as_last_output(graph: GraphProto, rng: Random) -> None:
    graph.output.append(_intermediate(graph, rng))


@_among(HARMLESS)
def idle_nodes(graph: GraphProto, rng: Random) -> None:
    name = _pick(rng, _computing(graph)).output[0]
    chains = [
        [("Identity",)],
        [("Neg",)] * 2,
        [("Transpose",)] * 2,
        [("Dropout", np.float32(0.5), np.False_)],
    ]
    chains += [[("Add", np.float32(0))], [("Mul", np.float32(4)), ("Div", np.float32(4))]]
    for step in rng.choice(chains):
        append(graph, name, *step)


@_among(HARMLESS)
def dead_node(graph: GraphProto, rng: Random) -> None:
    graph.node.append(helper.make_node("Exp", [_pick(rng, _forms(graph))], [_fresh(graph)]))


@_among(HARMLESS)
def commuted_operands(graph: GraphProto, rng: Random) -> None:
    _pick(rng, (node for node in _computing(graph) if node.op_type in ("Add", "Mul", "Max"))).input.reverse()


@_among(HARMLESS)
def op_spelled_otherwise(graph: GraphProto, rng: Random) -> None:
    node = _pick(rng, (node for node in _computing(graph) if node.op_type in ("Relu", "Sub", "Softmax")))
    if node.op_type == "Relu":
        node.op_type = "Max"
        node.input.append(_constant(graph, np.float32(0)))
    elif node.op_type == "Sub":
        node.input.reverse()
        append(graph, node.output[0], "Neg")
    else:
        node.op_type = "LogSoftmax"
        append(graph, node.output[0], "Exp")


def _intermediate(graph: GraphProto, rng: Random) -> onnx.ValueInfoProto:
    name = _pick(rng, (node.output[0] for node in _computing(graph) if node.output[0] not in _ports(graph)))
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


@dataclass(frozen=True)
class Mutant:
    """A model, and its graph after one mutation; half have a harmless one on top, as a disguise."""

    original: random_models.Original
    graph: onnx.ModelProto
    kinds: tuple[str, ...]


_original = functools.lru_cache(maxsize=1)(random_models.build)


def mutant(seed: int) -> Mutant:
    """Return the mutant of a seed."""
    original, rng = _original(seed // _SEEDS_PER_MODEL), Random(f"mutation {seed}")
    graph = copy.deepcopy(original.graph)
    tables = [HARMFUL | HARMLESS, HARMLESS][: rng.randint(1, 2)]
    return Mutant(original, graph, tuple(_apply(table, graph.graph, rng) for table in tables))


def _apply(table: dict[str, Mutation], graph: GraphProto, rng: Random) -> str:
    while True:
        kind = rng.choice(list(table))
        try:
            table[kind](graph, rng)
        except _NoPlace:
            continue
        return kind


@dataclass(frozen=True)
class Trial:
    """What the oracle and `compare` made of one mutant."""

    seed: int
    kinds: tuple[str, ...]
    truth: str  # the oracle's word
    outcome: str  # one of FAILURES, or "right", "only strict", "refused" or "not judged"
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: seed {self.seed} ({', '.join(self.kinds)}; {self.truth}) {self.detail}"


FAILURES = ("false pass", "false alarm", "crash")


def trial(seed: int, workers: Workers, folder: Path) -> Trial:
    """Make a seed's mutant in `folder`, and hold `compare` to the oracle."""
    made, path = mutant(seed), folder / "mutant.onnx"
    onnx.save(made.graph, path)
    truth = oracle.judge(made.original, path)
    wrong, sound = truth in ("changed", "broken"), truth == "same" and made.kinds[0] in HARMLESS
    ending = functools.partial(Trial, seed, made.kinds, truth)

    def compare(strict: bool) -> Comparison:
        options = Options(onnx=path, cache=False, strict=strict)
        subject = models.from_objects(made.original.model, made.original.inputs, options)
        return pipeline.compare(subject, options, workers=workers, depth="layers")

    try:
        result = compare(strict=wrong)
        errors = [finding for finding in result.findings if finding.severity == "error"]
        if wrong and result.verdict == "pass":
            return ending("false pass")
        if wrong and not errors and (lenient := compare(strict=False)).verdict == "pass":
            said = [f"{gap.what}: {gap.why}" for gap in lenient.gaps]
            said += [f"a {finding.kind} warning" for finding in lenient.findings]
            return ending("only strict", "; ".join(said))
    except GraphcheckError as error:
        return ending("false alarm" if sound else "refused", error.cause)
    except Exception:
        return ending("crash", traceback.format_exc(limit=-3))
    if sound and result.verdict != "pass":
        return ending(
            "false alarm", "; ".join(f"{f.kind} in {f.modules}: {f.detail or f.error}" for f in errors)
        )
    return ending("right" if wrong or sound else "not judged")
