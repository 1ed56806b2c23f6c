import base64
import io
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from dumps import vendors
from dumps.helpers import SAMPLES, copy_of
from dumps.vendors import Op

from graphcheck.dumps import onnx_data, open_dump, polygraphy, scopes

FORMATS = {
    "cann/dump": ("cann", "fp16", 13),
    "mindspore/cpu": ("mindspore", "fp32", 16),
    "mindspore/ascend_synthetic": ("mindspore", "fp16", 16),
    "mindspore/statistic_synthetic": ("mindspore", "fp16", 16),
    "msprobe/tensor_L0": ("msprobe", "fp32", 17),
    "msprobe/statistics_L1": ("msprobe", "fp32", 13),
    "polygraphy": ("polygraphy", "fp32", 11),
    "onnx_zoo": ("onnx-test-data", "fp32", 1),
    "format1": ("graphcheck", "fp32", 3),
}
INPUT = np.random.RandomState(1).normal(0.0, 1.0, (2, 3, 8, 6)).astype(np.float32)


@pytest.mark.parametrize("sample", FORMATS)
def test_the_reader_is_chosen_by_content(sample):
    dump = open_dump(SAMPLES / sample)
    assert (dump.format, dump.precision, len(dump.results)) == FORMATS[sample]
    assert all(tensor.read().shape == tensor.shape for tensor in dump.store().tensors)


def test_listing_imports_no_torch():
    script = (
        "import sys; from graphcheck.cli import main\n"
        "for path in sys.argv[1:]:\n"
        "    try: main(['inspect', path])\n"
        "    except SystemExit as exit: assert not exit.code\n"
        "assert not {'torch', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, *(SAMPLES / s for s in FORMATS)], check=True, capture_output=True
    )


@pytest.mark.parametrize(
    "sample", ["cann/dump", "mindspore/cpu", "msprobe/tensor_mix", "polygraphy", "onnx_zoo"]
)
def test_the_models_input_comes_first(sample):
    np.testing.assert_array_equal(open_dump(SAMPLES / sample).inputs()[0].read(), INPUT)


def test_input_files_give_their_arrays():
    np.testing.assert_array_equal(
        polygraphy.read_inputs(SAMPLES / "polygraphy/inputs.json")[0]["input"], INPUT
    )
    np.testing.assert_array_equal(onnx_data.read_inputs(SAMPLES / "onnx_zoo/test_data_set_0")[0][1], INPUT)


def test_cann_edge_cases_match_msaccucmp():
    expected = dict(np.load(SAMPLES / "cann/edge_expected.npz"))
    dump = open_dump(SAMPLES / "cann/edge")
    for entry in dump.entries:
        want = expected.pop(".".join([entry.file.rpartition("/")[2], *entry.name.split(".")[-2:]]))
        got = dump.unblock(entry, entry.layout, want.shape) if entry.shape is None else entry.read()
        np.testing.assert_array_equal(got.astype(want.dtype), want, entry.name, strict=True)
    assert not expected


def test_cann_ops_come_in_execution_order_under_their_real_names():
    ops = json.loads((SAMPLES / "cann/ops.json").read_text())["ops"]
    results = open_dump(SAMPLES / "cann/dump").results
    assert [(r.op, r.node, list(r.shape)) for r in results] == [
        (op["op_type"], op["op_name"], op["logical_shape"]) for op in ops
    ]


def test_cann_files_are_known_by_content_under_any_name(tmp_path):
    folder = vendors.write_cann(tmp_path, [Op("a/b", "Relu", [], [np.ones(3, "f2")])])
    next(folder.iterdir()).rename(folder / "renamed.bin")
    (folder / "notes.txt").write_text("mine")
    assert [entry.name for entry in open_dump(tmp_path).entries] == ["a/b.output.0"]


def test_cann_shapes_in_tensorflows_order_are_put_in_torchs(tmp_path):
    header = vendors.cann_tensor(True, 2, 3, (1, 1, 20, 2, 16), 1280, (1, 20, 2, 3))
    (tmp_path / f"Relu.a.1.{vendors.START}").write_bytes(vendors.cann_file("a", header, bytes(1280)))
    assert open_dump(tmp_path).entries[0].shape == (1, 3, 20, 2)


