"""Ascend's names and tables. The files are stand-ins, written after the source of CANN and msprobe."""

import json
import re

import numpy as np
import pytest
from dumps import vendors
from dumps.helpers import SAMPLES, TINY, copy_of, report
from dumps.vendors import START

from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.errors import InputError

LONG = "7301946285510437829"
COLUMNS = "Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,Count,Nan Count"


def layers(sample):
    return [e for e in open_dump(SAMPLES / sample).results if not e.node.startswith("trans_")]


def mangled(entry):
    return re.sub(r"[./]", "_", entry.node)


def described(dump):
    return [(entry.name, entry.shape, entry.statistics) for entry in dump.entries]


@pytest.mark.parametrize(
    "name",
    [
        "{node}.0.{when}",
        "{op}.{node}.{task}.{when}.0",
        "{op}.{node}.2.{task}.{when}.4.7.0.0.output.0",
        "{op}.{node}.1.{task}.2.{when}.output.0.2x10x8x6",
        "{op}.{node}.{task}.2.{when}.output.0.NCHW.FLOAT16",
    ],
)
def test_files_ran_in_the_order_of_their_timestamps_and_a_long_name_comes_from_the_mapping(tmp_path, name):
    for start, sample in enumerate(("dump", "faulty")):
        arrays = {
            name.format(
                op=entry.op, node=mangled(entry), task=9 - n, when=START + 99 * start + n
            ): entry.read()
            for n, entry in enumerate(layers(f"cann/{sample}"))
        }
        long = next(name for name in arrays if "block" in name)
        arrays[LONG] = arrays.pop(long)
        folder = vendors.write_plain(tmp_path / sample, arrays)
        (folder / "mapping.csv").write_text(f"{LONG}.npy,{long}.npy\n")
    found = diff(open_dump(tmp_path / "dump"), open_dump(tmp_path / "faulty"))
    assert [finding.nodes for finding in found.findings] == [["_block_block_0_Conv_block_block_2_Relu"]]
    (folder / f"{LONG}.npy").rename(tmp_path / "lost")
    assert [gap.what for gap in open_dump(folder).gaps] == [f"{long}.npy"]
    (tmp_path / "lost").rename(folder / f"{LONG}.npy")
    (folder / "mapping.csv").unlink()
    assert ["no mapping.csv" in gap.why for gap in open_dump(folder).gaps] == [True]


def test_the_weights_that_msprobe_saves_beside_onnx_results_are_no_results(tmp_path):
    names = [f"input_conv.1.{START}", f"conv.0.{START + 1}", f"input_norm.0.{START + 2}"]
    dump = open_dump(vendors.write_plain(tmp_path, dict.fromkeys(names, np.ones(2))))
    assert [entry.role for entry in dump.entries] == ["operand", "result", "result"]


@pytest.mark.parametrize(
    "text",
    [
        "{short};{full}\r\n",
        "\ufeffshort\tfull\n\n{short}\t{full}\n",
        '7.30195E+18,"{full}"\n',
        "7,30195E+18;{full};\n",
        "7301946285510430000,{full}\n",
        "0,{full},{short}\n",
    ],
)
def test_a_mapping_that_a_spreadsheet_saved_reads_the_same(tmp_path, text):
    file = copy_of("cann/edge", tmp_path) / "mapping.csv"
    full, clean = (
        file.read_text().strip().split(",")[1],
        [entry.op for entry in open_dump(file.parent).entries],
    )
    file.write_text(text.format(short=LONG, full=full), encoding="utf-8")
    dump = open_dump(file.parent)
    assert ([entry.op for entry in dump.entries], dump.notices) == (clean, [])


def test_a_rounded_name_that_fits_two_files_is_not_guessed(tmp_path):
    file = copy_of("cann/edge", tmp_path) / "mapping.csv"
    file.write_text(file.read_text().replace(LONG, "7.30195E+18"))
    file.with_name(LONG[:-1] + "0").write_bytes(file.with_name(LONG).read_bytes())
    assert "rounded so that it fits other files" in open_dump(file.parent).notices[0]


def test_a_cann_tensor_in_an_odd_format_leaves_the_others_of_its_file(tmp_path):
    kinds = [(2, 38), (2, 43), (2, 44), (28, 2), (2, 47)]
    header = b"".join(vendors.cann_tensor(True, *kind, (1, 2, 2), 8) for kind in kinds)
    data = bytes(32) + np.arange(4, dtype="f2").tobytes()
    (tmp_path / f"LSTM.a.1.2.{START}").write_bytes(vendors.cann_file("a", header, data))
    dump = open_dump(tmp_path)
    assert [(e.name, e.read().tolist()) for e in dump.entries] == [("a.output.4", [[[0, 1], [2, 3]]])]
    assert [gap.why.split()[-1] for gap in dump.gaps] == [
        "FRACTAL_ZN_LSTM",
        "ND_RNN_BIAS",
        "FRACTAL_ZN_RNN",
        "int4",
    ]


