import os
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto
from runtime.graphs import endless_loop, has_ended, node, save
from runtime.vendors import environment

from graphcheck import time_limits
from graphcheck.errors import ProviderCrash, ProviderError, TimedOut
from graphcheck.runtime.client import Workers
from graphcheck.runtime.providers import resolve


@pytest.fixture(scope="module")
def cpu():
    with Workers() as workers:
        yield workers.get(resolve("cpu"))


@pytest.fixture(scope="module", params=["newest", "oldest"])
def any_build(request, cpu):
    with Workers() as workers:
        yield cpu if request.param == "newest" else workers.get(resolve("cpu", python=environment("old")))


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.arange(24, dtype=np.float32).reshape(2, 3, 4).T, id="strided"),
        pytest.param(np.arange(1 << 19, dtype=np.int64), id="large-enough-to-map"),
        pytest.param(np.arange(3, dtype=">f4"), id="big-endian"),
        pytest.param(np.array(2.5), id="scalar"),
        pytest.param(np.zeros((0, 3), np.float16), id="empty"),
        pytest.param(np.array([True, False]), id="bool"),
        pytest.param(np.array([["é\n", ""]], dtype=object), id="text"),
        pytest.param(np.array([[1.5, -3e20]], ml_dtypes.bfloat16), id="bf16"),
        pytest.param(np.array(1.5, ml_dtypes.bfloat16), id="bf16-scalar"),
        pytest.param(np.zeros((2, 0), ml_dtypes.bfloat16), id="bf16-empty"),
        pytest.param(np.array([0.5, -448], ml_dtypes.float8_e4m3fn), id="fp8"),
    ],
)
def test_values_cross_unchanged(any_build, tmp_path, array):
    dtype = np.dtype(array.dtype.name)
    path = save(tmp_path, [node("Identity", "x", "y")], {"x": array.astype(dtype)})
    with any_build.open(path) as session:
        first = session.run({"x": array}, tmp_path)["y"]
        again = session.run({"x": first}, tmp_path)["y"]
    assert (again.shape, again.dtype) == (array.shape, dtype)
    assert again.read().tolist() == array.tolist()


def test_int4_is_packed_as_onnxruntime_packs_it(any_build, tmp_path):
    x = np.array([-8, 7, -1], ml_dtypes.int4)
    nodes = [
        node("DequantizeLinear", "x one", "wide"),
        node("QuantizeLinear", "wide one", "y", output_dtype=TensorProto.INT4),
    ]
    path = save(tmp_path, nodes, {"x": x}, "wide y", weights={"one": np.float32(1)})
    with any_build.open(path, opt_level="none") as session:
        found = session.run({"x": x}, tmp_path)
    assert found["wide"].read().tolist() == found["y"].read().astype(int).tolist() == [-8, 7, -1]


def test_sequences_come_back_as_lists_beside_bfloat16(cpu, tmp_path):
    x = np.ones(2, np.float32)
    nodes = [node("SequenceConstruct", "x x", "pair"), node("Cast", "x", "y", to=TensorProto.BFLOAT16)]
    with cpu.open(save(tmp_path, nodes, {"x": x}, "pair y")) as session:
        found = session.run({"x": x}, tmp_path)
    assert [item.read().tolist() for item in found["pair"]] == [[1, 1], [1, 1]]
    assert found["y"].dtype == ml_dtypes.bfloat16


def test_thousands_of_outputs_take_one_file_and_no_descriptors(cpu, tmp_path):
    x = np.ones(4, np.float32)
    nodes = [node("Neg", f"v{i}", f"v{i + 1}") for i in range(2000)]
    path = save(tmp_path, nodes, {"v0": x}, " ".join(n.output[0] for n in nodes))
    before = psutil.Process().num_fds()
    with cpu.open(path, opt_level="none") as session:
        arrays = [tensor.read() for tensor in session.run({"v0": x}, tmp_path / "out").values()]
    assert [array[0] for array in arrays] == [-1, 1] * 1000
    assert len(list((tmp_path / "out").iterdir())) == 1
    assert psutil.Process().num_fds() < before + 5


