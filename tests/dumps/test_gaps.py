"""One tensor that cannot be read is a gap, and the rest of the dump is still checked."""

import json
import shutil

import numpy as np
import pytest
from dumps import vendors
from dumps.helpers import SAMPLES, TINY, copy_of, report, run

from graphcheck.dumps import open_dump


def cut(pattern, keep=-3):
    def damage(folder):
        file = next(folder.rglob(pattern))
        file.write_bytes(file.read_bytes()[:keep])

    return damage


def removed(pattern):
    return lambda folder: next(folder.rglob(pattern)).unlink()


def renamed(pattern, old, new):
    return lambda folder: (file := next(folder.rglob(pattern))).rename(str(file).replace(old, new))


def edited(pattern, change):
    def damage(folder):
        file = next(folder.rglob(pattern))
        change(document := json.loads(file.read_text()))
        file.write_text(json.dumps(document))

    return damage


def mix_of_msprobe(document):
    return document["data"]["Module.mix.Conv2d.forward.0"]["output"][0]


def spoil_base64(document):
    values = document["lst"][0][1][0]["outputs"]["/mix/Conv_output_0"]["values"]
    values["array"] = values["array"][:-400]


def as_fractal_nz(folder):
    """A stand-in for msprobe 26.2 on an NPU: the name is listed, with no statistics and no file."""
    removed("Module.mix.*output.0.pt")(folder)
    blank = dict.fromkeys(("Max", "Min", "Mean", "Norm"))
    edited("dump.json", lambda document: mix_of_msprobe(document).update(blank))(folder)


def other_tensor(folder):
    shutil.copy(next(folder.rglob("Module.fc.*output.0.pt")), next(folder.rglob("Module.mix.*output.0.pt")))


def unknown_dtype_in_a_row(folder):
    file = next(folder.rglob("*.csv"))
    rows = file.read_text().splitlines()
    at = max(i for i, row in enumerate(rows) if "mix" in row)
    rows[at] = rows[at].replace("float16", "int4")
    file.write_text("\n".join(rows))


DAMAGES = {
    "cann-header": ("cann/dump", cut("*_mix_*", 20), "truncated"),
    "cann-data": ("cann/dump", cut("*_mix_*"), "truncated"),
    "mindspore-cut": ("mindspore/cpu", cut("BiasAdd*mix*output*"), "truncated"),
    "mindspore-layout": ("mindspore/cpu", renamed("BiasAdd*mix*output*", "DefaultFormat", "NC9"), "NC9"),
    "statistics-dtype": ("mindspore/statistic_synthetic", unknown_dtype_in_a_row, "int4"),
    "msprobe-missing": ("msprobe/tensor_L0", removed("Module.mix.*output.0.pt"), "is missing"),
    "msprobe-nz": ("msprobe/tensor_L0", as_fractal_nz, "FRACTAL_NZ"),
    "msprobe-cut": ("msprobe/tensor_L0", cut("Module.mix.*output.0.pt", 99), "truncated"),
    "msprobe-other": ("msprobe/tensor_L0", other_tensor, "dump.json says"),
    "msprobe-dtype": (
        "msprobe/tensor_L0",
        edited("dump.json", lambda document: mix_of_msprobe(document).update(dtype="torch.hifloat8")),
        "hifloat8",
    ),
    "polygraphy": ("polygraphy", edited("outputs_all.json", spoil_base64), "truncated"),
}


@pytest.mark.parametrize(("sample", "damage", "cause"), DAMAGES.values(), ids=DAMAGES)
def test_inspect_and_diff_name_the_tensor_and_check_the_rest(tmp_path, sample, damage, cause):
    damage(folder := copy_of(sample, tmp_path))
    status, listed = report("inspect", folder, "--strict")
    assert status == 1
    assert all("mix" in gap["what"] and cause in gap["why"] for gap in listed["gaps"])
    status, found = report("diff", SAMPLES / "polygraphy", folder)
    assert (status, found["gaps"][: len(listed["gaps"])]) == (0, listed["gaps"])
    assert "block.0" in report("diff", folder, SAMPLES / "cann/faulty")[1]["findings"][0]["modules"]


@pytest.mark.parametrize("name", ["cann-header", "statistics-dtype", "msprobe-other"])
def test_compare_prints_the_gap_and_fails_only_if_strict(tmp_path, name):
    sample, damage, cause = DAMAGES[name]
    damage(folder := copy_of(sample, tmp_path))
    result = run("compare", TINY, "--dump", folder)
    assert (result.exit_code, result.stdout.count("not checked")) == (0, 1 + ("statistic" in name))
    status, found = report("compare", TINY, "--dump", folder, "--strict")
    assert (status, found["findings"]) == (1, [])
    assert cause in found["gaps"][0]["why"]


def test_a_lost_tensor_of_the_faulty_layer_leaves_it_among_the_suspects(tmp_path):
    cut("*_block_0_*")(folder := copy_of("cann/faulty", tmp_path))
    for words in (("diff", SAMPLES / "cann/dump", folder), ("compare", TINY, "--dump", folder)):
        (finding,) = report(*words)[1]["findings"]
        assert "block.0" in finding["modules"]


def test_the_other_formats_keep_their_readable_tensors(tmp_path):
    removed("00001*")(own := copy_of("format1", tmp_path))
    cut("output_0.pb")(shutil.copytree(SAMPLES / "onnx_zoo", tmp_path / "zoo"))
    arrays = {"a": np.arange(4.0), "text": np.array(["no"]), "z": np.arange(5.0)}
    np.savez(tmp_path / "all.npz", **arrays)
    paths = (own, tmp_path / "zoo", tmp_path / "all.npz", vendors.write_plain(tmp_path / "plain", arrays))
    found = [(len(dump.entries), [gap.what for gap in dump.gaps]) for dump in map(open_dump, paths)]
    assert found == [(2, ["block.1/native_batch_norm"]), (1, ["output_0"]), (2, ["text"]), (2, ["text"])]
    assert run("inspect", own).exit_code == run("diff", own, own).exit_code == 0
    assert run("diff", own, own, "--strict").exit_code == 1
    assert "not read: block.1/native_batch_norm: " in run("inspect", own).stdout
    assert "is missing" in run("inspect", own, "block.1").stderr


def test_nothing_compared_is_neither_a_pass_nor_a_mismatch(tmp_path):
    folder = copy_of("cann/dump", tmp_path)
    for file in folder.rglob("*.2.17*"):
        file.write_bytes(file.read_bytes()[: None if "Cast_0" in file.name else -1])
    for path in (folder, SAMPLES / "polygraphy/inputs.json"):
        for words in (("compare", TINY, "--dump", path), ("diff", SAMPLES / "polygraphy", path)):
            status, found = report(*words)
            assert (status, found["verdict"]) == (2, "error"), words


def test_dumps_that_lost_each_others_tensors_are_not_compared(tmp_path):
    for side, gone in ("ax", "by"):
        folder = vendors.write_plain(tmp_path / side, {"x": np.arange(9.0), "y": -np.arange(9.0)})
        cut(f"{gone}.npy")(folder)
    assert run("diff", tmp_path / "a", tmp_path / "b").exit_code == 2


def test_a_lost_input_does_not_blame_the_first_layer(tmp_path):
    folder = copy_of("polygraphy_folders", tmp_path)
    cut("inputs/0000000000.json", 300)(folder)
    status, found = report("compare", TINY, "--dump", folder / "outputs")
    assert status == 2
    assert "input is lost" in found["error"]
