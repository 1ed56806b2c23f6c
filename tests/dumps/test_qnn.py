"""Folders as qnn-net-run writes them. The writer is a stand-in, and the values are onnxruntime's."""

import functools
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from dumps import vendors
from dumps.helpers import SAMPLES, TINY, report, run

import graphcheck
from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.dumps.qnn import names, rounding
from graphcheck.errors import InputError

GRAPH = SAMPLES / "model/tiny_cnn.onnx"
NAMES = runpy.run_path(str(TINY))
MODEL, (X,) = NAMES["get_model"](), NAMES["get_inputs"]()
MIX = "Result_0/_mix_Conv_output_0.raw"


@functools.cache
def tensors(faulty="", gain=-1.0, shift=0.0):
    """Every tensor of the graph, with the weight of the node `faulty` scaled."""
    model = onnx.load(GRAPH)
    weights = {node.input[1] for node in model.graph.node if node.name == faulty}
    for weight in (weight for weight in model.graph.initializer if weight.name in weights):
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * gain, weight.name))
    made = [node.output[0] for node in model.graph.node]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made[:-1])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip(made, session.run(made, {"input": X.numpy() + shift}), strict=True))


def changed(change, found=None):
    return {name: change(array) for name, array in (found or tensors()).items()}


def numbered(found):
    return {str(n * 7 % 11): array for n, array in enumerate(found.values())}


def on_grid(array, steps):
    step = np.ptp(array) / steps
    return np.round(array / step) * step


def compared(folder, inputs=(X,), **options):
    return graphcheck.compare(MODEL, inputs, dump=folder, **options)


def blamed(comparison):
    return [finding.modules[0] for finding in comparison.findings]


@pytest.mark.parametrize(
    ("found", "form", "precision"),
    [
        pytest.param(tensors(), {}, "fp32", id="qnn"),
        pytest.param(tensors(), {"snpe": True}, "fp32", id="snpe"),
        pytest.param(numbered(tensors()), {"last": False}, "fp32", id="numbered-nchw"),
        pytest.param(changed(np.float16), {"listed": "FLOAT_32"}, "fp16", id="widened-fp16"),
        pytest.param(changed(np.float16), {"native": True}, "fp16", id="native"),
        pytest.param(changed(np.float16), {"native": True, "listed": "FLOAT_16"}, "fp16", id="native-listed"),
        pytest.param(changed(lambda array: on_grid(array, 255)), {}, "int8", id="dequantized"),
    ],
)
def test_a_right_run_passes_whole(tmp_path, found, form, precision):
    folder = vendors.write_qnn(tmp_path / "out", found, **form)
    for result in (compared(folder), diff(open_dump(SAMPLES / "polygraphy"), open_dump(folder))):
        assert (result.verdict, result.precision, result.gaps) == ("pass", precision, [])
        assert result.coverage.aligned >= 10


@pytest.mark.parametrize(
    ("node", "gain", "rename", "options"),
    [
        ("/block/block.0/Conv", 1.01, dict, {}),
        ("/mix/Conv", -1.0, dict, {}),
        ("/mix/Conv", -1.0, dict, {"onnx": GRAPH}),
        ("/mix/Conv", -1.0, numbered, {}),
        ("/fc/Gemm", -1.0, numbered, {}),
    ],
)
def test_a_fault_is_found_at_its_layer(tmp_path, node, gain, rename, options):
    folder, module = vendors.write_qnn(tmp_path / "out", rename(tensors(node, gain))), node.split("/")[-2]
    assert blamed(compared(folder, **options)) == [module]
    for other in ("cann/dump", "mindspore/statistic_synthetic") if gain < 0 else ("polygraphy",):
        (finding,) = diff(open_dump(folder), open_dump(SAMPLES / other)).findings
        assert module in finding.modules