def test_external_data_elsewhere_and_the_saved_graph(any_build, tmp_path):
    x, w = np.ones(1024, np.float32), np.arange(1024, dtype=np.float32)
    model = onnx.load(save(tmp_path, [node("Add", "x w", "y")], {"x": x}, weights={"w": w}))
    for name in ("data", "saved"):
        (tmp_path / name).mkdir()
    onnx.save(model, tmp_path / "data/m.onnx", save_as_external_data=True, location="w.bin")
    moved = (tmp_path / "data/m.onnx").rename(tmp_path / "moved.onnx")
    any_build.open(moved, data_dir=tmp_path / "data", save_optimized=tmp_path / "saved/opt.onnx").close()
    with any_build.open(tmp_path / "saved/opt.onnx") as session:
        np.testing.assert_array_equal(session.run({"x": x}, tmp_path)["y"].read(), w + 1)


def test_dropout_draws_every_element_anew_in_each_run(cpu, tmp_path):
    x, weights = np.ones(8, np.float32), {"ratio": np.float32(0.5), "training": np.True_}
    path = save(tmp_path, [node("Dropout", "x ratio training", "y")], {"x": x}, weights=weights)
    with cpu.open(path, opt_level="none") as session:
        kept = np.mean([session.run({"x": x}, tmp_path)["y"].read() > 0 for _ in range(200)], axis=0)
    assert abs(kept - 0.5).max() < 0.2


def test_real_lack_of_memory_is_a_breakdown(cpu, tmp_path):
    size = np.array([1 << 55])
    path = save(tmp_path, [node("ConstantOfShape", "size", "y")], {"size": size})
    with cpu.open(path) as session, pytest.raises(ProviderCrash, match="ran out of memory"):
        session.run({"size": size}, tmp_path)
    with cpu.open(path) as session:
        assert session.run({"size": np.array([2])}, tmp_path)["y"].shape == (2,)


def test_a_refusal_carries_onnxruntimes_message(cpu, tmp_path):
    x = np.ones(2, np.float32)
    with pytest.raises(ProviderError, match=r"could not load the graph.*Nonsense"):
        cpu.open(save(tmp_path, [node("Nonsense", "x", "y")], {"x": x}))
    with cpu.open(save(tmp_path, [node("Neg", "x", "y")], {"x": x})) as session:
        with pytest.raises(ProviderError, match=r"could not run the graph.*double"):
            session.run({"x": x.astype(np.float64)}, tmp_path)
        assert session.run({"x": x}, tmp_path)["y"].read().tolist() == [-1, -1]


def test_a_crash_and_a_hang_are_named_and_the_worker_comes_back(cpu, tmp_path):
    with cpu.open(endless_loop(tmp_path)) as session:
        threading.Timer(0.1, os.kill, (cpu._process._child.pid, signal.SIGSEGV)).start()
        with pytest.raises(ProviderCrash, match="SIGSEGV while trying to run the graph"):
            session.run({"x": np.float32(0)}, tmp_path)
    with cpu.open(endless_loop(tmp_path)) as session, time_limits.for_runs(0.2), pytest.raises(TimedOut):
        session.run({"x": np.float32(0)}, tmp_path)
    with cpu.open(endless_loop(tmp_path)) as session:
        assert session.outputs == ["y"]


def test_a_worker_outlives_the_thread_that_started_it():
    with Workers() as workers:
        thread = threading.Thread(target=lambda: workers.get(resolve("cpu")).check())
        thread.start()
        thread.join()
        process = workers.get(resolve("cpu"))._process
        process.send("close", key=0)
        assert process.receive() is None
    assert not process.alive


def test_noise_at_start_up_reaches_neither_pipe_nor_terminal(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(1, b'{noise'); os.write(2, b'noise')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Workers() as workers:
        assert workers.get(resolve("cpu")).version.startswith("1.")
    assert capfd.readouterr() == ("", "")


PARENT = """
import sys, numpy
from graphcheck.runtime import client, providers
assert not {"torch", "onnx", "onnxruntime"} & set(sys.modules)
worker = client.Workers().get(providers.resolve("cpu"))
session = worker.open(sys.argv[1])
print(worker._process._child.pid, flush=True)
session.run({"x": numpy.float32(0)}, sys.argv[2])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker ends with its request")
def test_a_busy_worker_dies_with_its_parent(tmp_path):
    command = [sys.executable, "-c", PARENT, endless_loop(tmp_path), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        while worker.cpu_percent(0.1) == 0:
            pass
        parent.kill()
    assert has_ended(worker)
