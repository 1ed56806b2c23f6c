import dataclasses
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from runtime.graphs import node, save
from runtime.vendors import environment, needs_qnn

from graphcheck.cli import main
from graphcheck.errors import InputError, ProviderError
from graphcheck.runtime.client import Workers
from graphcheck.runtime.providers import CPU, Provider, resolve

X = np.random.default_rng(0).normal(size=(2, 16)).astype(np.float32)
WEIGHTS = {"w": np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32)}


@pytest.mark.parametrize(
    ("name", "options", "full_name", "precision"),
    [
        ("CPU", {}, CPU, "fp32"),
        ("cuda", {}, "CUDAExecutionProvider", "tf32"),
        ("cudaexecutionprovider", {"use_tf32": False}, "CUDAExecutionProvider", "fp32"),
        ("TensorRT", {"trt_fp16_enable": "True"}, "TensorrtExecutionProvider", "fp16"),
        ("openvino", {}, "OpenVINOExecutionProvider", "fp32"),
        ("openvino", {"device_type": "GPU.1"}, "OpenVINOExecutionProvider", "fp16"),
        ("openvino", {"device_type": "GPU", "precision": "FP32"}, "OpenVINOExecutionProvider", "fp32"),
        ("qnn", {}, "QNNExecutionProvider", "fp16"),
        ("qnn", {"backend_path": "/opt/libQnnCpu.so"}, "QNNExecutionProvider", "fp32"),
        ("cann", {"precision_mode": "force_fp32"}, "CANNExecutionProvider", "fp32"),
        ("DirectML", {}, "DmlExecutionProvider", "fp32"),
        ("VitisAIExecutionProvider", {}, "VitisAIExecutionProvider", "fp32"),
    ],
)
def test_names_and_default_precision(name, options, full_name, precision):
    provider = resolve(name, options)
    assert (provider.name, provider.precision) == (full_name, precision)


def test_a_wrong_name_or_interpreter_is_a_wrong_call(tmp_path):
    with pytest.raises(InputError, match="Did you mean cuda"):
        resolve("cudaa")
    with pytest.raises(InputError, match="not an interpreter"):
        resolve("cpu", python=tmp_path)


def test_an_option_can_name_its_provider():
    options = {"cuda:device_id": 1, "qnn:backend_path": "libQnnGpu.so", "device_id": 0}
    assert resolve("cuda", options).options == {"device_id": "1"}
    assert resolve("qnn", options).options == {"device_id": "0", "backend_path": "libQnnGpu.so"}
    assert resolve("cpu", options) == resolve("cpu")


def test_only_the_simulator_is_told_which_chip_to_be():
    plain, chosen = (json.loads(resolve("qnn", options).describe()) for options in ({}, {"htp_arch": 75}))
    assert "soc_model" in plain["simulator_options"]
    assert "soc_model" not in plain["options"] | chosen["simulator_options"]


def test_a_missing_provider_says_how_to_get_it(workers, tmp_path):
    with pytest.raises(ProviderError, match=r"(?s)CANNExecutionProvider is not available.*onnxruntime-cann"):
        workers.get(resolve("cann")).open(save(tmp_path, [node("Neg", "x", "y")], {"x": X}))


@needs_qnn
def test_qnn_computes_in_half_precision_and_needs_fixed_shapes(workers, tmp_path):
    path = save(
        tmp_path, [node("MatMul", "x w", "y")], {"x": X}, weights=WEIGHTS, shapes={"x": ["batch", 16]}
    )
    qnn = workers.get(resolve("qnn"))
    with pytest.raises(ProviderError, match=r"(?s)took no node.*fixed shapes"):
        qnn.open(path)
    assert qnn.options["backend_type"] == "htp"
    with qnn.open(path, fixed_dims={"batch": 2}) as session:
        assert session.placement == [("QNNExecutionProvider", "MatMul_y", "MatMul")]
        assert 1e-4 < abs(session.run({"x": X}, tmp_path)["y"].read() - X @ WEIGHTS["w"]).max() < 2e-2


@needs_qnn
def test_partial_assignment_is_reported_by_node(workers, tmp_path):
    nodes = [node("MatMul", "x w", "m"), node("Unique", "m", "y")]
    with workers.get(resolve("qnn")).open(save(tmp_path, nodes, {"x": X}, weights=WEIGHTS)) as session:
        assert {p.op_type: p.provider for p in session.placement} == {
            "MatMul": "QNNExecutionProvider",
            "Unique": CPU,
        }


def test_openvino_runs_in_its_own_environment_and_never_falls_back(workers, tmp_path):
    python = environment("openvino")
    path = save(tmp_path, [node("MatMul", "x w", "y")], {"x": X}, weights=WEIGHTS)
    with workers.get(resolve("openvino", python=python)).open(path) as session:
        assert [placed.provider for placed in session.placement] == ["OpenVINOExecutionProvider"]
        np.testing.assert_allclose(session.run({"x": X}, tmp_path)["y"].read(), X @ WEIGHTS["w"], atol=1e-5)
    with pytest.raises(ProviderError, match=r"(?s)not available.*check --ep-option device_type"):
        workers.get(resolve("openvino", {"device_type": "NPU.7"}, python)).check()