def cann_statistics(folder, sample):
    """As the device computes them: over the blocked tensor, padding and all."""
    for n, entry in enumerate(layers(sample)):
        x = entry.raw().astype("f8")
        shape, numbers = "x".join(map(str, x.shape)), f"{x.max():g},{x.min():g},{x.mean():g},{x.size},0"
        row = f"Output,0,{2 * x.size},DT_FLOAT16,{entry.layout or 'ND'},{shape},{numbers}"
        file = folder / f"{entry.op}.{mangled(entry)}.{n}.2.{START + n}.csv"
        file.write_text(f"Input/Output,Index,{COLUMNS}\n{row}\n")
    return folder


def acl_statistics(folder, sample):
    """msprobe does not quote the shape."""
    rows = [f"Op Type,Op Name,Task ID,Stream ID,Timestamp,Input/Output,Slot,{COLUMNS}"]
    for n, entry in enumerate(layers(sample)):
        x = entry.read().astype("f8")
        shape, numbers = ",".join(map(str, x.shape)), f"{x.max():g},{x.min():g},{x.mean():g},{x.size},0"
        rows.append(
            f"{entry.op},{mangled(entry)},{n},2,{START + n},output,0,8,FLOAT16,NCHW,({shape}),{numbers}"
        )
    (folder / "statistic.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.parametrize("write", [cann_statistics, acl_statistics])
def test_canns_statistics_are_compared_with_any_dump(tmp_path, write):
    (tmp_path / "good").mkdir()
    good, bad = write(tmp_path / "good", "cann/dump"), write(tmp_path, "cann/faulty")
    for reference in (SAMPLES / "polygraphy", good):
        assert diff(open_dump(reference), open_dump(good)).verdict == "pass"
        assert "block" in diff(open_dump(reference), open_dump(bad)).findings[0].nodes[0]


def test_padded_statistics_blame_the_convolution_of_a_fused_op(tmp_path):
    found = report("compare", TINY, "--dump", cann_statistics(tmp_path, "cann/faulty"))[1]
    assert [finding["modules"][0] for finding in found["findings"]] == ["block.0"]


def test_checksums_alone_are_nothing_to_compare(tmp_path):
    header = "Op Type,Op Name,Timestamp,Input/Output,Slot,Data Type,Format,Shape,MD5 Value"
    (tmp_path / "statistic.csv").write_text(f"{header}\nAdd,a,1,output,0,FLOAT,ND,(2,3),beef\n")
    with pytest.raises(InputError, match="nothing to compare"):
        diff(open_dump(tmp_path), open_dump(tmp_path))


def test_statistics_with_semicolons_decimal_commas_and_rounded_times_read_the_same(tmp_path):
    file = next(copy_of("mindspore/statistic_synthetic", tmp_path).rglob("*.csv"))
    clean = described(open_dump(file))
    text = re.sub(r'("[^"]*")|,', lambda found: (found[1] or ";").strip('"'), file.read_text())
    file.write_text("Run 3\n" + re.sub(r"\d{16}", "1,7982E+15", re.sub(r"(?<=\d)\.(?=\d)", ",", text)))
    assert described(open_dump(file)) == clean


def test_a_dump_json_in_any_other_order_is_put_back_too(tmp_path):
    file = next(copy_of("msprobe/statistics_L1", tmp_path).rglob("dump.json"))
    clean = described(open_dump(file))
    document = json.loads(file.read_text())
    file.write_text(json.dumps({"data": dict(reversed(document.pop("data").items())), **document}))
    assert described(open_dump(file)) == clean


@pytest.mark.parametrize("others", ["kept", "sorted", "lost"])
@pytest.mark.parametrize("sample", ["tensor_L0", "statistics_L1", "tensor_mix"])
def test_a_dump_json_with_sorted_keys_keeps_its_order(tmp_path, sample, others):
    folder = copy_of(f"msprobe/{sample}", tmp_path)
    clean = [key for key, _ in open_dump(folder).calls]
    for file in folder.rglob("*.json"):
        if file.name == "dump.json" or others == "sorted":
            file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
        elif others == "lost":
            file.unlink()
    dump = open_dump(folder)
    loose = ("Sequential", "Flatten") if others != "lost" else ("Module.",)
    ours, theirs = ([k for k in keys if not any(w in k for w in loose)] for keys in (dict(dump.calls), clean))
    assert ours == theirs
    assert "block.0" in diff(dump, open_dump(SAMPLES / "cann/faulty")).findings[0].modules or "L1" in sample
    assert "were sorted" in dump.notices[0]
