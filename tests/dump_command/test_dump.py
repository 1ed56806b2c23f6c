import json

import numpy as np
import onnx
import pytest
import torch
from dumps.helpers import SAMPLES, TINY, report, run

from graphcheck.dumps import open_dump, writer

MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4).bfloat16()

    def forward(self, x):
        return self.fc(x).relu_().to(torch.float8_e4m3fn)

def get_model():
    return Model()

def get_inputs():
    return torch.randn(2, 3, 4).bfloat16()
"""


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps") / "both"
    result = run("dump", TINY, "--out", folder, "--side", "both", "--exporter", "legacy", "--no-cache")
    assert result.exit_code == 0, result.output
    return folder


def tensors(folder):
    return {
        record["name"]: record for record in json.loads((folder / "manifest.json").read_text())["tensors"]
    }


def test_the_torch_side_reads_with_numpy_alone(both):
    record = tensors(both / "torch")["block.2/relu"]
    assert (record["module"], record["op"], record["source"]) == ("block.2", "aten.relu", "tiny_cnn.py:35")
    array = np.load(both / "torch" / record["file"])
    expected = next(
        entry
        for entry in open_dump(SAMPLES / "msprobe/tensor_L0").results
        if entry.op == "ReLU" and "block" in entry.name
    )
    np.testing.assert_allclose(array, expected.read(), atol=1e-5)
    assert (record["shape"], record["statistics"]["max"]) == (list(array.shape), array.max())


def test_the_onnx_side_knows_modules_and_source_lines(both):
    record = tensors(both / "onnx")["/block/block.0/Conv_output_0"]
    assert (record["modules"], record["source"]) == (["block.0", "block.1"], "tiny_cnn.py:35")


def test_the_sides_agree_with_each_other_and_with_the_model(both):
    assert run("diff", both / "torch", both / "onnx").exit_code == 0
    assert [run("compare", TINY, "--dump", both / side).exit_code for side in ("torch", "onnx")] == [0, 0]


def test_the_onnx_side_is_that_of_the_file_that_was_named(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\ndef get_model(): return torch.nn.ReLU()\ndef get_inputs(): return torch.ones(2)"
    )
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), file := tmp_path / "other.onnx")
    result = run("dump", tmp_path / "model.py", "--out", tmp_path / "out", "--side", "onnx", "--onnx", file)
    assert result.exit_code == 0, result.output
    assert np.load(tmp_path / "out" / tensors(tmp_path / "out")["y"]["file"]).tolist() == [-1, -1]


def test_calls_refer_to_the_tensors_that_replay_them(both):
    dump = open_dump(both / "torch")
    op, call = dump.calls[-1]
    operands = [torch.from_numpy(dump.read(a["data_name"]).reshape(a["shape"])) for a in call["input_args"]]
    assert op == "aten.addmm.default"
    np.testing.assert_allclose(torch.addmm(*operands), dump.read(call["output"][0]["data_name"]), atol=1e-6)


def test_the_optimized_graph_is_dumped_in_logical_order(both, tmp_path):
    assert (
        run(
            "dump", TINY, "--onnx", SAMPLES / "model/tiny_cnn.onnx", "--opt-level", "all", "--out", tmp_path
        ).exit_code
        == 0
    )
    assert "Relu" not in {record.get("op") for record in tensors(tmp_path).values()}
    assert run("diff", both / "torch", tmp_path).exit_code == 0


def test_layout_and_only(both, tmp_path):
    assert (
        run(
            "dump", TINY, "--out", tmp_path, "--layout", "nc1hwc0", "--only", "block", "--only", "*mm"
        ).exit_code
        == 0
    )
    records = tensors(tmp_path)
    assert list(records) == ["block.0/convolution", "block.1/native_batch_norm", "block.2/relu", "fc/addmm"]
    assert [np.load(tmp_path / records[n]["file"]).shape for n in ("block.2/relu", "fc/addmm")] == [
        (2, 2, 4, 3, 16),
        (2, 5),
    ]
    assert run("diff", both / "torch", tmp_path).exit_code == 0


def test_stats_replace_an_earlier_dump_and_spare_the_users_file(tmp_path):
    run("dump", TINY, "--out", tmp_path)
    (tmp_path / "00000_mine.npy").write_text("mine")
    assert run("dump", TINY, "--out", tmp_path, "--stats").exit_code == 0
    assert [file.name for file in tmp_path.glob("*.npy")] == ["00000_mine.npy"]
    assert report("diff", tmp_path, SAMPLES / "cann/faulty")[1]["findings"][0]["modules"][0] == "block.0"


def test_bf16_and_fp8_survive(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    assert run("dump", tmp_path / "model.py", "--out", tmp_path / "out").exit_code == 0
    linear, relu, cast = open_dump(tmp_path / "out").results
    assert (linear.shape, relu.read().dtype.name, cast.read().dtype.name) == (
        (2, 3, 4),
        "bfloat16",
        "float8_e4m3fn",
    )
    assert np.load(linear.file).min() < 0  # the in-place op after it has not reached the file
    np.testing.assert_array_equal(np.load(cast.file), relu.read().astype(cast.dtype).astype("f4"))


def test_a_foreign_folder_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    result = run("dump", TINY, "--out", tmp_path)
    assert (result.exit_code, [file.name for file in tmp_path.iterdir()]) == (2, ["manifest.json"])


def test_a_pattern_that_matches_nothing_leaves_the_earlier_dump(tmp_path):
    run("dump", TINY, "--out", tmp_path)
    before = tensors(tmp_path)
    assert run("dump", TINY, "--out", tmp_path, "--only", "nothing").exit_code == 2
    assert [entry.name for entry in open_dump(tmp_path).entries] == list(before)


def test_a_dump_that_is_being_written_or_has_lost_its_manifest_is_refused(tmp_path):
    with writer.staged(tmp_path, ("torch",)) as folders:
        side = writer.Writer(folders["torch"])
        side.add("../../a b", np.ones(2), "result")
        assert "incomplete dump" in run("inspect", tmp_path).stderr
        side.finish()
    assert open_dump(tmp_path).entries[0].file == str(tmp_path / "00000_a_b.npy")
    (tmp_path / "manifest.json").unlink()
    assert "incomplete dump" in run("inspect", tmp_path).stderr
