"""Plants a fault in a copy of the builder's file, and says which modules a finding may name.

A fault of a weight is made in the checkpoint, which the builder then converts. Others are made in the graph.
"""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from generation_faults import File
from onnx import helper

from families import building


class DoesNotApply(Exception):
    """The file has no place for such a fault."""


@dataclass(frozen=True)
class Site:
    """A correct file, and where its faulty copy goes."""

    source: Path  # the checkpoint
    build: tuple[str, ...]  # the precision, and the builder's options
    folder: Path
    pick: int  # chooses among the places that could have the fault

    def one_of(self, places: list):
        if not places:
            raise DoesNotApply
        return places[self.pick % len(places)]


# Writes the faulty file, and returns a pattern for the first module of its finding.
Plant = Callable[[Site], str]

# The model's modules for each sort of node. The builder has names of its own for them.
_ATTENTION = "self_attn"
_MIXER = "(conv|linear_attn)"
_EXPERTS = "(mlp|feed_forward)"
_NORMS = {"input": "input_layernorm", "operator": "operator_norm", "ffn": "ffn_norm"}


def _inside(node: onnx.NodeProto, module: str) -> str:
    """Return the pattern for a module of a node's layer, or one of its children."""
    layer = re.search(r"layers\.\d+", node.name)[0]
    return rf".*\.{re.escape(layer)}\.{module}(\..*)?"


# In the checkpoint.


def _in_weight(pattern: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    def plant(site: Site) -> str:
        source = Path(shutil.copytree(site.source, site.folder.with_name(f"{site.folder.name}-checkpoint")))
        weights = safetensors.torch.load_file(source / "model.safetensors")
        name = site.one_of(
            [name for name in sorted(weights) if re.search(pattern, name) and "visual" not in name]
        )
        weights[name] = change(weights[name]).contiguous()
        safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})
        building.convert(source, site.folder, *site.build)

        owner = re.escape(name.rpartition(".")[0])
        return owner + r"\.gate" if name.endswith("expert_bias") else owner  # which its router applies

    return plant


def _noisy(weight: torch.Tensor) -> torch.Tensor:
    return weight + 0.5 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


# In the graph.


def _in_node(ops: str, module: str | None, change: Callable[[File, onnx.NodeProto], str | None]) -> Plant:
    """`change` edits one node of these ops. It returns the module, where none is given."""

    def plant(site: Site) -> str:
        shutil.copytree(building.built(site.source, *site.build), site.folder)
        file = File.load(site.folder / "model.onnx", len(building.PROMPT))
        node = site.one_of([node for node in file.model.graph.node if re.fullmatch(ops, node.op_type)])
        found = change(file, node)
        file.drop_unread()
        onnx.save(file.model, site.folder / "model.onnx")
        return found if module is None else _inside(node, module)

    return plant


def _setting(name: str, change: Callable) -> Callable[[File, onnx.NodeProto], None]:
    def edit(file: File, node: onnx.NodeProto) -> None:
        attribute = next((each for each in node.attribute if each.name == name), None)
        if attribute is None:
            raise DoesNotApply
        attribute.CopyFrom(helper.make_attribute(name, change(helper.get_attribute_value(attribute))))

    return edit


def _epsilon(file: File, node: onnx.NodeProto) -> str:
    _setting("epsilon", lambda _: 0.1)(file, node)
    if "final_norm" in node.name:
        return r".*model\.(norm|embedding_norm|final_layernorm)"
    if node.op_type == "GatedRMSNorm":
        return _inside(node, r"linear_attn\.norm")
    if head := re.search(r"/([qk])_norm/", node.name):
        return _inside(node, rf"self_attn\.{head[1]}\w*norm")
    place = re.search(r"/(\w+)_layernorm/", node.name)[1]
    return _inside(node, _NORMS.get(place, f"{place}_layernorm"))


