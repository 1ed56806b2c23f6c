import copy
import runpy

import numpy as np
import pytest
import torch
from dumps import devices, vendors
from dumps.helpers import SAMPLES, TINY, copy_of, report, run
from torch import nn

import graphcheck
from graphcheck.dumps import open_dump
from graphcheck.layouts import to_device

CLEAN = {
    "cann/dump": "fp16",
    "mindspore/cpu": "fp32",
    "mindspore/ascend_synthetic": "fp16",
    "mindspore/statistic_synthetic": "fp16",
    "msprobe/tensor_L0": "fp32",
    "msprobe/tensor_mix": "fp32",
    "msprobe/statistics_L1": "fp32",
    "polygraphy": "fp32",
    "polygraphy/outputs_all.json": "fp32",
    "onnx_zoo": "fp32",
    "format1": "fp32",
}


@pytest.fixture(scope="module")
def tiny():
    names = runpy.run_path(str(TINY))
    return names["get_model"](), names["get_inputs"]()


def dumped(form, model, inputs, folder):
    ops = (
        devices.compiled_ops(model, inputs, {})
        if form == "cann"
        else devices.eager_ops(model, inputs, {}, form, True)
    )
    return getattr(vendors, f"write_{form}")(folder, ops)


def changed(model, name, change):
    model = copy.deepcopy(model)
    with torch.no_grad():
        change(model.get_submodule(name).weight)
    return model


@pytest.mark.parametrize("sample", CLEAN)
def test_clean_samples_pass_with_no_flag(sample):
    status, found = report("compare", TINY, "--dump", SAMPLES / sample)
    assert (status, found["precision"], found["findings"]) == (0, CLEAN[sample], [])
    gaps = ["the values"] if "statistic" in sample else ["output 0"] if sample == "format1" else []
    assert [gap["what"] for gap in found["gaps"]] == gaps


def test_an_option_that_a_dump_cannot_honour_is_a_gap():
    status, found = report("compare", TINY, "--dump", SAMPLES / "cann/dump", "--probe", "--strict")
    assert (status, [gap["what"] for gap in found["gaps"]]) == (1, ["--probe"])


def test_the_faulty_cann_sample_is_one_finding_at_its_convolution():
    status, found = report("compare", TINY, "--dump", SAMPLES / "cann/faulty")
    assert (status, [finding["modules"][0] for finding in found["findings"]]) == (1, ["block.0"])


@pytest.mark.parametrize("sample", ["cann/edge", "mindspore/ascend_minimal", "msprobe/tensor_L1_args"])
def test_a_dump_of_something_else_fails(sample):
    assert run("compare", TINY, "--dump", SAMPLES / sample).exit_code == 1


@pytest.mark.parametrize("sample", CLEAN)
def test_a_dump_of_other_weights_is_one_finding(tiny, sample):
    model = copy.deepcopy(tiny[0])
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) / 5
    found = graphcheck.compare(model, tiny[1], dump=SAMPLES / sample)
    assert found.verdict == "mismatch"
    assert len(found.findings) <= 1


@pytest.mark.parametrize("form", ["cann", "mindspore", "msprobe"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        pytest.param("block.0", lambda weight: weight[2:5].mul_(1.02), id="two-percent-in-three-channels"),
        pytest.param("stem.0", lambda weight: weight.neg_(), id="first-layer"),
        pytest.param("fc", lambda weight: weight.neg_(), id="last-layer"),
        pytest.param("mix", lambda weight: weight[0].mul_(1e5), id="overflow"),
    ],
)
def test_a_planted_fault_is_one_finding(tiny, tmp_path, form, name, change):
    folder = dumped(form, changed(tiny[0], name, change), tiny[1], tmp_path)
    assert [finding.modules[0] for finding in graphcheck.compare(*tiny, dump=folder).findings] == [name]


@pytest.mark.parametrize("form", ["cann", "mindspore", "msprobe"])
@pytest.mark.parametrize("channels", [slice(2, 5), slice(None)], ids=["few", "all"])
def test_a_wrong_tensor_that_later_layers_do_not_carry_is_a_finding(tiny, tmp_path, form, channels):
    ops = devices.compiled_ops(*tiny, {}) if form == "cann" else devices.eager_ops(*tiny, {}, form, True)
    op = next(op for op in ops if "mix" in op.name)
    op.outputs = [op.outputs[0].copy()]
    op.outputs[0][:, channels] *= 1.02
    found = graphcheck.compare(*tiny, dump=getattr(vendors, f"write_{form}")(tmp_path, ops))
    assert [finding.modules[0] for finding in found.findings] == ["mix"]


@pytest.mark.parametrize("form", ["cann", "msprobe"])
def test_the_dumps_own_inputs_are_used(tiny, tmp_path, form):
    other = torch.randn(3, 3, 10, 8, generator=torch.Generator().manual_seed(5))
    found = graphcheck.compare(*tiny, dump=dumped(form, tiny[0], (other,), tmp_path))
    assert found.verdict == "pass"
    assert "The model ran on the dump's own inputs." in found.notices


def test_an_activation_is_not_taken_for_an_input_where_the_first_layer_is_missing(tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).eval(), (torch.randn(4, 8),)
    ops = devices.eager_ops(model, inputs, {}, "msprobe", half=False)
    assert graphcheck.compare(model, inputs, dump=vendors.write_msprobe(tmp_path, ops[1:])).verdict == "pass"


@pytest.mark.parametrize("layout", ["NC1HWC0", "NHWC", "NCHWc8", "HWC8", "C4NHW4", "FRACTAL_NZ"])
def test_plain_arrays_align_through_a_layout_that_nothing_names(tiny, tmp_path, layout):
    results = [entry.read() for entry in open_dump(SAMPLES / "polygraphy").results]
    arrays = {i: to_device(array, layout) if array.ndim == 4 else array for i, array in enumerate(results)}
    found = graphcheck.compare(*tiny, dump=vendors.write_plain(tmp_path, arrays))
    assert (found.verdict, found.coverage.aligned) == ("pass", 10)


def test_dirty_padding_is_noted_and_not_compared(tiny, tmp_path):
    for file in copy_of("mindspore/ascend_synthetic", tmp_path).rglob("*stem*output*.npy"):
        array = np.load(file)
        array[..., 10:] = np.nan
        np.save(file, array)
    found = graphcheck.compare(*tiny, dump=tmp_path / "dump")
    assert found.verdict == "pass"
    assert any("non-zero padding" in notice for notice in found.notices)


def test_a_dump_of_which_under_half_aligns_fails(tiny, tmp_path):
    results = [entry.read() for entry in open_dump(SAMPLES / "polygraphy").results][:3]
    strangers = list(np.random.default_rng(0).normal(size=(4, 7, 7)).astype("f4"))
    folder = vendors.write_plain(tmp_path, dict(enumerate(results + strangers)))
    (finding,) = graphcheck.compare(*tiny, dump=folder).findings
    assert "only 3 of the dump's 7 tensors match the model" in finding.detail


@pytest.mark.parametrize("part", ["", "outputs", "outputs/0000000001.json"])
def test_polygraphys_folders_of_iterations_bring_their_own_inputs(tiny, part):
    """Polygraphy 0.53.6 wrote them, with `--iterations 2 --save-inputs d/inputs --save-outputs d/outputs`."""
    found = graphcheck.compare(*tiny, dump=SAMPLES / "polygraphy_folders" / part)
    assert (found.verdict, found.coverage.aligned) == ("pass", 10)
    assert "The model ran on the dump's own inputs." in found.notices
