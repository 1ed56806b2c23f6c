import numpy as np
import pytest
from dumps import vendors
from dumps.helpers import SAMPLES, report, run

from graphcheck.layouts import to_device

CANN, MINIMAL = SAMPLES / "cann/dump", SAMPLES / "mindspore/ascend_minimal"


def test_the_list_gives_both_shapes_and_the_modules():
    line = next(line for line in run("inspect", CANN).stdout.splitlines() if "/mix/Conv.output.0" in line)
    assert line.split()[2:] == ["result", "float16", "(2,18,4,3)", "NC1HWC0", "(2,2,4,3,16)", "Conv2D", "mix"]


@pytest.mark.parametrize(
    "name", ["/mix/Conv.output.0", "/mix/Conv", "mix", "*mix*", "17", "Conv2D._mix_Conv"]
)
def test_a_tensor_is_found_by_any_of_its_names(name):
    assert report("inspect", CANN, name)[1]["tensor"]["name"] == "/mix/Conv.output.0"


def test_one_tensor_has_statistics_a_histogram_and_a_slice(tmp_path):
    array = np.arange(40, dtype="f2").reshape(1, 20, 1, 2)
    array[0, 0, 0] = np.nan, np.inf
    vendors.write_cann(tmp_path, [vendors.Op("a", "Relu", [], [array])])
    tensor = report("inspect", tmp_path, "a", "--slice", "0,16:18,0")[1]["tensor"]
    assert tensor["values"] == [[32, 33], [34, 35]]
    assert [tensor["statistics"][key] for key in ("min", "max", "nan", "inf")] == [2, 39, 1, 1]
    assert sum(tensor["histogram"]["counts"]) == 38
    assert report("inspect", tmp_path, "a", "--raw", "--slice", "0,1,0,0,:5")[1]["tensor"]["values"] == [
        32,
        34,
        36,
        38,
        0,
    ]


def test_a_lost_shape_is_given_by_the_user(tmp_path):
    saved = tmp_path / "x.npy"
    assert "--shape" in run("inspect", MINIMAL, "--save", saved).stderr
    assert run("inspect", MINIMAL, "--raw", "--save", saved).exit_code == 0
    assert np.load(saved).shape == (1, 1, 3, 3, 16)
    assert run("inspect", MINIMAL, "--shape", "1,3,3,3", "--save", saved).exit_code == 0
    np.testing.assert_array_equal(np.load(saved), np.full((1, 3, 3, 3), 3, "f4"), strict=True)
    assert "Non-zero padding: 9 positions" in run("inspect", MINIMAL, "--shape", "1x2x3x3").stdout


def test_a_plain_file_is_unblocked_by_shape_and_layout(tmp_path):
    weight = np.arange(8 * 3, dtype="f4").reshape(8, 3, 1, 1)
    np.save(tmp_path / "w.npy", to_device(weight, "FRACTAL_Z", groups=2))
    found = report(
        "inspect", tmp_path / "w.npy", "--shape", "8,3,1,1", "--layout", "fractal_z", "--groups", 2
    )[1]
    assert found["tensor"]["values"] == weight.tolist()


def test_save_spares_a_file_that_graphcheck_did_not_write(tmp_path):
    np.save(tmp_path / "mine.npy", np.ones(1))
    assert run("inspect", CANN, "mix", "--save", tmp_path / "mine.npy").exit_code == 2
    assert np.load(tmp_path / "mine.npy").shape == (1,)


def test_a_name_cannot_move_the_cursor(tmp_path):
    vendors.write_cann(tmp_path, [vendors.Op("\x1b[2J[red]", "Relu", [], [np.ones(1, "f4")])])
    assert all("\\x1b[2J[red]" in run("inspect", tmp_path, *name).stdout for name in ([], ["0"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CANN, "/mix/Conv.outptu.0"), "did you mean /mix/Conv.output.0"),
        ((CANN, "Relu"), "fits 3 tensors"),
        ((CANN, "mix", "--slice", "9"), "does not fit shape (2, 18, 4, 3)"),
        ((CANN, "mix", "--slice", "__import__('os')"), "does not fit"),
        ((CANN, "--raw"), "add the name"),
        ((MINIMAL, "--shape", "1,17,3,3"), "with its padding it is (1, 16, 3, 3)"),
        ((MINIMAL, "--shape", "a"), "is not a shape"),
        ((SAMPLES / "msprobe/statistics_L1", "2", "--slice", "0"), "only statistics"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, message):
    result = run("inspect", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
