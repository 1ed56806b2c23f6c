import dataclasses
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ops.checking import run_ops, statuses

from graphcheck.cli import main
from graphcheck.errors import InputError
from graphcheck.ops.request import Request
from graphcheck.ops.suites import operators, recorded, replay
from graphcheck.options import Options

MSPROBE = Path(__file__).parents[1] / "dumps/samples/msprobe"
INF, NAN = math.inf, math.nan
MODEL = """
import torch
from torch import nn

def get_model():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.ReLU(), nn.Conv2d(2, 3, 1))

def get_inputs():
    return torch.randn(1, 2, 4, 4)
"""


def tensor(dtype="float32", shape=(4,), **statistics):
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": list(shape), **statistics}


def decoded(value):
    return recorded.decode(value, lambda record: None, lambda record: False)


def dump_of(folder, data):
    (folder / "dump.json").write_text(json.dumps({"task": "statistics", "level": "L1", "data": data}))
    return str(folder)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (tensor(Min=-1, Max=2), [-1, None, None, 2]),
        (tensor("int64", Min=3, Max=4), [3, None, None, 4]),
        (tensor("bool", Min=True, Max=True), [True] * 4),
        (tensor(shape=[0], Min=None, Max=None), []),
        (tensor(Min=NAN, Max=NAN), [NAN] * 4),
        (tensor(Min=0, Max=1, Min_origin=NAN, Max_origin=NAN), [0, NAN, None, 1]),
        (tensor(shape=[2], Min=0, Max=1, Min_origin=NAN, Max_origin=NAN), [NAN, 1]),
        (tensor(Min=0, Max=1, Min_origin=-INF, Max_origin=INF), [-INF, None, None, INF]),
        (tensor(Min=-INF, Max=INF, Min_origin=-INF, Max_origin=INF), [INF, INF, INF, -INF]),
        (tensor("float16", Min=0, Max="inf"), [0, None, None, INF]),
        (tensor(Min=-INF, Max=1, Min_except_inf_nan=0, Max_except_inf_nan=1), [-INF, None, None, 1]),
    ],
)
def test_statistics_become_tensors(record, expected):
    values = decoded(record)
    assert (str(values.dtype), len(values)) == (record["dtype"], len(expected))
    for value, wanted in zip(values.tolist(), expected, strict=True):
        if wanted is None:
            assert math.isfinite(value) and float(record["Min"]) <= value <= float(record["Max"])
        else:
            np.testing.assert_equal(value, wanted)


def test_other_arguments_come_from_tables():
    pairs = [
        ({"type": "slice", "value": [None, 3, 2]}, slice(None, 3, 2)),
        ({"type": "ellipsis", "value": "..."}, ...),
        ({"type": "torch.Size", "value": [2, 3]}, torch.Size([2, 3])),
        ({"type": "torch.dtype", "value": "torch.bfloat16"}, torch.bfloat16),
        ({"type": "numpy.float32", "value": 0.5}, np.float32(0.5)),
        ([None, [{"type": "str", "value": "tanh"}]], (None, ("tanh",))),
    ]
    for record, wanted in pairs:
        assert (value := decoded({"key": record})["key"]) == wanted and type(value) is type(wanted)


@pytest.mark.parametrize(
    "record",
    [
        {"type": "torch.dtype", "value": "print('evaluated')"},
        {"type": "builtins.print", "value": "x"},
        tensor(Min="low", Max=1),
        tensor("complex64", Min=0, Max=1),
        tensor(shape=[1 << 20, 1 << 20], Min=0, Max=1),
        json.loads("[" * 50 + "]" * 50),
    ],
)
def test_bad_arguments_are_refused(record):
    with pytest.raises(InputError):
        decoded(record)


def test_only_operators_can_be_named():
    table = operators.table()
    assert {"Functional.conv2d", "Torch.sum", "Tensor.__getitem__", "aten.add.Tensor"} <= table.keys()
    others = (
        "Torch.load Torch.save Torch.from_file Torch.compile Functional.torch Tensor.apply_ Tensor.__class__"
    )
    assert not table.keys() & {*others.split(), "aten.from_file.default", "aten.save.default"}


