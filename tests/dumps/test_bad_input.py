"""Each is status 2, names the file, and allocates little."""

import io
import json
import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from dumps import fuzz, vendors
from dumps.helpers import SAMPLES, copy_of, run

CANN_NAME = f"Relu.a.1.2.{vendors.START}"


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def assert_refused(path, *words, name=()):
    tracemalloc.start()
    try:
        result = run("inspect", path, *name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.exit_code == 2, result.output
    assert all(str(word) in result.stderr for word in (*words, "Next:")), result.stderr
    assert peak < 20e6


def cann(dtype=2, layout=2, shape=(4,), size=8, original=None, data=bytes(8)):
    return vendors.cann_file("a", vendors.cann_tensor(True, dtype, layout, shape, size, original), data)


def npy(shape, descr="<f4", data=bytes(8)):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue() + data


def tensor_proto(**fields):
    return onnx.TensorProto(**{"data_type": 1, **fields}).SerializeToString()


BAD_FILES = {
    "cann-empty": (CANN_NAME, b"", "truncated"),
    "cann-huge-header": (CANN_NAME, (2**62).to_bytes(8, "little") + cann()[8:], "header's length"),
    "cann-huge-size": (CANN_NAME, cann(size=2**50), "header describes"),
    "cann-small-size": (CANN_NAME, cann(shape=(2,), size=4), "header is wrong"),
    "cann-huge-shape": (CANN_NAME, cann(shape=(2**18, 2**18)), "cannot hold"),
    "cann-huge-empty-shape": (CANN_NAME, cann(shape=(0, 2**63)), "no tensor has"),
    "cann-many-axes": (CANN_NAME, cann(shape=(1,) * 99), "99 axes"),
    "cann-huge-original": (
        CANN_NAME,
        cann(layout=3, shape=(1, 1, 1, 1, 4), original=(9, 2**30)),
        "cannot hold",
    ),
    "cann-rank": (CANN_NAME, cann(layout=3), "cannot have shape"),
    "cann-dtype": (CANN_NAME, cann(dtype=99), "unknown dtype"),
    "cann-layout": (CANN_NAME, cann(layout=99), "unknown layout"),
    "cann-nano": (CANN_NAME, b"\x5a" * 64, "nano"),
    "cann-garbage": (CANN_NAME, (9).to_bytes(8, "little") + b"\xff" * 9, "not valid"),
    "npy-empty": ("a.npy", b"", "does not start"),
    "npy-truncated": ("a.npy", npy((3,)), "truncated"),
    "npy-huge": ("a.npy", npy((2**18, 2**18)), "truncated"),
    "npy-long": ("a.npy", npy((1,)), "accounts for"),
    "npy-negative": ("a.npy", npy((-1,)), "no tensor has"),
    "npy-huge-header": ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header claims"),
    "npy-objects": ("a.npy", npy((1,), "|O"), "pickled"),
    "npy-pickle": ("a.npy", pickle.dumps([1]), "pickle"),
    "npy-text": ("a.npy", npy((2,), "<U1"), "unknown dtype"),
    "npz-truncated": ("a.npz", b"PK\x03\x04", "not valid"),
    "pickle": ("a.pkl", pickle.dumps([1]), "pickle"),
    "mindspore-layout": ("Add.a.0.0.1.output.0.NC9.npy", npy((2,)), "unknown layout NC9"),
    "mindspore-columns": ("statistic.csv", b"Op Type;Op Name\n", "no column"),
    "msprobe-truncated": ("dump.json", b'{"data": {"a', "not valid"),
    "msprobe-nested": ("dump.json", b"[" * 100_000, "not valid"),
    "msprobe-structure": ("dump.json", b'{"data": {"Torch.a.0.forward": 3}}', "not valid"),
    "polygraphy-truncated": (
        "out.json",
        (SAMPLES / "polygraphy/outputs_all.json").read_bytes()[:9000],
        "not valid",
    ),
    "onnx-huge": ("output_0.pb", tensor_proto(dims=[2**18, 2**18], raw_data=bytes(4)), "not valid"),
    "onnx-external": ("output_0.pb", tensor_proto(data_location=1), "another file"),
    "onnx-strings": ("output_0.pb", tensor_proto(data_type=8), "unknown dtype"),
}


@pytest.mark.parametrize(("name", "data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    assert_refused(tmp_path / name, name, cause)
    assert_refused(tmp_path, name)


@pytest.mark.parametrize("file", sorted((SAMPLES / "cann/broken").iterdir()), ids=lambda file: file.name)
def test_truncated_cann_samples_are_refused(file):
    assert_refused(file, file.name, "truncated")


def test_an_empty_or_missing_folder_is_refused(tmp_path):
    assert_refused(tmp_path, tmp_path, "is empty")
    assert_refused(tmp_path / "gone", "gone does not exist")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file": "../outside.npy"}, "outside the dump's folder"),
        ({"file": "link.npy"}, "outside the dump's folder"),
        ({"file": "gone.npy"}, "is missing"),
        ({"layout": "NC9"}, "unknown layout"),
        ({"dtype": "float7"}, "unknown dtype"),
        ({"shape": [2**18, 2**18, 1, 1]}, "the manifest says"),
    ],
)
def test_a_manifest_that_lies_is_refused(tmp_path, change, cause):
    folder = copy_of("format1", tmp_path)
    np.save(tmp_path / "outside.npy", np.ones(1))
    (folder / "link.npy").symlink_to(tmp_path / "outside.npy")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["tensors"][0] |= change
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert_refused(folder, folder, cause, name=["block.0/convolution"])
    assert run("inspect", folder).exit_code == (2 if "outside" in cause else 0)


def test_a_newer_format_is_refused(tmp_path):
    manifest = copy_of("format1", tmp_path) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    assert_refused(manifest.parent, "format 2", "upgrade")


@pytest.mark.parametrize("save", [torch.save, lambda trap, file: file.write_bytes(pickle.dumps(trap))])
def test_a_pickle_in_an_msprobe_dump_never_runs(tmp_path, save):
    file = next(copy_of("msprobe/tensor_L1_args", tmp_path).rglob("Torch.abs.0.forward.output.0.pt"))
    save(Trap(tmp_path / "ran"), file)
    assert_refused(tmp_path / "dump", file.name, "pickle", name=["abs"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(torch.ones(5), "dump.json says"), (torch.ones(1).expand(2**36), "cannot hold")],
    ids=["5", "huge"],
)
def test_an_msprobe_tensor_of_another_shape_is_refused(tmp_path, tensor, cause):
    file = next(copy_of("msprobe/tensor_L1_args", tmp_path).rglob("Torch.abs.0.forward.output.0.pt"))
    torch.save(tensor, file)
    assert_refused(tmp_path / "dump", file.name, cause, name=["abs"])


def test_an_msprobe_name_cannot_leave_the_folder(tmp_path):
    listing = next(copy_of("msprobe/tensor_L1_args", tmp_path).rglob("dump.json"))
    listing.write_text(listing.read_text().replace('"Torch.abs.0.forward.output.0.pt"', '"../stack.json"'))
    assert_refused(listing.parent, "dump.json", "outside")


def test_a_short_fuzz_of_the_cann_reader_finds_nothing(tmp_path):
    assert list(fuzz.failures(tmp_path, cases=400, seed=0)) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file", sorted((SAMPLES / "fuzzed").iterdir()), ids=lambda file: file.name[3:11])
def test_what_the_fuzzer_found_is_handled(file):
    assert fuzz.problem(file) is None
