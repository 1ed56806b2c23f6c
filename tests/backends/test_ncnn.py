"""ncnn's backend, with the real runtime and pnnx on tiny models."""

import copy
import re
import shutil
import subprocess
import sys
from collections import OrderedDict

import converters
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphcheck.backends.driver import BadFile
from graphcheck.errors import ExportError, InputError, ProviderError

ncnn = pytest.importorskip("ncnn")

from graphcheck.backends.ncnn.driver import NcnnDriver  # noqa: E402

tools = converters.tools_of("ncnn")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")


class Calls(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def classifier():
    torch.manual_seed(0)
    layers = OrderedDict(
        stem=nn.Conv2d(3, 8, 3, padding=1),
        act=nn.ReLU(),
        middle=nn.Conv2d(8, 8, 1),
        pool=nn.AvgPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(128, 5),
    )
    return nn.Sequential(layers).eval()


def images(batch=1, size=8):
    return (torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(batch)),)


def with_gain(model, name, gain):
    other = copy.deepcopy(model)
    other.get_submodule(name).weight.data *= gain
    return other


def blamed(report):
    return [finding.modules[0] for finding in report.findings]


def as_a_stranger_saves(path, folder):
    """Return a copy with other names and line ends, and without pnnx's script."""
    text = re.sub(r"\bout(\d)", r"y\1", re.sub(r"\bin(\d)", r"x\1", path.read_text()))
    (folder / "net.param").write_bytes(text.replace("\n", "\r\n\r\n").encode())
    shutil.copyfile(path.with_suffix(".bin"), folder / "net.bin")
    return folder / "net.param"


def written(folder, lines, *arrays):
    """Return a file that is written by hand, with these layers and the bytes of these arrays."""
    blobs = sum(int(line.split()[3]) for line in lines)
    (folder / "hand.param").write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    (folder / "hand.bin").write_bytes(b"".join(np.asarray(array).tobytes() for array in arrays))
    return folder / "hand.param"


@pytest.fixture(scope="module")
def fp32_file(tmp_path_factory):
    return tools.convert(classifier(), images(), tmp_path_factory.mktemp("fp32"), "fp16=0")


def test_a_batch_converts_and_every_layer_is_checked(check):
    report = check(classifier(), images(batch=3), runtime="ncnn")
    assert (report.verdict, report.precision, report.findings, report.gaps) == ("pass", "fp16", [], [])
    assert {"stem", "middle", "pool", "head"} <= {name for layer in report.layers for name in layer.modules}


def test_a_strangers_file_is_fed_rightly_and_its_fault_is_named(check, tmp_path):
    faulty = with_gain(classifier(), "middle", 1.05)
    path = as_a_stranger_saves(tools.convert(faulty, images(batch=2), tmp_path), tmp_path)
    assert check(faulty, images(batch=2), against=path).verdict == "pass"
    report = check(classifier(), images(batch=2), against=path)
    assert [(finding.modules[0], finding.stage) for finding in report.findings] == [("middle", "converter")]
    assert any("batch axis of x0" in notice for notice in report.notices)


def test_only_layers_whose_weights_are_rounded_get_fp16s_limits(check, fp32_file):
    assert check(classifier(), images(), against=fp32_file).findings == []
    if ncnn.cpu_support_x86_avx():  # elsewhere, every layer may compute in fp16
        report = check(with_gain(classifier(), "middle", 1.0005), images(), against=fp32_file)
        assert blamed(report) == ["middle"]


@pytest.mark.parametrize("name", tools.BUGS)
def test_a_real_bug_is_at_its_module_and_reproduces(check, case, reproduce, tmp_path, name):
    model, inputs = case(name)
    report = check(model, inputs, runtime="ncnn", repro=tmp_path / "repro")
    if not report.findings:
        actual = tools.run(tools.convert(model, inputs, tmp_path), inputs)
        assert converters.distance(converters.eager(model, inputs), actual) < 0.01
        pytest.skip("this release has fixed it")
    (finding,) = report.findings
    assert (finding.modules[0], finding.stage) == ("middle", "converter")
    (script,) = (tmp_path / "repro").rglob("*.py")
    done = reproduce(script)
    assert "import ncnn" in script.read_text()
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr


def test_token_ids_and_the_states_of_a_batch(check, tmp_path):
    def tag(self, ids):
        states, (hidden, cell) = self.lstm(self.embedding(ids))
        return states, hidden, cell

    model = Calls(tag, embedding=nn.Embedding(20, 8), lstm=nn.LSTM(8, 4, 2, batch_first=True)).eval()
    inputs = (torch.randint(20, (3, 5)),)
    path = tools.convert(model, inputs, tmp_path)
    for file in (path, as_a_stranger_saves(path, tmp_path)):
        report = check(model, inputs, against=file)
        assert (report.verdict, report.findings) == ("pass", [])


def test_outputs_that_are_inputs_or_constants_or_given_twice(check):
    def odd(self, x, unused, y, scalar):
        difference = x - y
        return difference, y, difference, torch.arange(3.0), (x * scalar).sum()

    inputs = (torch.randn(2, 3), torch.randn(4), torch.randn(2, 3), torch.tensor(1.5))
    report = check(Calls(odd).eval(), inputs, runtime="ncnn")
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize("declares", [False, True], ids=["two-samples", "one-sample"])
def test_dynamic_axes_reach_pnnx(check, declares):
    def tokens(self, x):
        y = self.stem(x)
        return y.reshape(1, 4, y.shape[2] // 2, y.shape[3] * 2)

    model = Calls(tokens, stem=nn.Conv2d(3, 4, 1)).eval()
    samples = [images(size=8)] if declares else [images(size=8), images(size=12)]
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}} if declares else {}
    report = check(model, samples, runtime="ncnn", export_options=options)
    assert (report.verdict, report.findings) == ("pass", [])


def test_an_onnx_file_converts_and_nothing_is_written_beside_it(check, exported, save, tmp_path):
    path = save(exported(classifier(), *images()), save_as_external_data=True, location="model0.onnx.data")
    before = set(tmp_path.iterdir())
    report = check(str(path), None, runtime="ncnn")
    assert (report.verdict, report.findings) == ("pass", [])
    assert set(tmp_path.iterdir()) == before


def test_an_op_that_pnnx_leaves_is_named_with_its_module(check):
    middle = Calls(lambda self, x: torch.cummax(x, 2)[0])
    model = nn.Sequential(OrderedDict(stem=nn.Conv2d(3, 4, 1), middle=middle)).eval()
    with pytest.raises(ExportError, match=r"(?s)no layer for aten::cummax\..*module 'middle'"):
        check(model, images(), runtime="ncnn")


def test_an_argument_that_pnnx_leaves_out_is_named(check):
    with pytest.raises(ExportError, match="unsupported avgpool2d divisor_override"):
        check(Calls(lambda self, x: F.avg_pool2d(x, 2, divisor_override=3)).eval(), images(), runtime="ncnn")


@pytest.mark.parametrize("suffix", [".param", ".bin"])
def test_a_cut_file_never_loads(fp32_file, tmp_path, suffix):
    path = as_a_stranger_saves(fp32_file, tmp_path)
    whole = path.with_suffix(suffix).read_bytes()
    last = len(whole.rstrip()) if suffix == ".param" else len(whole)
    for size in {*range(0, last, 37), *range(last - 30, last)}:
        path.with_suffix(suffix).write_bytes(whole[:size])
        with pytest.raises(BadFile):
            NcnnDriver(None).load(path, plain=False)


def test_a_file_without_its_weights_is_the_users_error(check, fp32_file, tmp_path):
    with pytest.raises(InputError, match=r"not beside it, as model\.ncnn\.bin"):
        check(classifier(), images(), against=shutil.copy(fp32_file, tmp_path))


@pytest.mark.parametrize("device", ["vulkan:99", "npu"])
def test_an_absent_device_is_not_replaced_by_the_cpu(check, fp32_file, device):
    with pytest.raises(ProviderError, match=f"no device {device}: it finds only cpu"):
        check(classifier(), images(), against=fp32_file, device=device)


@pytest.mark.parametrize(
    ("layers", "shape", "expected"),
    [
        pytest.param(["Input x 0 1 x 0=4", "Softmax s 1 1 x y"], (1, 4), 0.25, id="declared-shape"),
        pytest.param(["Input x 0 1 x", "Softmax s 1 1 x y"], (1, 4), 0.25, id="onnx2ncnn-drops-the-batch"),
        pytest.param(["Input x 0 1 in0", "Softmax s 1 1 in0 y 1=1"], (2, 4), 0.5, id="pnnx-keeps-it"),
    ],
)
def test_the_batch_of_a_file_whose_layers_need_none(tmp_path, layers, shape, expected):
    net = NcnnDriver(None).load(written(tmp_path, layers), plain=False)
    (port,) = net.traits().inputs
    np.testing.assert_allclose(net.run({port.name: np.ones(shape, np.float32)})["y"], expected, rtol=1e-3)