def test_hf32_keeps_eleven_bits():
    rounded = recorded.round_to_hf32(torch.tensor([1 + 2**-11, 1 + 2**-12, 1 + 2**-13]))
    assert rounded.tolist() == [1 + 2**-11, 1 + 2**-11, 1]


@pytest.mark.parametrize("portable", [False, True])
def test_real_tensors_override_statistics(portable):
    request = Request(
        replay=str(MSPROBE / "tensor_L1_args"), casts=[("float32", "float64")], portable=portable
    )
    group = replay.groups(request, Options())[0][0]
    call = replay.calls(group, 0)[0]()
    saved = torch.load(next(MSPROBE.rglob("Torch.sum.0.forward.input.0.pt")), weights_only=True)
    assert torch.equal(call.args[0], saved.double()) and call.args[0].dtype == torch.float64
    assert call.kwargs == {"dim": (0, 1), "dtype": torch.float64}


def test_msprobe_dumps_replay(workers):
    loose = statuses(run_ops(workers, "T*", replay=str(MSPROBE / "tensor_L1_args")))
    drawn = statuses(run_ops(workers, "*.1.forward", replay=str(MSPROBE / "statistics_L1")))
    assert [*loose.values(), *drawn.values()] == ["pass"] * 9
    with pytest.raises(InputError, match="level L1"):
        run_ops(workers, replay=str(MSPROBE / "tensor_L0"))


def test_a_tensor_that_cannot_be_read_is_a_gap_and_the_other_calls_replay(workers, tmp_path):
    folder = shutil.copytree(MSPROBE / "tensor_L1_args", tmp_path / "dump")
    next(folder.rglob("Torch.abs.0.forward.input.0.pt")).unlink()
    run = run_ops(workers, "Torch.abs*", "Torch.sum*", replay=str(folder))
    assert [gap["what"] for gap in run.to_dict()["gaps"]] == ["Torch.abs.0.forward.input.0"]
    assert (run.verdict, dataclasses.replace(run, strict=True).verdict) == ("pass", "mismatch")
    assert [row.group.name for row in run.rows if row.compared] == ["Torch.sum.0.forward"]


def test_a_training_dump_replays_gradients_and_calls_nothing_unknown(workers, tmp_path):
    x, target = tensor(Min=-1, Max=1, requires_grad=True), tmp_path / "written"
    data = {
        "Tensor.mul_.0.forward": {"input_args": [x, {"type": "float", "value": 2}], "output": [x]},
        "Torch.save.0.forward": {"input_args": [x, {"type": "str", "value": str(target)}], "output": []},
    }
    rows = run_ops(workers, replay=dump_of(tmp_path, data)).rows
    found = [(row.group.variant, row.status) for row in rows]
    assert found == [("plain", "pass"), ("backward", "pass"), ("plain", "unsupported")]
    assert not target.exists()


def test_a_model_and_its_own_dump_replay(workers, tmp_path):
    (model := tmp_path / "model.py").write_text(MODEL)
    rows = run_ops(workers, model=str(model)).rows
    assert [(row.group.name, row.status, row.compared) for row in rows] == [
        ("Functional.batch_norm", "pass", 1),
        ("Functional.conv2d", "pass", 2),
        ("Functional.relu", "pass", 1),
    ]
    dumped = CliRunner().invoke(
        main, ["dump", str(model), "--side", "torch", "--out", str(tmp_path / "dump")]
    )
    assert dumped.exit_code == 0, dumped.output
    result = run_ops(workers, "*.0", replay=str(tmp_path / "dump"))
    assert result.verdict == "pass" and len(result.rows) >= 3


def test_a_dump_replays_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    settings = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": "127.0.0.1:0",
        "processes": False,
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **settings) as cluster:
        arguments = ["ops", "Torch.topk.*", "--replay", str(MSPROBE / "tensor_L1_args"), "--json", "-"]
        done = CliRunner().invoke(main, [*arguments, "--scheduler", cluster.scheduler_address])
    assert done.exit_code == 0, done.output
    assert [row["status"] for row in json.loads(done.stdout)["ops"]] == ["pass"]
