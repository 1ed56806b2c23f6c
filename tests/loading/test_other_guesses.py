"""An ONNX file alone gets inputs that it takes, though it declares less than it needs."""

import numpy as np
import onnx
import pytest

from graphcheck.dump_command import run
from graphcheck.errors import RunError
from graphcheck.loading import other_guesses
from graphcheck.options import Options

# Like a voice detector: no axis has a name, the state's middle one is the batch, and a rate picks the branch.
VOICE = """(float[?, ?] input, float[2, ?, 4] state, int64 sr) => (float[?, ?, ?] y)
    <int64 usual = {16000}, int64[4] pads = {0, 0, 0, 64}, int64[1] first = {0}> {
        is_usual = Equal(sr, usual)
        padded = Pad <mode = "reflect"> (input, pads)
        level = ReduceMax <keepdims = 1, axes = [1]> (padded)
        row = Unsqueeze(level, first)
        wide = If(is_usual) <
            then_branch = a () => (float[?, ?, ?] kept) {kept = Identity(row)},
            else_branch = b () => (float[?, ?, ?] turned) {turned = Neg(row)}>
        both = Concat <axis = 0> (wide, wide)
        y = Concat <axis = 2> (both, state)
    }"""
# Like a text recognizer: the width is free, and the height must shrink to 1.
RECOGNIZER = """(float[?, 3, ?, ?] x) => (float[?, ?, ?] y) <int64[1] height = {2}> {
        pooled = MaxPool <kernel_shape = [48, 4], strides = [48, 4]> (x)
        line = Squeeze(pooled, height)
        y = Relu(line)
    }"""
FEATURES = """(float[?, ?, ?] x) => (float[?, ?, ?] y) {
        mixed = MatMul(x, weight)
        y = Add(mixed, table)
    }"""
SCALED = """(float[1, 1, 4, 4] x, float[4] scales) => (float[?, ?, ?, ?] y) {
        y = Resize <mode = "cubic"> (x, , scales)
    }"""
HOPELESS = """(float[1, ?] x) => (float[?, ?] y) <int64[2] shape = {-1, 99991}> {y = Reshape(x, shape)}"""


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 16]> g {text}')
    for name, shape in weights.items():
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def test_a_voice_detector_gets_its_rate_one_batch_and_enough_sound(record, save):
    inputs = record(save(graph(VOICE)), None).inputs
    assert inputs["sr"] == 16000
    assert inputs["state"].shape == (2, 1, 4) and inputs["input"].shape[1] > 64


def test_a_state_gets_the_batch_also_where_another_size_would_run(record, save):
    text = "(float[?, ?] x, float[2, ?, 4] state) => (y, next) {y = Relu(x) next = Relu(state)}"
    assert record(save(graph(text)), None).inputs["state"].shape == (2, 1, 4)


def test_a_recognizer_gets_a_height_that_fits(record, save):
    assert 48 <= record(save(graph(RECOGNIZER)), None).inputs["x"].shape[2] < 96


def test_sizes_are_taken_from_the_weights(record, save):
    path = save(graph(FEATURES, weight=(39, 6), table=(50, 6)))
    assert record(path, None).inputs["x"].shape[2] == 39


def test_a_setting_gets_a_value_that_fits(record, save):
    assert record(save(graph(SCALED)), None).inputs["scales"].tolist() == [1, 1, 1, 1]


def test_the_report_names_the_inputs_that_were_used(check, save):
    report = check(save(graph(VOICE)), None)
    (notice,) = (notice for notice in report.notices if "made up" in notice)
    assert report.verdict == "pass" and "float32[2, 1, 4]" in notice


def test_a_fault_is_found_on_inputs_that_were_searched_for(check, save):
    report = check(save(graph(VOICE)), None, graph(VOICE.replace("kept = Identity", "kept = Neg")))
    assert report.verdict == "mismatch"


def test_a_dump_holds_the_inputs_that_were_found_and_is_checked_on_them(check, save, tmp_path):
    path = save(graph(VOICE))
    written = run.dump(str(path), Options(), run.DumpRequest(tmp_path / "dump", ("onnx",)))
    assert "input: float32[1, 512]" in written["notices"][0]
    assert check(path, None, dump=tmp_path / "dump").verdict == "pass"


def test_a_search_in_vain_asks_for_inputs(record, save):
    with pytest.raises(RunError, match=r"Reshape(.|\n)*No other made-up(.|\n)*--inputs"):
        record(save(graph(HOPELESS)), None)


def test_the_users_own_inputs_are_never_replaced(record, save):
    with pytest.raises(RunError, match="Squeeze"):
        record(save(graph(RECOGNIZER)), {"x": np.ones((1, 3, 224, 8), np.float32)})


def test_choices_come_once_each_and_the_likeliest_first():
    assert list(other_guesses._by_product([2, 1])) == [(0, 1), (1, 0), (2, 0), (1, 1), (2, 1)]
