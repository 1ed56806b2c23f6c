import itertools

import numpy as np
import pytest
from dumps import vendors
from dumps.helpers import SAMPLES, report, run

from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.layouts import to_device

CLEAN = [
    "cann/dump",
    "mindspore/cpu",
    "mindspore/ascend_synthetic",
    "mindspore/statistic_synthetic",
    "msprobe/tensor_mix",
    "msprobe/statistics_L1",
    "polygraphy",
]


def chain(fault=lambda x: x, at=5, seed=0, depth=12, dtype="f4", spread=True):
    """The results of a small residual network, in which layer `at` applies `fault`."""
    rng = np.random.default_rng(seed)
    x, results = np.random.default_rng(99).normal(size=(2, 20, 4, 4)), []
    for layer in range(depth):
        y = 0.7 * x + np.tanh(np.einsum("nchw,cd->ndhw", x, rng.normal(size=(20, 20)) / 5))
        results.append((fault(y.copy()) if layer == at else y).astype(dtype))
        x = results[-1] if spread else y
    return results


def compared(tmp_path, left, right, names=("layer", "layer")):
    folders = [
        vendors.write_plain(tmp_path / side, {f"{name}{i}": array for i, array in enumerate(arrays)})
        for side, name, arrays in zip("ab", names, (left, right), strict=True)
    ]
    return diff(*map(open_dump, folders))


def few_channels(x):
    x[:, 3:5] *= 1.02
    return x


def one_nan(x):
    x[0, 0, 0, 0] = np.nan
    return x


@pytest.mark.parametrize(("left", "right"), list(itertools.combinations(CLEAN, 2)))
def test_clean_samples_of_any_two_formats_agree(left, right):
    assert diff(open_dump(SAMPLES / left), open_dump(SAMPLES / right)).verdict == "pass"


@pytest.mark.parametrize("sample", CLEAN)
def test_the_faulty_sample_parts_from_each_at_one_place(sample):
    (finding,) = diff(open_dump(SAMPLES / sample), open_dump(SAMPLES / "cann/faulty")).findings
    assert "block.0" in finding.modules


@pytest.mark.parametrize("names", [("layer", "layer"), ("layer", "op")], ids=["by-name", "by-value"])
@pytest.mark.parametrize("spread", [True, False], ids=["spreading", "one-file"])
@pytest.mark.parametrize(
    ("fault", "dtype", "kind"),
    [
        pytest.param(lambda x: x * 1.001, "f4", "value", id="scale"),
        pytest.param(few_channels, "f2", "value", id="few-channels"),
        pytest.param(lambda x: -x[:, ::-1], "f2", "value", id="gross"),
        pytest.param(one_nan, "f2", "nonfinite", id="nan"),
    ],
)
def test_a_fault_is_one_finding_where_it_starts(tmp_path, names, spread, fault, dtype, kind):
    (finding,) = compared(tmp_path, chain(), chain(fault, dtype=dtype, spread=spread), names).findings
    assert (finding.nodes[0], finding.kind) == (f"{names[1]}5", kind)


@pytest.mark.parametrize("names", [("layer", "layer"), ("layer", "op")], ids=["by-name", "by-value"])
def test_another_shape_is_a_finding(tmp_path, names):
    (finding,) = compared(tmp_path, chain(), chain(lambda x: x[:, :, :3]), names).findings
    assert (finding.nodes[0], finding.kind) == (f"{names[1]}5", "shape")


@pytest.mark.parametrize("names", [("layer", "layer"), ("layer", "op")], ids=["by-name", "by-value"])
def test_another_model_never_passes(tmp_path, names):
    zeros = [np.zeros(9, "f4")] * 20
    assert compared(tmp_path, zeros + chain(), zeros + chain(seed=1), names).verdict == "mismatch"


def test_numbered_files_of_different_layers_pair_by_value(tmp_path):
    found = compared(tmp_path, chain(), chain()[::2])
    assert (found.verdict, found.coverage.aligned) == ("pass", 6)


def test_two_swapped_results_are_a_fault(tmp_path):
    results = chain()
    assert compared(tmp_path, results, [*results[:-2], results[-1], results[-2]]).verdict == "mismatch"


