"""LiteRT's files against their models. The files are kept, so these need no converter."""

import sys
import zipfile
from pathlib import Path

import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from click.testing import CliRunner

sys.path.insert(0, str(Path(__file__).parent / "files" / "litert"))

import litert_files
import tiny_models
from converters import distance, eager, for_litert

from graphcheck.cli import main
from graphcheck.errors import InputError, ProviderError

FILES = Path(__file__).parent / "files" / "litert"
# Each file, its model, the precision that it shows, and a gain that this precision cannot hide.
KINDS_OF_FILE = [
    ("cnn", "cnn", "fp32", 1.01),
    ("cnn_channels_last", "cnn", "fp32", 1.01),
    ("cnn_fp16", "cnn", "fp16", 1.05),
    ("cnn_int8", "cnn", "int8", 1.5),
    ("cnn_int16", "cnn", "int8", 1.5),
    ("cnn_weight_only", "cnn", "int8", 1.5),
    ("encoder", "encoder", "fp32", 1.01),
    ("convolutions", "convolutions", "fp32", 1.01),
    ("mlp_composite", "mlp", "fp32", 1.01),
    ("mlp_signatures", "mlp", "fp32", 1.01),
    ("mlp_dynamic_range", "mlp", "int8", 1.5),
    ("mlp_int4_blocks", "mlp", "int4", 2.0),
    ("mlp_int4_weight_only", "mlp", "int4", 2.0),
]


def kept(name):
    return FILES / f"{name}.tflite"


def with_gain(model, gain):
    with torch.no_grad():
        model.middle.weight *= gain
    return model


def blamed(report):
    return [finding.modules[0] for finding in report.findings if finding.kind != "budget"]


@pytest.mark.parametrize(("file", "source", "precision", "gain"), KINDS_OF_FILE)
def test_a_file_passes_until_one_weight_differs(check, file, source, precision, gain):
    model, inputs = getattr(tiny_models, source)()
    report = check(model, inputs, against=kept(file), depth="layers")
    assert (report.verdict, report.precision, report.findings) == ("pass", precision, []), str(report)
    assert {"middle"} <= {module for layer in report.layers for module in layer.modules}

    report = check(with_gain(model, gain), inputs, against=kept(file), depth="layers")
    assert (report.verdict, blamed(report)) == ("mismatch", ["middle"]), str(report)


@pytest.mark.parametrize(
    ("file", "source", "edit"),
    [
        ("cnn", "cnn", litert_files.without_names),
        ("cnn", "cnn", litert_files.with_buffers_appended),
        ("cnn_int8", "cnn", litert_files.with_uint8_ports),
        ("cnn_int8", "cnn", litert_files.with_float_ports),
        ("mlp", "mlp", litert_files.in_a_loop),
    ],
)
def test_the_forms_that_other_tools_write_are_read(check, tmp_path, file, source, edit):
    path = tmp_path / "MODEL.TFLITE"
    path.write_bytes(edit(kept(file)))
    model, inputs = getattr(tiny_models, source)()
    report = check(model, inputs, against=path, depth="layers")
    assert (report.verdict, report.findings) == ("pass", []), str(report)

    report = check(with_gain(model, 1.5), inputs, against=path, depth="layers")
    assert len(blamed(report)) == 1 and "middle" in report.findings[0].modules, str(report)


@pytest.mark.parametrize(
    "edit", [Path.read_bytes, litert_files.without_names, litert_files.with_ports_reversed]
)
def test_odd_ports_meet_the_models(check, tmp_path, edit):
    path = tmp_path / "model.tflite"
    path.write_bytes(edit(kept("ports")))
    report = check(*tiny_models.ports(), against=path, depth="layers")
    assert (report.verdict, report.findings) == ("pass", []), str(report)
    assert ("signature's order" in str(report.notices)) == (edit is litert_files.with_ports_reversed)


def test_an_int64_that_does_not_survive_int32_is_a_mismatch(check):
    model, (*floats, counts, factor) = tiny_models.ports()
    report = check(model, (*floats, counts + 2**31 - 3, factor), against=kept("ports"), depth="layers")
    assert [finding.kind for finding in report.findings] == ["dtype"], str(report)