def test_an_op_that_ran_twice_keeps_both_results(tmp_path):
    ops = [Op(name, "Add", [np.ones(2, "f4")], [np.full(2, i, "f4")]) for i, name in enumerate("aba")]
    results = open_dump(vendors.write_mindspore(tmp_path, ops)).results
    assert [(r.name, r.read()[0]) for r in results] == [
        ("a.output.0", 0),
        ("b.output.0", 1),
        ("a.output.0#2", 2),
    ]


def test_several_steps_say_which_was_taken_and_how_to_pick_another(tmp_path):
    for step in (10, 2):
        vendors.write_mindspore(tmp_path, [Op("a", "Add", [], [np.full(2, step, "f4")])], step=step)
    np.save(tmp_path / "fed.npy", np.ones(2))
    dump = open_dump(tmp_path)
    assert dump.results[0].read()[0] == 2
    assert (
        f"took {tmp_path}/rank_0/Net/0/2. To pick another, give its path: {tmp_path}/rank_0/Net/0/10"
        in dump.notices[0]
    )


def test_a_polygraphy_iteration_is_picked_by_number(tmp_path):
    def iteration(value):
        np.save(stream := io.BytesIO(), np.full(2, value))
        return {"outputs": {"y": {"values": {"array": base64.b64encode(stream.getvalue()).decode()}}}}

    (file := tmp_path / "out.json").write_text(
        json.dumps({"lst": [["runner", [iteration(0), iteration(1)]]]})
    )
    assert f"{file}#1" in open_dump(file).notices[0]
    assert open_dump(f"{file}#1").results[0].read().tolist() == [1, 1]


def test_plain_arrays_read_as_numpy_reads_them(tmp_path):
    matrix = np.arange(6).reshape(2, 3)
    arrays = {
        "layer2": np.asfortranarray(matrix),
        "layer10": matrix.astype(">f4"),
        "layer11": matrix.astype(ml_dtypes.bfloat16),
        "layer12": np.float32(3),
        "layer13": np.zeros((0, 2)),
    }
    np.savez_compressed(tmp_path / "all.npz", **arrays)
    for path in (vendors.write_plain(tmp_path / "folder", arrays), tmp_path / "all.npz"):
        entries = open_dump(path).entries
        assert [entry.name for entry in entries] == list(arrays)
        assert all(np.array_equal(entry.read(), arrays[entry.name]) for entry in entries)


def test_statistics_saved_by_a_spreadsheet_read_the_same(tmp_path):
    file = next(copy_of("mindspore/statistic_synthetic", tmp_path).rglob("*.csv"))
    clean = [(entry.name, entry.shape, entry.statistics) for entry in open_dump(file).entries]
    file.write_bytes(
        b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n,,\r\n").replace(b"float", b"Float")
    )
    assert [(entry.name, entry.shape, entry.statistics) for entry in open_dump(file).entries] == clean


def test_msprobe_gives_modules_source_lines_and_calls():
    dump = open_dump(SAMPLES / "msprobe/tensor_mix")
    assert (dump.results[0].modules, dump.results[0].source) == (("stem.0",), "tiny_cnn.py:33")
    key, call = dump.calls[0]
    assert key == "Functional.conv2d.0.forward"
    np.testing.assert_array_equal(dump.read(call["input_args"][0]["data_name"]), INPUT)


@pytest.mark.parametrize(
    ("read", "name", "modules"),
    [
        (scopes.from_onnx, "/a/a.0/Conv/a/a.2/Relu", ("a.0", "a.2")),
        (scopes.from_onnx, "/encoder/layer.0/self/query/MatMul_1_output_0", ("encoder.layer.0.self.query",)),
        (scopes.from_onnx, "trans_Cast_0", ()),
        (scopes.from_mindspore, "Default_down_1-SequentialCell_0-Conv2d_Conv2D-op0", ("down_1.0",)),
        (scopes.from_mindspore, "Conv2D-op1", ()),
    ],
)
def test_modules_are_read_from_op_names(read, name, modules):
    assert read(name) == modules
