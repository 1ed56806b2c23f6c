"""Plants faults in decoders that carry a KV cache: onnxruntime-genai's Llamas, and optimum's Whisper.

Each planter changes a model in place and returns the modules that a finding may name, with the first step
that can show the fault. Tests and `benchmarks/generation` share them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Truth:
    modules: tuple[str, ...]
    step: int = 0

    def met_by(self, report) -> bool:
        """One error, whose first module is one of these or lies in one."""
        errors = [finding for finding in report.findings if finding.severity == "error"]
        named = f"{errors[0].modules[0]}." if len(errors) == 1 else ""
        return report.verdict == "mismatch" and named.startswith(tuple(f"{m}." for m in self.modules))


@dataclass
class File:
    """A graph without its external data, which stays in `folder`."""

    model: onnx.ModelProto
    folder: Path
    prompt: int  # tokens

    @classmethod
    def load(cls, path: Path, prompt: int) -> "File":
        return cls(onnx.load(path, load_external_data=False), path.parent, prompt)

    def changed(self, name: str, change: Callable[[np.ndarray], np.ndarray]) -> str:
        """Add a changed copy of a weight, and return its name."""
        tensor, weights = onnx.TensorProto(), self.model.graph.initializer
        tensor.CopyFrom(next(each for each in weights if each.name == name))
        array = numpy_helper.to_array(tensor, str(self.folder))
        return self.constant(change(array.copy()).astype(array.dtype))

    def constant(self, array) -> str:
        weights = self.model.graph.initializer
        weights.append(numpy_helper.from_array(np.asarray(array), f"planted{len(weights)}"))
        return weights[-1].name

    def drop_unread(self) -> None:
        read = {name for node in _nodes(self.model.graph) for name in node.input}
        weights = self.model.graph.initializer
        for position in reversed(range(len(weights))):
            if weights[position].name not in read:
                del weights[position]


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _set(node: onnx.NodeProto, **settings) -> None:
    kept = [each for each in node.attribute if each.name not in settings]
    node.ClearField("attribute")
    node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in settings.items())])


def _get(node: onnx.NodeProto, name: str):
    return next(helper.get_attribute_value(each) for each in node.attribute if each.name == name)


def _swap(names, first: int, second: int) -> None:
    names[first], names[second] = names[second], names[first]


# onnxruntime-genai's graphs


def _attentions(file: File) -> list[onnx.NodeProto]:
    return [node for node in file.model.graph.node if node.op_type == "GroupQueryAttention"]


def _in_attention(change: Callable[[File, onnx.NodeProto], None], step: int = 0, *, everywhere: bool = False):
    def plant(file: File, layer: int) -> Truth:
        nodes = _attentions(file)
        layers = range(len(nodes)) if everywhere else [layer % len(nodes)]
        for each in layers:
            change(file, nodes[each])
        return Truth((f"model.layers.{layers[0]}.self_attn", *["model.rotary_emb"] * everywhere), step)

    return plant


def _tables(change: Callable[[File, np.ndarray], np.ndarray]):
    """Change the angles that the rotary tables hold."""

    def plant(file: File, node: onnx.NodeProto) -> None:
        made = vars(file).setdefault("tables", [])
        if not made:
            tables = []
            for name in node.input[7:9]:
                file.changed(name, lambda table: tables.append(table) or table)
            angles = np.arange(len(tables[0]))[:, None] * np.arctan2(tables[1][1], tables[0][1])
            made += [file.constant(f(change(file, angles)).astype(tables[0].dtype)) for f in (np.cos, np.sin)]
        node.input[7:9] = made

    return plant


def _other_layers_cache(file: File, layer: int) -> Truth:
    nodes = _attentions(file)
    layer %= len(nodes) - 1
    nodes[layer].input[3:5] = nodes[layer + 1].input[3:5]
    return Truth((f"model.layers.{layer}.self_attn",), 1)


def _scaled(module: str, factor: float):
    """The scales of a quantized product, or the weight of a float one."""

    def plant(file: File, layer: int) -> Truth:
        layer %= len(_attentions(file))
        start = f"/model/layers.{layer}/{module.replace('self_', '').replace('.', '/')}/MatMul"
        node = next(node for node in file.model.graph.node if node.name.startswith(start))
        position = 1 + (node.op_type == "MatMulNBits")
        node.input[position] = file.changed(node.input[position], lambda array: array * factor)
        return Truth((f"model.layers.{layer}.{module}",))

    return plant


def _late(file: File, angles: np.ndarray) -> np.ndarray:
    """Positions stop counting two tokens after the prompt."""
    return angles[np.minimum(np.arange(len(angles)), file.prompt + 1)]


GENAI = {
    "cache: key and value read in turn": _in_attention(lambda _, node: _swap(node.input, 3, 4), 1),
    "cache: key and value written in turn": _in_attention(lambda _, node: _swap(node.output, 1, 2)),
    "cache: the next layer's is read": _other_layers_cache,
    "window: shorter than the prompt": _in_attention(lambda _, node: _set(node, local_window_size=3)),
    "window: ends after the prompt": _in_attention(
        lambda file, node: _set(node, local_window_size=file.prompt + 2), 3
    ),
    "window: in every layer, after the prompt": _in_attention(
        lambda file, node: _set(node, local_window_size=file.prompt + 1), 2, everywhere=True
    ),
    "rotary: interleaved": _in_attention(lambda _, node: _set(node, rotary_interleaved=1)),
    "rotary: interleaved in every layer": _in_attention(
        lambda _, node: _set(node, rotary_interleaved=1), everywhere=True
    ),
    "rotary: off": _in_attention(lambda _, node: _set(node, do_rotary=0)),
    "rotary: another base": _in_attention(
        _tables(lambda _, angles: angles * 10 ** (np.arange(angles.shape[1]) / angles.shape[1])),
        everywhere=True,
    ),
    "positions: stop after the prompt": _in_attention(_tables(_late), 3, everywhere=True),
    "positions: halved in one layer": _in_attention(_tables(lambda _, angles: angles / 2)),
    "scale: of the scores": _in_attention(lambda _, node: _set(node, scale=_get(node, "scale") * 1.5)),
    "scale: o_proj, 10% up": _scaled("self_attn.o_proj", 1.1),
    "scale: up_proj, 10% down": _scaled("mlp.up_proj", 0.9),
    "scale: down_proj, 10% up": _scaled("mlp.down_proj", 1.1),
}


# optimum's merged Whisper decoder


def _branch(file: File, step: int) -> onnx.GraphProto:
    return _get(file.model.graph.node[-1], "then_branch" if step else "else_branch")


def _before(graph: onnx.GraphProto, reader: onnx.NodeProto, position: int, op: str, *more: str, **settings):
    """Put a node between one and its operand."""
    name = f"{reader.name}/planted{len(graph.node)}"
    node = helper.make_node(op, [reader.input[position], *more], [name], name, **settings)
    reader.input[position] = name
    graph.node.insert(list(graph.node).index(reader), node)


def _joins(file: File, layer: int) -> tuple[list[onnx.NodeProto], Truth]:
    """Return the nodes that append to a layer's key and value."""
    nodes = [n for n in _branch(file, 1).node if n.op_type == "Concat" and ".decoder." in n.input[0]]
    layer %= len(nodes) // 2
    return nodes[2 * layer : 2 * layer + 2], Truth((f"model.decoder.layers.{layer}.self_attn",), 1)