@pytest.mark.parametrize("layout", ["NC1HWC0", "NHWC", "FRACTAL_NZ", "C4NHW4"])
def test_layouts_that_nothing_names_are_seen_through(tmp_path, layout):
    blocked = [to_device(array, layout) for array in chain(few_channels, dtype="f2")]
    (finding,) = compared(tmp_path, chain(), blocked, ("layer", "op")).findings
    assert (finding.nodes[0], finding.hint) == ("op5", "the error is in channels 3, 4 of 20")


def test_padding_is_not_compared_where_neither_side_knows_the_shape(tmp_path):
    ops = [vendors.Op(f"op{i}", "Add", [], [array]) for i, array in enumerate(chain(dtype="f2"))]
    left, right = (vendors.write_mindspore(tmp_path / side, ops) for side in "ab")
    for file in right.iterdir():
        array = np.load(file)
        array[:, 1, :, :, 4:] = 7
        np.save(file, array)
    found = diff(open_dump(left), open_dump(right))
    assert (found.verdict, found.notices) == (
        "pass",
        ["op0.output.0 has non-zero padding, which is never compared."],
    )


def test_other_inputs_are_named_as_the_cause(tmp_path):
    left, right = (
        vendors.write_plain(tmp_path / str(k), {"input": chain()[k], "y": chain()[k + 2]}) for k in (0, 1)
    )
    assert "inputs differ" in diff(open_dump(left), open_dump(right)).findings[0].hint


def test_fixed_limits_replace_the_calibrated_ones():
    paths = (SAMPLES / "polygraphy", SAMPLES / "cann/dump")
    assert run("diff", *paths, "--rtol", "1e-5").exit_code == 1
    assert run("diff", *paths, "--precision", "fp32").exit_code == 1
    assert run("diff", *paths, "--atol", "0.01").exit_code == 0


def test_the_command_writes_every_report(tmp_path):
    page, junit = tmp_path / "page.html", tmp_path / "junit.xml"
    status, found = report(
        "diff", SAMPLES / "cann/dump", SAMPLES / "cann/faulty", "--html", page, "--junit", junit
    )
    assert (status, found["precision"], found["findings"][0]["modules"]) == (
        1,
        "fp16",
        ["block.0", "block.2"],
    )
    assert "block.0" in page.read_text()
    assert 'failures="1"' in junit.read_text()


def test_a_strided_slice_is_known_by_its_values_and_meets_one_that_is_named(tmp_path):
    last = chain()[-1][:, ::2]
    reference = vendors.write_plain(tmp_path / "a", {f"layer{i}": x for i, x in enumerate([*chain(), last])})
    ops = [vendors.Op(f"op{i}", "Add", [], [x]) for i, x in enumerate(chain())]
    vendors.write_cann(tmp_path / "b", [*ops, vendors.Op("cut", "Slice", [], [last * 0])])
    assert diff(open_dump(reference), open_dump(tmp_path / "b")).verdict == "mismatch"


@pytest.mark.parametrize("width", [20, 7], ids=["same-shape", "another-shape"])
def test_a_dump_that_stops_at_a_slice_is_no_fault_of_the_layer_that_it_lacks(tmp_path, width):
    results = chain()
    token = results[-1][:, :, 0, 1]
    last = token @ np.random.default_rng(0).normal(size=(20, width)).astype("f4")
    found = compared(tmp_path, [*results, last], [*results, token], ("layer", "op"))
    assert (found.verdict, [gap.what for gap in found.gaps]) == ("pass", ["layer12 and on"])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param(lambda x: x[:, :, 0, 1], lambda x: x[:, :, 1, 1], id="another-place"),
        pytest.param(lambda x: x[:, :, 0, 1], lambda x: x[:, :9, 0, 1], id="another-size"),
        pytest.param(lambda x: x.mean((2, 3)), lambda x: x.max((2, 3)), id="maximum-for-mean"),
    ],
)
def test_a_wrong_last_selection_is_a_fault(tmp_path, right, wrong):
    sides = ([*chain(), last(chain()[-1])] for last in (right, wrong))
    assert compared(tmp_path, *sides, ("layer", "op")).verdict == "mismatch"
