"""Plain torch shows that each port agrees with its original, and that each fault changes an output."""

import ast
import collections
import functools
import inspect
from collections.abc import Mapping
from pathlib import Path

import ports
import pytest
import torch
from ports import ARCHITECTURES, Kind

TOLERANCE = 1e-4  # of an output's norm: a port stays below it, and a fault goes above

# Another batch size each, and other sizes where the original takes them. Odd ones fill no patch or window.
OTHER_SHAPES = {
    "resnet18": [(2, 3, 75, 96)],
    "mobilenet_v2": [(3, 3, 45, 80)],
    "convnext": [(3, 3, 45, 82)],
    "unet": [(2, 3, 36, 48)],
    "vit": [(3, 3, 64, 64)],
    "swin": [(3, 3, 45, 82), (2, 3, 16, 40)],  # one window covers the second's height
    "bert": [(3, 7), (1, 1)],
    "gpt2": [(3, 7), (1, 1)],
    "llama": [(3, 7), (1, 1)],
    "whisper_encoder": [(3, 80, 200)],
}

each_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def all_faults():
    for name, architecture in ARCHITECTURES.items():
        for fault in architecture.faults:
            yield pytest.param(name, fault, id=f"{name}-{fault.name}")


@functools.cache
def original_of(name):
    return ARCHITECTURES[name].original()


@functools.cache
def expected_of(name):
    return run(*original_of(name))


@torch.no_grad()
def run(model, sample):
    """Return the model's outputs by name; a lone tensor has none."""
    outputs = model(**sample) if isinstance(sample, dict) else model(*sample)
    return dict(outputs) if isinstance(outputs, Mapping) else {None: outputs}


def run_port(name, port, sample):
    if ARCHITECTURES[name].renames_parameters:
        return run(port, tuple(sample.values()))
    return run(port, sample)


def sample_like(sample, shape):
    """Return a sample of the same form in this shape. Text is padded on the left and on the right."""
    generator = torch.Generator().manual_seed(1)
    if isinstance(sample, tuple):
        return (torch.randn(shape, generator=generator),)
    if "pixel_values" in sample:
        return {"pixel_values": torch.randn(shape, generator=generator)}
    mask = torch.ones(shape, dtype=torch.long)
    mask[1:2, :2] = 0
    mask[2:, -3:] = 0
    return {"input_ids": torch.randint(256, shape, generator=generator), "attention_mask": mask}


def without_padding(outputs, sample):
    """Return the outputs at real tokens only, since nobody reads the others."""
    if not isinstance(sample, dict) or "attention_mask" not in sample:
        return outputs
    real = sample["attention_mask"].bool()
    return {key: output[real] if output.ndim == 3 else output for key, output in outputs.items()}


def worst_error(actual, expected):
    """Return the largest relative error of an output. Names, order and shapes must be the same."""
    assert list(actual) == list(expected)
    errors = []
    for key in expected:
        assert actual[key].shape == expected[key].shape
        assert actual[key].isfinite().all()
        errors.append(float((actual[key] - expected[key]).norm() / expected[key].norm()))
    return max(errors)


@each_architecture
def test_a_port_agrees_with_its_original_on_the_sample_and_at_other_sizes(name):
    original, sample = original_of(name)
    port = ARCHITECTURES[name].port(original)
    other_samples = [sample_like(sample, shape) for shape in OTHER_SHAPES[name]]
    for inputs in [sample, *other_samples]:
        assert worst_error(run_port(name, port, inputs), run(original, inputs)) < TOLERANCE


@pytest.mark.parametrize(("name", "fault"), list(all_faults()))
def test_a_fault_moves_an_output(name, fault):
    original, sample = original_of(name)
    port = ARCHITECTURES[name].port(original)
    fault.plant(port)
    actual = without_padding(run_port(name, port, sample), sample)
    assert worst_error(actual, without_padding(expected_of(name), sample)) > TOLERANCE


@each_architecture
def test_a_port_has_two_faults_of_each_kind_which_blame_modules_of_the_original(name):
    faults = ARCHITECTURES[name].faults
    assert collections.Counter(fault.kind for fault in faults) == dict.fromkeys(Kind, 2)
    assert len({fault.name for fault in faults}) == len(faults)
    original, _ = original_of(name)
    paths = {path for path, _ in original.named_modules()}
    for fault in faults:
        assert fault.blame
        assert set(fault.blame) <= paths


@each_architecture
def test_a_port_is_plain_torch_and_shares_no_storage_with_its_original(name):
    original, _ = original_of(name)
    port = ARCHITECTURES[name].port(original)
    assert {type(module).__module__.partition(".")[0] for module in port.modules()} == {"torch", "ports"}
    assert storages_of(port).isdisjoint(storages_of(original))


def storages_of(model):
    return {tensor.untyped_storage().data_ptr() for tensor in [*model.parameters(), *model.buffers()]}


@each_architecture
def test_a_port_has_the_names_of_its_originals_parameters_unless_it_says_so(name):
    architecture = ARCHITECTURES[name]
    original, _ = original_of(name)
    port_names = set(inspect.signature(architecture.port(original).forward).parameters)
    original_names = set(inspect.signature(original.forward).parameters)
    if architecture.renames_parameters:
        assert port_names.isdisjoint(original_names)
    else:
        assert port_names <= original_names


@each_architecture
def test_no_weight_or_statistic_of_an_original_is_a_constant_that_would_hide_a_fault(name):
    original, _ = original_of(name)
    for key, tensor in original.state_dict().items():
        if tensor.is_floating_point():
            assert tensor.min() < tensor.max(), key


def test_an_original_is_always_the_same_and_leaves_the_generator_alone():
    architecture = ARCHITECTURES["convnext"]
    expected = expected_of("convnext")
    torch.rand(1)
    state = torch.get_rng_state()
    original, sample = architecture.original()
    architecture.port(original)
    assert torch.equal(torch.get_rng_state(), state)
    assert worst_error(run(original, sample), expected) == 0


def test_the_package_imports_nothing_of_graphcheck():
    for path in Path(ports.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "graphcheck" not in ast.unparse(node), path.name