def _new_key_first(file: File, layer: int) -> Truth:
    (key, _), truth = _joins(file, layer)
    _swap(key.input, 0, 1)
    return truth


def _key_for_value(file: File, layer: int) -> Truth:
    (key, value), truth = _joins(file, layer)
    key.input[0], value.input[0] = value.input[0], key.input[0]
    return truth


def _window(file: File, layer: int) -> Truth:
    nodes, truth = _joins(file, layer)
    for node in nodes:
        bounds = ([-file.prompt - 1], [1 << 30], [2])
        _before(_branch(file, 1), node, 0, "Slice", *map(file.constant, bounds))
    return Truth(truth.modules, 3)


def _cross_cache(file: File, layer: int) -> Truth:
    layer %= sum(port.name.endswith(".encoder.key") for port in file.model.graph.input)
    key, value = (f"past_key_values.{layer}.encoder.{part}" for part in ("key", "value"))
    for node in _branch(file, 1).node:
        node.input[:] = [{key: value, value: key}.get(name, name) for name in node.input]
    return Truth((f"model.decoder.layers.{layer}.encoder_attn",), 1)


def _positions(op: str, number: int, step: int):
    """Change the length of the past. An old opset has no Min of integers, so it goes through a float."""

    def plant(file: File, layer: int) -> Truth:
        graph = _branch(file, 1)
        shape = next(n for n in graph.node if n.op_type == "Shape" and ".decoder.key" in n.input[0])
        length = next(n for n in graph.node if shape.output[0] in n.input)
        for reader in [n for n in graph.node if length.output[0] in n.input]:
            position = list(reader.input).index(length.output[0])
            operand = file.constant(np.float32(number + file.prompt * (op == "Min")))
            _before(graph, reader, position, "Cast", to=onnx.TensorProto.FLOAT)
            _before(graph, reader, position, op, operand)
            _before(graph, reader, position, "Cast", to=onnx.TensorProto.INT64)
        return Truth(("model.decoder.embed_positions",), step)

    return plant


def _scores(part: str, step: int):
    def plant(file: File, layer: int) -> Truth:
        graph = _branch(file, step)
        nodes = [node for node in graph.node if node.op_type == "Softmax" and f"/{part}/" in node.name]
        _before(graph, nodes[layer % len(nodes)], 0, "Mul", file.constant(np.float32(1.1)))
        return Truth((f"model.decoder.layers.{layer % len(nodes)}.{part}",), step)

    return plant


def _product(step: int):
    def plant(file: File, layer: int) -> Truth:
        graph = _branch(file, step)
        nodes = [node for node in graph.node if node.op_type == "MatMul" and "/fc1/" in node.name]
        node = nodes[layer % len(nodes)]
        node.input[1] = file.changed(node.input[1], lambda array: array * 1.02)
        return Truth((f"model.decoder.layers.{layer % len(nodes)}.fc1",), step)

    return plant


WHISPER = {
    "cache: the new key comes first": _new_key_first,
    "cache: key and value read in turn": _key_for_value,
    "cache: the encoder's key and value in turn": _cross_cache,
    "window: ends after the prompt": _window,
    "positions: start again": _positions("Mul", 0, 1),
    "positions: one too far": _positions("Add", 1, 1),
    "positions: stop after the prompt": _positions("Min", 2, 4),
    "scale: of the scores, with a past": _scores("self_attn", 1),
    "scale: of the cross scores, on the prompt": _scores("encoder_attn", 0),
    "scale: fc1, with a past": _product(1),
    "scale: fc1, on the prompt": _product(0),
}