def test_the_signatures_that_were_not_checked_are_named(check):
    report = check(*tiny_models.mlp(), against=kept("mlp_signatures"), depth="layers")
    assert "Only the file's signature serving_default was checked, and not act." in report.notices


def test_a_dynamic_file_takes_samples_of_other_sizes(check):
    model, inputs = tiny_models.convolutions()
    report = check(model, [inputs, (tiny_models.numbers(3, 3, 11, 6),)], against=kept("convolutions"))
    assert (report.verdict, report.findings) == ("pass", []), str(report)


@pytest.mark.parametrize("name", for_litert.BUGS)
def test_a_real_bug_is_the_converters_and_has_a_reproducer(check, reproduce, tmp_path, name):
    model, inputs = getattr(tiny_models, name)()
    assert distance(eager(model, inputs), for_litert.run(kept(name), inputs)) > 0.01
    report = check(model, inputs, against=kept(name), repro=tmp_path / "repro")
    found = [(finding.modules[0], finding.stage) for finding in report.findings]
    assert found == [("middle", "converter")], str(report)

    (script,) = (tmp_path / "repro").rglob("*.py")
    assert "ai_edge_litert" in script.read_text()
    finished = reproduce(script)
    assert finished.returncode == 1 and "Traceback" not in finished.stderr, finished.stderr


def test_a_cut_file_is_the_users_error(check, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(kept("mlp").read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short"):
        check(*tiny_models.mlp(), against=path)


def test_an_op_of_tensorflow_is_placed_at_its_module(check, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(litert_files.with_custom_op(kept("mlp"), "TANH", "FlexTanh"))
    with pytest.raises(ProviderError, match=r"(?s)FlexTanh.*module 'act'"):
        check(*tiny_models.mlp(), against=path)


def test_another_device_is_refused(check):
    with pytest.raises(ProviderError, match="only on the CPU"):
        check(*tiny_models.mlp(), against=kept("mlp"), device="gpu")


@pytest.mark.parametrize("module", ["query", "key", "value"])
def test_a_product_that_the_norm_was_folded_into_is_told_from_its_siblings(check, module):
    model, inputs = tiny_models.encoder()
    with torch.no_grad():
        model.get_submodule(module).weight[3].neg_()
    report = check(model, inputs, against=kept("encoder"), depth="layers")
    assert blamed(report) == [module], str(report)


def test_a_wrong_shape_is_placed_where_the_channels_are_last(check):
    model, inputs = tiny_models.cnn()
    model.middle.stride = (1, 2)
    report = check(model, inputs, against=kept("cnn"), depth="layers")
    assert [(finding.modules[0], finding.kind) for finding in report.findings] == [("middle", "shape")]


def test_a_dump_of_a_file_with_its_channels_last_passes(check, tmp_path):
    code = "from tiny_models import cnn\nget_model = lambda: cnn()[0]\nget_inputs = lambda: cnn()[1]"
    (tmp_path / "model.py").write_text(code)
    command = [
        "dump",
        tmp_path / "model.py",
        "--against",
        kept("cnn_channels_last"),
        "--out",
        tmp_path / "dump",
    ]
    assert CliRunner().invoke(main, list(map(str, command))).exit_code == 0
    assert check(*tiny_models.cnn(), dump=tmp_path / "dump").verdict == "pass"


def test_a_reproducer_has_none_of_the_files_notes(check, reproduce, tmp_path):
    secret = b"/home/alice/train.py"
    model = flatbuffer_utils.read_model(str(kept("nearest_scale")))
    model.description = b"trained by " + secret
    model.metadata.append(schema.MetadataT())
    model.metadata[-1].name, model.metadata[-1].buffer = b"debug_metadata", len(model.buffers)
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = list(secret)
    flatbuffer_utils.write_model(model, str(path := tmp_path / "noted.tflite"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", secret)
    assert path.read_bytes().count(secret) == 3

    (finding,) = check(*tiny_models.nearest_scale(), against=path, repro=tmp_path / "repro").findings
    assert not [file for file in Path(finding.repro).parent.iterdir() if b"alice" in file.read_bytes()]
    assert "MISMATCH" in reproduce(finding.repro).stdout
