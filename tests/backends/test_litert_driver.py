"""LiteRT's driver by itself: what it reads from a file, and what it refuses."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parent / "files" / "litert"))

import litert_files
import tiny_models
from converters import distance, for_litert

from graphcheck.backends.driver import BadFile
from graphcheck.backends.litert import script
from graphcheck.backends.litert.driver import LiteRtDriver
from graphcheck.tensors.trace import Op

FILES = Path(__file__).parent / "files" / "litert"
PADDING = 3  # bytes at a flatbuffer's end that may only fill its last word


def loaded(name, plain=False):
    return LiteRtDriver(None).load(FILES / f"{name}.tflite", plain=plain)


def written(content, folder):
    (folder / "model.tflite").write_bytes(content)
    return LiteRtDriver(None).load(folder / "model.tflite", plain=False)


def feeds_of(source):
    return {"args_0": getattr(tiny_models, source)()[1][0].numpy()}


@pytest.mark.parametrize(
    "edit", [Path.read_bytes, litert_files.without_names, litert_files.with_buffers_appended]
)
def test_no_cut_file_loads(tmp_path, edit):
    content = edit(FILES / "nearest_scale.tflite")
    whole = len(content) - min(len(content) - len(content.rstrip(b"\0")), PADDING)
    for length in (*range(0, whole, 97), *range(whole - 64, whole)):
        with pytest.raises(BadFile):
            written(content[:length], tmp_path)


def test_a_file_of_another_format_is_refused(tmp_path):
    with pytest.raises(BadFile, match="does not begin"):
        written(b"version https://git-lfs.github.com/spec/v1\n", tmp_path)


@pytest.mark.parametrize(
    ("file", "source", "bits", "block", "rounding"),
    [
        ("cnn_fp16", "cnn", 0, 0, 1e-3),
        ("cnn_int8", "cnn", 8, 72, 0.01),
        ("cnn_weight_only", "cnn", 8, 72, 0.01),
        ("mlp_int4_blocks", "mlp", 4, 32, 0.15),
        ("mlp_int4_weight_only", "mlp", 4, 32, 0.15),
    ],
)
def test_a_weight_is_torchs_and_a_parent_of_its_product(file, source, bits, block, rounding):
    expected = getattr(tiny_models, source)()[0].middle.weight.detach().numpy()
    executable = loaded(file)
    alike = [each for each in executable.weights() if each.values.shape == expected.shape]
    (weight,) = (each for each in alike if distance([expected], [each.values]) < rounding)
    assert (weight.bits, weight.block, weight.values.dtype) == (bits, block, "float32" if bits else "float16")
    (reader,) = (each for each in executable.tap(feeds_of(source)).results if weight.name in each.parents)
    assert Op.PRODUCT in reader.kind
    assert (Op.SCALED_BIAS in reader.kind) == (file == "cnn_int8")


@pytest.mark.parametrize("file", ["cnn", "cnn_fp16", "cnn_int8"])
def test_some_taps_have_the_values_of_all_taps(file):
    executable = loaded(file)
    everything = {each.name: each.values for each in executable.tap(feeds_of("cnn")).results}
    wanted = list(everything)[2:4]
    some = {each.name: each.values for each in executable.tap(feeds_of("cnn"), only=wanted).results}
    assert any(values is None for values in some.values())
    for name in wanted:
        np.testing.assert_allclose(some[name], everything[name], atol=1e-5)


def test_the_outputs_are_those_of_a_plain_script_and_the_plain_kernels_are_others():
    expected = for_litert.run(FILES / "cnn.tflite", tiny_models.cnn()[1])[0]
    assert np.array_equal(loaded("cnn").run(feeds_of("cnn"))["output_0"], expected)
    plain = loaded("cnn", plain=True).run(feeds_of("cnn"))["output_0"]
    assert 0 < distance([expected], [plain]) < 1e-5


@pytest.mark.parametrize(("file", "source"), [("cnn_int8", "cnn"), ("mlp_signatures", "mlp")])
def test_the_script_gives_each_result_in_real_numbers(tmp_path, file, source):
    executable = loaded(file)
    for result in list(executable.tap(feeds_of(source)).results):
        expected = result.values
        if result.scale:
            expected = (expected.astype(np.float32) - result.scale.zero_point) * result.scale.step
        name, tensor = executable.expose(result.name, tmp_path)
        actual = script.run(str(tmp_path / name), tensor, feeds_of(source), None, False)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_output_without_elements_or_a_node_is_a_constant(tmp_path):
    executable = written(litert_files.with_an_empty_constant_for_output(FILES / "mlp.tflite"), tmp_path)
    assert executable.run(feeds_of("mlp"))["output 0"].shape == (0, 4)
    shapes = {weight.name: weight.values.shape for weight in executable.weights()}
    assert shapes[executable.tap(feeds_of("mlp")).outputs["output 0"]] == (0, 4)


def test_no_run_sees_the_state_of_an_earlier_one(tmp_path):
    executable = written(litert_files.running_sum(), tmp_path)
    feeds = {"input 0": np.arange(4, dtype=np.float32)}
    for _ in range(2):
        assert executable.run(feeds)["output 0"].tolist() == [0, 1, 2, 3]
        assert list(executable.tap(feeds).results)[-1].values.tolist() == [0, 1, 2, 3]
    assert "state of its own" in str(executable.traits().notices)


def test_fp16_arithmetic_is_reported_where_it_is_used(tmp_path):
    content = litert_files.with_metadata(
        FILES / "cnn_fp16.tflite", "reduced_precision_support", b"fp16accfp16"
    )
    executable = written(content, tmp_path)
    output = executable.run(feeds_of("cnn"))["output_0"]
    is_rounded = np.array_equal(output, output.astype(np.float16))
    assert executable.traits().computed == ("fp16" if is_rounded else "fp32")


def test_running_a_file_imports_neither_torch_nor_the_converter():
    code = (
        "import sys, pathlib; sys.modules.update(torch=None, litert_torch=None, jax=None, onnx=None)\n"
        "from graphcheck.backends.litert.driver import LiteRtDriver\n"
        "LiteRtDriver(None).load(pathlib.Path(sys.argv[1]), plain=False).traits()"
    )
    subprocess.run([sys.executable, "-c", code, FILES / "cnn.tflite"], check=True, cwd=FILES.parents[3])