@pytest.mark.parametrize(
    ("name", "options", "missing"),
    [
        ("openvino", {"device_type": "NPU"}, "NPU"),
        ("openvino", {"device_type": "gpu.1"}, "GPU.1"),
        ("openvino", {"device_id": 7}, "device 7"),
        pytest.param("qnn", {"backend_type": "gpu"}, "GPU", marks=needs_qnn),
    ],
)
def test_a_plugin_without_the_device_that_was_asked_for_does_not_run(workers, name, options, missing):
    if name == "openvino":
        pytest.importorskip("onnxruntime_ep_openvino")
    if Path("/dev/dri").exists() or Path("/dev/accel").exists():
        pytest.skip("this machine may have such a device")
    # OpenVINO's plugin offers no device at all on an AMD processor.
    with pytest.raises(ProviderError, match=rf"finds no ({missing}, only CPU|device\.)"):
        workers.get(resolve(name, options)).check()


@needs_qnn
def test_a_plugin_outside_the_table_is_found(tmp_path):
    unlisted = dataclasses.replace(resolve("qnn").entry, plugin=None)
    path = save(tmp_path, [node("MatMul", "x w", "y")], {"x": X}, weights=WEIGHTS)
    with Workers() as workers:
        worker = workers.get(Provider("qnnexecutionprovider", unlisted))
        assert [placed.provider for placed in worker.open(path).placement] == ["QNNExecutionProvider"]
        assert worker.plugin == ("onnxruntime_qnn", 0)


@pytest.mark.parametrize("name", ["cuda", "tensorrt"])
def test_the_real_gpu_wheel_without_its_libraries_does_not_fall_back(workers, name):
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("this machine has an NVIDIA driver; scripts/check-gpu is its test")
    with pytest.raises(
        ProviderError, match=r"(?s)is not available.*cannot open shared object.*Next: .*NVIDIA"
    ):
        workers.get(resolve(name, python=environment("gpu"))).check()


def overlay(folder, *links):
    """Make an environment whose packages are links to those of others."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/python*/site-packages")
    for source, pattern in links:
        for path in source.glob(pattern):
            (site / path.name).symlink_to(path)
    return folder


@pytest.mark.parametrize(
    ("cpu_files", "expected"),
    [
        pytest.param("onnxruntime", "over each other.*uninstall -y onnxruntime &&", id="overwritten"),
        pytest.param(None, "does not import", id="overwritten-then-uninstalled"),
    ],
)
def test_a_damaged_gpu_build_gets_its_repair(workers, tmp_path, cpu_files, expected):
    [gpu] = environment("gpu").parents[1].glob("lib/python*/site-packages")
    own = Path(sysconfig.get_path("purelib"))
    links = [(gpu, "onnxruntime_gpu-*"), (own, "numpy*")]
    links += [(own, cpu_files), (own, "onnxruntime-*")] if cpu_files else []
    with pytest.raises(ProviderError, match=f"{expected}.*--force-reinstall --no-deps onnxruntime-gpu=="):
        workers.get(resolve("cuda", python=overlay(tmp_path, *links))).check()


def test_the_cuda_libraries_of_torch_are_preloaded(workers, tmp_path):
    [gpu] = environment("gpu").parents[1].glob("lib/python*/site-packages")
    own = Path(sysconfig.get_path("purelib"))
    if Path("/proc/driver/nvidia").exists() or not (own / "nvidia/cu13").exists():
        pytest.skip("needs torch's CUDA 13 wheels, and no driver")
    python = overlay(tmp_path, (gpu, "onnxruntime*"), (own, "numpy*"), (own, "nvidia"))
    with pytest.raises(
        ProviderError, match=r"(?s)libcuda\.so\.1.*Next: .*nvidia-smi"
    ):  # only the driver is left
        workers.get(resolve("cuda", python=python)).check()


def test_the_providers_command(tmp_path):
    result = CliRunner().invoke(main, ["providers", "--json", os.fspath(tmp_path / "p.json")])
    rows = {row["name"]: row for row in json.loads((tmp_path / "p.json").read_text())["providers"]}
    assert result.exit_code == 0 and result.stdout.split()[:2] == ["cpu", "runs"]
    assert rows["cpu"]["available"] and not rows["cann"]["available"]
    assert rows["cann"]["missing"] and not rows["cpu"]["missing"]
    assert "onnxruntime-cann" in rows["cann"]["how"] and rows["cann"]["how"] in result.stdout
    assert CliRunner().invoke(main, ["providers", "--ep", "cpu", "--ep", "cann"]).exit_code == 3