def test_outputs_alone_are_judged(tmp_path):
    right, wrong = (
        vendors.write_qnn(tmp_path / str(n), dict([*found.items()][-1:]))
        for n, found in enumerate((tensors(), tensors("/mix/Conv")))
    )
    assert (compared(right).verdict, compared(wrong).verdict) == ("pass", "mismatch")


def test_an_onnx_model_runs_on_the_listed_inputs_and_never_on_made_up_ones(tmp_path):
    folder = vendors.write_qnn(tmp_path / "out", tensors("/mix/Conv", shift=1.0), listed="FLOAT_32")
    status, found = report("compare", GRAPH, "--dump", folder)
    assert status == 2
    assert "--inputs" in found["error"]
    (tmp_path / "raw").mkdir()
    (X + 1).permute(0, 2, 3, 1).numpy().tofile(tmp_path / "raw/a.raw")
    (tmp_path / "fed.txt").write_bytes(b"#output\r\ninput:=/data/local/tmp/raw/a.raw\r\n")
    status, found = report("compare", GRAPH, "--dump", tmp_path)
    assert (status, [finding["modules"] for finding in found["findings"]]) == (1, [["mix"]])
    assert not any("dumps" in notice for notice in found["notices"])


def test_a_list_cannot_name_a_file_outside_its_folder(tmp_path):
    X.numpy().tofile(tmp_path / "secret.raw")
    folder = vendors.write_qnn(tmp_path / "run/out", tensors())
    (tmp_path / "run/input_list.txt").write_text(f"../secret.raw {tmp_path}/secret.raw")
    dump = open_dump(folder)
    assert not dump.inputs()
    assert "is not under" in dump.notices[0]


def test_each_result_folder_is_a_sample(tmp_path):
    for sample, found in enumerate((tensors(), tensors("/mix/Conv", shift=1.0), tensors(shift=2.0))):
        vendors.write_qnn(tmp_path / "a", tensors(shift=float(sample)), sample)
        vendors.write_qnn(tmp_path / "b", found, sample)
    result = compared(tmp_path / "b", [(X,), (X + 1,)])
    assert [(finding.modules[0], finding.sample) for finding in result.findings] == [("mix", 1)]
    assert [gap.what for gap in result.gaps] == [str(tmp_path / "b/Result_2")]
    status, found = report("diff", tmp_path / "a", tmp_path / "b", "--onnx", GRAPH)
    assert (status, found["findings"][0]["modules"], found["against"][-8:]) == (1, ["mix"], "Result_1")


def test_two_bare_dumps_say_that_they_have_no_order(tmp_path):
    a, b = (vendors.write_qnn(tmp_path / side, tensors()) for side in "ab")
    status, found = report("diff", a, b, "--strict")
    assert (status, [gap["what"] for gap in found["gaps"]]) == (1, ["the order of the layers"])
    vendors.write_qnn(b, tensors("/mix/Conv"), listed="FLOAT_32")
    assert report("diff", a, b)[1]["findings"][0]["nodes"] == ["_mix_Conv_output_0"]


@pytest.mark.parametrize(
    ("form", "options", "cut", "cause"),
    [
        ({}, {}, 1001, "truncated"),
        ({}, {}, 960, "no tensor of the model that it could be has that size"),
        ({}, {"onnx": GRAPH}, 960, "gives it the shape"),
        ({"listed": "FLOAT_32"}, {}, 960, "takes 1728"),
        ({"listed": "FLOAT_32"}, {}, None, "lists it"),
    ],
)
def test_a_short_or_missing_file_is_a_gap(tmp_path, form, options, cut, cause):
    file = vendors.write_qnn(tmp_path / "out", tensors(), **form) / MIX
    file.unlink() if cut is None else file.write_bytes(file.read_bytes()[:cut])
    result = compared(tmp_path / "out", **options)
    (gap,) = result.gaps
    assert (result.verdict, names.key(gap.what)) == ("pass", "mix_Conv_output_0")
    assert cause in gap.why