def int8_file(model, x, folder):
    """Return three convolutions as ncnn2int8 writes them. The first hands integers to the second."""
    lines, arrays = ["Input x 0 1 b0"], []
    for number, (conv, term) in enumerate(zip(model, (102, 2, 2), strict=True)):
        weight, y = conv.weight.detach().flatten(1), conv(x).detach()
        scales = 127 / weight.abs().amax(1)
        parameters = f"0={len(weight)} 1=1 5=1 6={weight.numel()} 8={term}"
        lines.append(f"Convolution c{number} 1 1 b{number} b{number + 1} {parameters}")
        arrays += [
            np.uint32(0x000D4B38),
            (weight * scales[:, None]).round().char(),
            conv.bias.detach(),
            scales,
        ]
        arrays += [127 / tensor.abs().max() for tensor in ((x, y) if term > 100 else (x,))]
        x = y
    return written(folder, lines, *arrays)


@pytest.mark.parametrize(("gain", "expected"), [(1.0, []), (1.5, ["1"])])
def test_int8(check, tmp_path, gain, expected):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)).eval()
    path = int8_file(with_gain(model, "1", gain), *images(), tmp_path)
    report = check(model, images(), against=path)
    assert (report.precision, blamed(report), report.coverage.aligned) == ("int8", expected, 3)

    first = next(iter(NcnnDriver(None).load(path, plain=False).weights()))
    np.testing.assert_allclose(first.values, model[0].weight.detach().flatten(1), atol=0.005)


def test_the_driver_imports_no_torch():
    code = (
        "import sys; from graphcheck.backends.ncnn.driver import NcnnDriver;"
        "NcnnDriver(None).import_converter(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


# The mismatches of `ops --suite core`, each with the shape of its input.
MISMATCHES = {
    "amax-of-all-axes": (torch.amax, (3, 2, 2)),
    "avg_pool2d-with-a-padding-of-one-number": (lambda x: F.avg_pool2d(x, [4, 4], [2, 2], [2]), (1, 2, 6, 6)),
    "expand-of-a-scalar": (lambda x: x.expand(1, 3, 2), ()),
    "interpolate-of-a-volume": (lambda x: F.interpolate(x, [5, 4, 6]), (2, 3, 4, 3, 5)),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_of_ops_shows_in_a_plain_run(tmp_path, name):
    function, shape = MISMATCHES[name]
    model, inputs = Calls(lambda self, x: function(x)).eval(), (torch.randn(shape),)
    (actual,) = tools.run(tools.convert(model, inputs, tmp_path), inputs)
    (expected,) = converters.eager(model, inputs)
    if converters.distance([expected], [actual]) < 1e-3:
        pytest.skip("this release has fixed it")
    assert actual.size != expected.size


def test_a_fault_under_a_fused_relu_is_not_taken_for_the_sum_after_it(check, tmp_path):
    def block(self, x):
        return (x + self.second(self.first(x).relu())).relu()

    def convolutions():
        return {name: nn.Conv2d(3, 3, 3, padding=1) for name in ("first", "second")}

    model = nn.Sequential(*(Calls(block, **convolutions()) for _ in range(3))).eval()
    path = tools.convert(with_gain(model, "1.first", 1.1), images(), tmp_path)
    assert [finding.modules[0] for finding in check(model, images(), against=path).findings] == ["1.first"]


def test_layers_whose_parameters_are_floats(check):
    layers = [nn.Linear(8, 8), nn.LayerNorm(8), nn.Hardswish(), nn.Linear(8, 8), nn.Hardsigmoid()]
    report = check(nn.Sequential(*layers).eval(), torch.randn(1, 5, 8), runtime="ncnn")
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])


def test_a_saved_conversion_keeps_the_script_that_tells_its_batch_axis(check, tmp_path):
    model, x, out = nn.Linear(8, 4).eval(), torch.randn(1, 8), tmp_path / "kept" / "my-net.param"
    check(model, x, runtime="ncnn", save=out, probe=False)
    assert {path.name for path in out.parent.glob("my*")} == {"my-net.param", "my-net.bin", "my_net_ncnn.py"}
    report = check(model, x, against=out, probe=False)
    assert report.verdict == "pass" and not any("batch axis" in notice for notice in report.notices)