def _rotary_table(file: File, node: onnx.NodeProto) -> str:
    """Give every layer tables whose positions are halved."""
    changed = {}
    for each in file.model.graph.node:
        for position, name in enumerate(each.input):
            if name.startswith(("cos_cache", "sin_cache")):
                if name not in changed:
                    changed[name] = file.changed(name, lambda table: table[np.arange(len(table)) // 2])
                each.input[position] = changed[name]
    return r".*\.(rotary_emb|pos_emb|layers\.[01]\.self_attn)"


def _window(file: File, node: onnx.NodeProto) -> None:
    if any(each.name == "sliding_window_cache" for each in node.attribute):
        raise DoesNotApply  # its buffers would need another length too
    _setting("local_window_size", lambda _: file.prompt + 1)(file, node)


def _key_for_value(file: File, node: onnx.NodeProto) -> None:
    key, value = (3, 4) if node.op_type == "GroupQueryAttention" else (6, 7)
    if len(node.input) <= value or not node.input[value]:
        raise DoesNotApply
    node.input[key], node.input[value] = node.input[value], node.input[key]


def _other_layers_state(file: File, node: onnx.NodeProto) -> None:
    other = next(
        each for each in file.model.graph.node if each.op_type == node.op_type and each.name != node.name
    )
    node.input[3] = other.input[3]


def _insert(
    file: File, node: onnx.NodeProto, op: str, operand: np.ndarray, *, written: bool, **settings
) -> None:
    """Put an op before the state that a node reads, or after the one that it writes."""
    name, constant = f"{node.name}/planted", file.constant(operand)
    nodes = file.model.graph.node
    if written:
        ends, node.output[1] = (name, node.output[1]), name
    else:
        ends, node.input[3] = (node.input[3], name), name
    nodes.insert(
        list(nodes).index(node) + written,
        helper.make_node(op, [ends[0], constant], [ends[1]], name, **settings),
    )


def _shifted_state(*, written: bool) -> Callable[[File, onnx.NodeProto], None]:
    def edit(file: File, node: onnx.NodeProto) -> None:
        columns = (
            next(each for each in file.model.graph.initializer if each.name == node.input[1]).dims[-1] - 1
        )
        _insert(file, node, "Gather", np.roll(np.arange(columns), 1), written=written, axis=2)

    return edit


def _scaled_state(factor: float, *, written: bool) -> Callable[[File, onnx.NodeProto], None]:
    def edit(file: File, node: onnx.NodeProto) -> None:
        port = next(each for each in file.model.graph.input if each.name == node.input[3])
        dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        _insert(file, node, "Mul", np.array(factor, dtype), written=written)

    return edit


def _swapped_experts(file: File, node: onnx.NodeProto) -> None:
    """Swap the first four experts with the last four, in all that the node holds of them."""
    for position, name in enumerate(node.input):
        if position > 1 and name:
            node.input[position] = file.changed(name, lambda stack: np.roll(stack, len(stack) // 2, 0))


def _experts_scaled(file: File, node: onnx.NodeProto) -> None:
    position = 4 if node.op_type == "MoE" else 6  # the second weights, or their scales
    node.input[position] = file.changed(node.input[position], lambda array: array * 1.15)


def _gate_for_value(file: File, node: onnx.NodeProto) -> None:
    for position in (2,) if node.op_type == "MoE" else (2, 3):
        node.input[position] = file.changed(
            node.input[position], lambda stack: stack[:, np.arange(stack.shape[1]) ^ 1]
        )


def _unnormalized(file: File, node: onnx.NodeProto) -> None:
    _setting("normalize_routing_weights", lambda _: 0)(file, node)


_CONVOLUTION, _RECURRENCE, _MOE = "CausalConvWithState", "LinearAttention", "Q?MoE"
_ATTENDING = "(GroupQuery|MultiHead)Attention"

FAULTS: dict[str, Plant] = {
    "weight: noise in an attention": _in_weight(r"self_attn\.\w+_proj\.weight", _noisy),
    "weight: an attention's, a tenth up": _in_weight(r"self_attn\.\w+\.weight", lambda weight: weight * 1.1),
    "weight: an MLP's, a tenth down": _in_weight(
        r"(mlp|feed_forward)\.(\w+_proj|\w+_linear|fc\d|w\d|shared_expert\.\w+)\.weight",
        lambda weight: weight * 0.9,
    ),
    "weight: a norm's, reversed": _in_weight(r"norm\.weight", lambda weight: weight.flip(0)),
    "weight: a bias, negated": _in_weight(r"(proj|fc\d|dense|router)\.bias", lambda bias: -bias),
    "weight: noise in a mixer": _in_weight(r"(conv|linear_attn)\.\w+_proj\w*\.weight", _noisy),
    "weight: a kernel, reversed": _in_weight(r"(conv\.conv|conv1d)\.weight", lambda kernel: kernel.flip(-1)),
    "weight: a decay": _in_weight("A_log", lambda decay: decay + 1),
    "epsilon: of a norm": _in_node(".*LayerNormalization|GatedRMSNorm", None, _epsilon),
    "scale: of the scores": _in_node(_ATTENDING, _ATTENTION, _setting("scale", lambda scale: scale * 1.5)),
    "rotary: positions halved": _in_node(_ATTENDING, None, _rotary_table),
    "window: ends after the prompt": _in_node(_ATTENDING, _ATTENTION, _window),
    "cache: key and value read in turn": _in_node(_ATTENDING, _ATTENTION, _key_for_value),
    "conv state: another layer's is read": _in_node(_CONVOLUTION, _MIXER, _other_layers_state),
    "conv state: read shifted": _in_node(_CONVOLUTION, _MIXER, _shifted_state(written=False)),
    "conv state: written shifted": _in_node(_CONVOLUTION, _MIXER, _shifted_state(written=True)),
    "conv state: forgotten": _in_node(_CONVOLUTION, _MIXER, _scaled_state(0, written=False)),
    "conv: another activation": _in_node(
        _CONVOLUTION, _MIXER, _setting("activation", lambda name: "none" if name == b"silu" else "silu")
    ),
    "recurrent state: another layer's is read": _in_node(_RECURRENCE, _MIXER, _other_layers_state),
    "recurrent state: read a fifth down": _in_node(_RECURRENCE, _MIXER, _scaled_state(0.8, written=False)),
    "recurrent state: written a fifth down": _in_node(_RECURRENCE, _MIXER, _scaled_state(0.8, written=True)),
    "recurrence: another scale": _in_node(_RECURRENCE, _MIXER, _setting("scale", lambda _: 0.01)),
    "router: noise in its weight": _in_weight(r"(gate|router)\.weight", _noisy),
    "router: its bias, reversed": _in_weight("expert_bias", lambda bias: bias.flip(0)),
    "router: one expert fewer": _in_node(_MOE, _EXPERTS, _setting("k", lambda count: count - 1)),
    "router: weights not normalized": _in_node(_MOE, _EXPERTS, _unnormalized),
    "experts: swapped": _in_node(_MOE, _EXPERTS + r"\.experts", _swapped_experts),
    "experts: 15% up": _in_node(_MOE, _EXPERTS + r"\.experts", _experts_scaled),
    "experts: gate and value in turn": _in_node(_MOE, _EXPERTS + r"\.experts", _gate_for_value),
}