@pytest.mark.parametrize(("dtype", "listed"), [("u1", "UFIXED_POINT_8"), ("u1", None), ("u2", None)])
def test_quantized_integers_without_a_scale_are_not_judged(tmp_path, dtype, listed):
    found = changed(lambda a: ((a - a.min()) / np.ptp(a) * np.iinfo(dtype).max).astype(dtype))
    with pytest.raises(InputError, match="without their scale"):
        compared(vendors.write_qnn(tmp_path / "out", found, native=True, listed=listed))


@pytest.mark.parametrize("rename", [dict, numbered])
def test_a_run_of_another_batch_size_is_not_judged_by_the_sizes_that_happen_to_fit(tmp_path, rename):
    with pytest.raises(InputError, match="has that size"):
        compared(vendors.write_qnn(tmp_path / "out", rename(changed(lambda array: array[:1]))))


def test_a_batch_that_was_split_over_folders_runs_on_each_listed_input(tmp_path):
    vendors.write_qnn(tmp_path / "out", tensors(), listed="FLOAT_32")
    for n in range(2):
        vendors.write_qnn(tmp_path / "out", {name: array[n : n + 1] for name, array in tensors().items()}, n)
        X[n].numpy().tofile(tmp_path / f"{n}.raw")
    (tmp_path / "fed.txt").write_text("0.raw\n1.raw\n")
    result = compared(tmp_path / "out", strict=True)
    assert (result.verdict, [output.sample for output in result.outputs]) == ("pass", [0, 1])


def test_indices_that_were_widened_to_floats_are_compared_as_indices(tmp_path):
    class Labels(torch.nn.Module):
        def forward(self, x):
            return x.argmax(-1)

    labels = Labels()(X).numpy()
    for name, found, verdict in (("a", labels, "pass"), ("b", (labels + 1) % 6, "mismatch")):
        folder = vendors.write_qnn(tmp_path / name, {"labels": found})
        assert graphcheck.compare(Labels(), (X,), dump=folder).verdict == verdict


def test_inspect_takes_shapes_from_the_graph_or_the_user(tmp_path):
    folder, mix = vendors.write_qnn(tmp_path / "out", tensors()), tensors()["/mix/Conv_output_0"]
    assert "unless the graph of --onnx names it" in run("inspect", folder).stdout
    listed = report("inspect", folder, "--onnx", GRAPH)[1]["tensors"]
    assert [(t["name"], tuple(t["shape"])) for t in listed] == [(n, a.shape) for n, a in tensors().items()]
    for words in ((folder, "mix", "--onnx", GRAPH), (folder / MIX, "--shape", "2,18,4,3")):
        assert report("inspect", *words)[1]["tensor"]["values"] == mix.tolist()
    assert "holds 432 values" in run("inspect", folder / MIX, "--shape", "2,18,4,4").stderr


def test_onnx_beside_a_dump_that_has_shapes_is_refused():
    assert "both name" in run("compare", TINY, "--dump", SAMPLES / "cann/dump", "--onnx", GRAPH).stderr


@pytest.mark.parametrize("size", [12, 5000])
def test_precision_is_read_from_the_values(size):
    array = np.random.default_rng(0).normal(size=size).astype("f4")
    masked = np.append(array, np.float32(-1e9))
    forms = (array, masked, array.astype("f2").astype("f4"), on_grid(array, 200), on_grid(array, 60_000))
    assert [rounding.precision([form]) for form in forms] == [None, None, "fp16", "int8", "int8"]


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("_layer1_layer1_0_conv1_Conv_output_0", "layer1_0_conv1"),
        ("encoder/layer.1/query/MatMul_1_output_0_nchw", "encoder_layer_1_query"),
        ("_Relu_output_0", ""),
        ("_191", None),
    ],
)
def test_a_mangled_name_still_tells_its_module(name, scope):
    assert names.scope(name) == scope
