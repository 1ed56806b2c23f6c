"""What onnxruntime's messages mean, and which install line fits. No provider is needed."""

import pytest

from graphcheck.errors import ProviderError
from graphcheck.runtime import installing, messages
from graphcheck.runtime.providers import resolve


@pytest.mark.parametrize(
    ("message", "memory", "device"),
    [
        ("CUDA failure 2: out of memory ; GPU=0", True, True),
        ("Available memory of 0 is smaller than requested bytes of 1024", True, False),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", True, False),
        ("std::bad_alloc", True, False),
        ("[GPU] clEnqueueNDRangeKernel, error code: -5 CL_OUT_OF_RESOURCES", True, False),
        ("CUDA failure 700: an illegal memory access was encountered", False, True),
        ("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", False, True),
        ("887A0005 The GPU device instance has been suspended", False, True),
        ("ZE_RESULT_ERROR_DEVICE_LOST", False, True),
        ("CUDNN failure 3000: CUDNN_STATUS_NOT_SUPPORTED", False, False),
        ("Reshape node. Name:'CUDA error/bad_alloc' Status Message: cannot be reshaped", False, False),
    ],
)
def test_a_breakdown_is_told_from_a_refusal(message, memory, device):
    assert (messages.is_out_of_memory(message), messages.is_device_failure(message)) == (memory, device)


def test_placement_is_read_from_a_verbose_log():
    log = ["Node placements", "Node(s) placed on [CUDAExecutionProvider]. Number of nodes: 1", "Conv (a (1))"]
    log += ["Node(s) placed on [CPUExecutionProvider]. Number of nodes: 1", "Shape ()", "Saving (done)"]
    assert messages.logged_placement(log) == [
        ("CUDAExecutionProvider", "a (1)", "Conv"),
        ("CPUExecutionProvider", "", "Shape"),
    ]


@pytest.mark.parametrize(
    ("torch", "driver", "expected"),
    [
        (12, 12, ">=1.21,<1.27"),
        (12, 13, ">=1.21,<1.27"),
        (13, 12, ">=1.21,<1.27"),
        (13, None, ">=1.28"),
        (None, 14, ">=1.28"),
        (None, None, ">=1.21,<1.27"),
        (11, 12, ">=1.21,<1.27"),
    ],
)
def test_the_gpu_build_fits_torch_and_the_driver(torch, driver, expected):
    assert installing.gpu_build_for(torch, driver) == f"onnxruntime-gpu[cuda,cudnn]{expected}"


def test_no_gpu_build_fits_an_old_driver():
    with pytest.raises(ProviderError, match="update the driver"):
        installing.gpu_build_for(11, 11)


def test_the_build_that_is_installed_fits_the_torch_that_is_here():
    import torch

    major = torch.version.cuda and int(torch.version.cuda.split(".")[0])
    fitting = installing.gpu_build_for(major, installing._driver_cuda())
    assert resolve("cuda").entry.requirements() == resolve("tensorrt").entry.requirements() == (fitting,)
    assert resolve("cuda").entry.environment == resolve("tensorrt").entry.environment


@pytest.mark.parametrize(
    ("name", "given", "passed", "precision"),
    [
        (
            "trt",
            {"trt_fp16_enable": "1", "device_id": 1},
            {"trt_fp16_enable": "True", "device_id": "1"},
            "fp16",
        ),
        ("trt", {"trt_int8_enable": "TRUE"}, {"trt_int8_enable": "True"}, "int8"),
        ("trt", {"trt_dump_subgraphs": False}, {"trt_dump_subgraphs": "False"}, "tf32"),
        ("migraphx", {"migraphx_int8_enable": 1}, {"migraphx_int8_enable": "True"}, "int8"),
        ("migraphx", {"migraphx_model_cache_dir": "cache"}, {}, "fp32"),
        ("cuda", {"use_tf32": False}, {"use_tf32": "0"}, "fp32"),
    ],
)
def test_options_are_spelled_as_each_provider_takes_them(name, given, passed, precision):
    provider = resolve(name, given)
    assert (provider.options, provider.precision) == (passed, precision)
