"""States beside the KV cache, experts, and a decoder's own ports, in onnxruntime-genai's files."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
import transformers
from families import building, faults, oracle
from generation_faults import File
from onnx import helper

from graphcheck import pipeline
from graphcheck.errors import InputError
from graphcheck.interface import state_links
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.precision import FP16
from graphcheck.verdict import excuses


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: building.checkpoint(folder, name)


@pytest.fixture
def compare(workers):
    def compare(source, folder, steps=2):
        options = Options(onnx=folder, inputs=source / "prompt.txt", steps=steps, probe=False)
        return pipeline.compare(models.load(f"hf:{source}", options), options, workers=workers)

    return compare


@pytest.fixture
def edited(tmp_path):
    def edited(folder, edit):
        copy = shutil.copytree(folder, tmp_path / "edited")
        file = File.load(copy / "model.onnx", len(building.PROMPT))
        edit(file)
        onnx.save(file.model, copy / "model.onnx")
        return copy

    return edited


def errors_of(report):
    return [(finding.modules[0], finding.step) for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize(
    "names",
    [
        ("cache.2.conv_states.0", "past.2.conv", "present_conv.2", "past_conv_states.2"),
        ("cache.0.conv_states.0", "past_conv.0", "past_conv_states.0", "past_key_values.0.conv_state"),
        ("cache.0.recurrent_states.0", "past.0.recurrent", "past_ssm.0", "present_recurrent.0"),
    ],
)
def test_a_state_has_one_slot_under_all_its_names(names):
    slots = state_links.slots([*names, "cache.0.conv_states.1", "cache.1.conv_states.0", "past.0.key"])
    assert [name for name, slot in slots.items() if slot == slots[names[0]]] == list(names)


@pytest.mark.parametrize(
    ("family", "precision"),
    [("lfm2-moe", "int4"), ("lfm2", "int8"), ("qwen3.5", "fp16-cuda"), ("llama-mha", "fp16")],
)
def test_a_correct_file_passes_with_its_states_compared(checkpoint, compare, family, precision):
    source = checkpoint(family)
    report = compare(source, building.built(source, precision))
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])


def _as_transformers_js(file):
    def renamed(name):
        return re.sub(r"^(past|present)\.(\d+)\.conv$", r"\1_conv.\2", name)

    graph = file.model.graph
    for port in (*graph.input, *graph.output):
        port.name = renamed(port.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))


def test_states_are_known_by_the_names_of_transformers_js(checkpoint, compare, edited):
    source = checkpoint("lfm2")
    report = compare(source, edited(building.built(source, "int4"), _as_transformers_js))
    assert report.verdict == "pass"
    assert ("present_conv.2", "cache.2.conv_states.0") in {
        (each.graph, each.model) for each in report.bindings
    }


@pytest.mark.parametrize(
    ("family", "precision", "fault", "step"),
    [
        ("lfm2", "int4", "conv state: written shifted", 0),
        ("lfm2", "int4", "conv state: read shifted", 1),
        ("lfm2", "fp32", "conv state: another layer's is read", 1),
        ("qwen3.5", "fp32", "recurrent state: read a fifth down", 1),
        ("llama-mha", "fp32", "epsilon: of a norm", 0),
        ("lfm2-moe", "fp32", "experts: swapped", 0),
        ("lfm2-moe", "fp16-cuda", "experts: swapped", 0),
        ("lfm2-moe", "int4", "experts: 15% up", 0),
        ("gpt-oss", "int4", "router: one expert fewer", 0),
    ],
)
def test_a_fault_is_one_finding_at_its_module_and_step(
    checkpoint, compare, tmp_path, family, precision, fault, step
):
    site = faults.Site(checkpoint(family), (precision,), tmp_path / "faulty", pick=1)
    modules = faults.FAULTS[fault](site)
    ((module, found_at),) = errors_of(compare(site.source, site.folder, steps=step + 1))
    assert re.fullmatch(modules, module)
    assert found_at == step


@pytest.mark.parametrize("projection", ["q_proj", "k_proj"])
def test_a_wrong_int4_weight_before_a_rotation_is_judged_by_itself(checkpoint, compare, tmp_path, projection):
    source, module = checkpoint("llama-mha"), f"model.layers.0.self_attn.{projection}"
    wrong = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    wrong.get_submodule(module).weight.mul_(1.1)
    folder = building.convert(building.save(wrong, tmp_path / "wrong"), tmp_path / "file", "int4")
    report = compare(source, folder, steps=1)
    assert errors_of(report) == [(module, 0)]
    assert "times the model's" in report.findings[0].detail


@pytest.mark.parametrize("position", [-1, -2])
def test_pruned_logits_must_be_those_of_the_last_position(checkpoint, compare, edited, position):
    def choose(file):
        gather = next(node for node in file.model.graph.node if node.name == "/lm_head/prune/Gather")
        gather.input[1] = file.constant(np.array(position))

    source = checkpoint("llama-mha")
    report = compare(source, edited(building.built(source, "int4", "prune_lm_head=true"), choose), steps=1)
    assert (report.verdict, len(report.findings)) == (("pass", 0) if position == -1 else ("mismatch", 1))
    assert any("last position only" in notice for notice in report.notices)


def test_a_quantized_cache_is_refused_and_not_blamed(checkpoint, compare, tmp_path):
    scales = tmp_path / "scales.json"
    scales.write_text(json.dumps({"scales": {"k_scales": [0.03] * 3, "v_scales": [0.03] * 3}}))
    source = checkpoint("llama-mha")
    options = ("kv_cache_quant_scheme=int8_per_tensor", f"kv_cache_scale_file={scales}")
    with pytest.raises(InputError, match="keeps its cache quantized"):
        compare(source, building.convert(source, tmp_path / "file", "fp32", *options))


# Near ties at a router.


def _with_twin_experts(folder, twins):
    """Save a model in whose first router some experts have scores that fp16 cannot tell apart."""
    model = building.model_of(building.FAMILIES["gpt-oss"])
    router = model.model.layers[0].mlp.router.requires_grad_(False)
    router.weight.copy_(router.weight.half())
    router.bias.copy_(router.bias.half())
    for first, second in twins:
        router.weight[second] = router.weight[first]
        router.bias[second] = router.bias[first] - 1e-6  # at a tie, the CPU takes the later expert
    for layer in model.model.layers:
        layer.mlp.experts.requires_grad_(False).down_proj.mul_(3)  # so that a flip costs more than the budget
    return building.save(model, folder / "checkpoint")


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    source = _with_twin_experts(tmp_path_factory.mktemp("tied"), [(4, 5)])
    return source, building.built(source, "fp16-cuda")


def test_a_near_tie_at_a_router_is_excused_also_in_the_steps_after_it(tied, compare):
    source, folder = tied
    losses = oracle.loss_of(folder / "model.onnx", oracle.text_of(source))
    assert [loss > FP16.budget for loss in losses[:6]] == [False] * 4 + [
        True
    ] * 2  # one token flips, at step 4
    report = compare(source, folder, steps=6)
    assert (report.verdict, report.findings) == ("pass", [])
    excused = [
        output.step for output in report.outputs if output.excuse and output.excuse.reason == excuses.NEAR_TIE
    ]
    assert excused == [4, 5]


def test_a_router_that_turns_choices_which_are_no_ties_fails(tied, compare, edited):
    def shun_one_expert(file):
        nodes = file.model.graph.node
        experts = next(node for node in nodes if node.op_type == "MoE")
        favour = file.constant(np.float16([0, 0, 0, -0.15, 0, 0, 0, 0]))  # turns one token of the prompt
        nodes.insert(
            list(nodes).index(experts), helper.make_node("Add", [experts.input[1], favour], ["favoured"])
        )
        experts.input[1] = "favoured"

    source, folder = tied
    ((module, _),) = errors_of(compare(source, edited(folder, shun_one_expert), steps=1))
    assert module.startswith("model.layers.0.mlp")


def test_flips_of_most_tokens_are_not_excused(tmp_path, compare):
    source = _with_twin_experts(
        tmp_path, [(0, other) for other in range(1, 4)] + [(4, other) for other in range(5, 8)]
    )
    report = compare(source, building.built(source, "fp16-cuda"), steps=1)
    assert [finding.kind for finding in report.findings] == ["budget"]
