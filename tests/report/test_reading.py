"""What a reader finds on the pages of real runs, in Chromium and in Firefox."""

import copy
import dataclasses
import json
import math
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnxruntime import quantization
from report import reports
from report.browsers import PHONE, Chromium
from small_models import ROWS, change_weight
from torch import nn

from graphcheck import pipeline
from graphcheck.cli import main
from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.report import terminal
from graphcheck.results import Comparison

_BROKEN_NUMBERS = """() => {
  const broken = [];
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const number = /(?<=^|[ (])-?\\d+\\.\\d+(e[+-]\\d+)?(?=$|[ ,;)])/g;
  while (walker.nextNode()) {
    for (const found of walker.currentNode.data.matchAll(number)) {
      const range = document.createRange();
      range.setStart(walker.currentNode, found.index);
      range.setEnd(walker.currentNode, found.index + found[0].length);
      const lines = new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top));
      if (lines.size > 1) broken.push(found[0]);
    }
  }
  return broken;
}"""


def exported(model, x, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), path, dynamo=False)
    return path


@pytest.fixture(scope="module")
def compared(workers, tmp_path_factory):
    """Compare a model with the export of a twin, or with its own after an edit of the file."""

    def compared(model, inputs, *, twin=None, edit=None, **options):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        exported(twin or model, inputs[0][0] if isinstance(inputs, list) else inputs, path)
        if edit:
            edit(path)
        options = Options(onnx=path, cache=False, pictures=True, probe=False, **options)
        subject = models.from_objects(model.eval(), inputs, options)
        return pipeline.compare(subject, options, workers=workers, depth="layers")

    torch.manual_seed(0)
    return compared


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def with_weight(model, name, change):
    twin = copy.deepcopy(model)
    change(twin.get_parameter(f"{name}.weight").data)
    return twin


def row_of(report, module):
    return next(row for row, layer in enumerate(report.layers) if module in layer.modules)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The folder with the reports of a command that found a mismatch, and the last line that it printed."""
    folder = tmp_path_factory.mktemp("command")
    (folder / "my model.py").write_text(reports.MODEL_FILE)
    exec(reports.MODEL_FILE, names := {})
    path = exported(names["get_model"](), *names["get_inputs"](), folder / "bad.onnx")
    onnx.save(change_weight(onnx.load(path), "/0", np.negative), path)
    words = ["my model.py", "--onnx", "bad.onnx", "--no-probe", "--html", "r.html", "--json", "r.json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        printed = CliRunner().invoke(main, ["compare", *words]).stdout
    return folder, printed.splitlines()[-1].strip()


def test_the_terminal_the_json_and_the_page_give_one_next_command(command, read):
    folder, printed = command
    assert printed == "graphcheck fix 'my model.py' --onnx bad.onnx --no-probe --out fixed.onnx"
    assert json.loads((folder / "r.json").read_text())["next"] == printed
    assert read(folder / "r.html", PHONE).text("#next-step code") == printed
    assert read(Comparison("pass")).texts("#next-step") == []


class LookAlikes(nn.Module):
    """Its names are parts of each other, and it calls `act` twice."""

    def __init__(self):
        super().__init__()
        blocks = (named(fc1=nn.Linear(6, 6), fc=nn.Linear(6, 6), fc10=nn.Linear(6, 6)) for _ in range(3))
        self.act2, self.act, self.blocks = nn.Tanh(), nn.Tanh(), nn.Sequential(*blocks)
        self.fc, self.last = nn.Linear(6, 6), None

    def forward(self, x):
        x = self.fc(self.blocks(self.act(self.act2(x))))
        return (self.last or self.act)(x)


@pytest.fixture(scope="module")
def look_alikes(compared):
    """`blocks.1.fc1` is wrong, and so is the second call of `act`."""
    twin = with_weight(model := LookAlikes(), "blocks.1.fc1", torch.Tensor.neg_)
    twin.last = nn.Sigmoid()
    return compared(model, ROWS, twin=twin)


def test_enter_in_the_filter_leads_to_the_exact_name_and_first_to_its_finding(look_alikes, read):
    page = read(look_alikes)

    def entered(text):
        page.fill("#filter", text)
        page.enter("#filter")
        assert page.chosen() == page.listed()[0]
        return page.chosen()

    weight, call = look_alikes.findings
    assert page.chosen() == weight.layer and len(look_alikes.layers) == call.layer + 1
    assert entered(" blocks.1.fc1 ") == weight.layer  # which is chosen already, and has fc10 beside it
    assert entered("act") == call.layer != row_of(look_alikes, "act")
    assert entered("FC") == row_of(look_alikes, "fc")
    page.enter("#filter")
    assert page.chosen() == row_of(look_alikes, "blocks.0.fc")
    assert entered("fc1") == entered("blocks.1") == entered(weight.nodes[0]) == weight.layer
    assert entered(page.text(".finding h2")) == weight.layer
    page.fill("#filter", "fc")
    page.click("#layers th.index button")
    assert page.listed() == sorted(page.listed()) and len(page.listed()) == 10


@pytest.fixture(scope="module")
def spoilt(compared):
    """Reports in which one weight is NaN or infinite in the file, or NaN on both sides."""
    model = named(first=nn.Linear(6, 8), act=nn.LeakyReLU(), second=nn.Linear(8, 8), last=nn.Linear(8, 3))
    model.second.weight.data.abs_()
    nan, inf = (with_weight(model, "first", lambda w, x=x: w[0, :1].fill_(x)) for x in (math.nan, math.inf))
    return {
        "NaN": compared(model, ROWS, twin=nan),
        "infinite": compared(model, ROWS, twin=inf),
        "both": compared(nan, ROWS),
    }


@pytest.mark.parametrize("special", ["NaN", "infinite"])
def test_the_layers_behind_a_weight_that_is_no_number_are_not_comparable(spoilt, special, read):
    page = read(report := spoilt[special])
    page.click("#next")
    assert page.facts()["Not comparable"].startswith("16 of 128 elements")
    assert "All elements are equal" not in page.text("#detail")
    for _ in ("second", "last"):
        page.click("#next")
        assert page.facts()["Own error"] == f"not comparable: its operands are {special}"
        assert "equal" not in page.text("#detail")
    assert page.texts("#layers td.error")[2:] == page.texts("#tree .number")[3:] == ["not comparable"] * 2
    assert (report.coverage.checked, report.coverage.incomparable) == (2, 2)
    assert "2 not comparable" in page.text("#summary") and "Low coverage" not in page.text("#summary")


def test_an_output_that_is_nan_on_both_sides_is_no_pass(spoilt, read):
    page = read(spoilt["both"])
    assert page.texts("#outputs .badge") == ["not comparable"]
    assert page.texts("#outputs [data-label=Error]") == [""]


def test_zeros_and_a_mask_from_ordinary_operands_are_comparable(compared):
    class Masking(nn.Module):
        def forward(self, x):
            zeros = x.square().neg().relu()
            return zeros.log().exp() + x

    report = compared(Masking(), ROWS)
    assert "aten.log" in [layer.op for layer in report.layers]
    assert [layer.incomparable for layer in report.layers] == [None] * len(report.layers)


def test_two_dumps_that_both_hold_nan_are_not_comparable_there(tmp_path):
    for side in ("left", "right"):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "0_fine.npy", ROWS.numpy())
        np.save(tmp_path / side / "1_spoilt.npy", ROWS.numpy() * np.nan)
    report = diff(open_dump(tmp_path / "left"), open_dump(tmp_path / "right"))
    assert [layer.incomparable for layer in report.layers] == [None, "it is all NaN on both sides"]


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
        nn.init.uniform_(self.norm.running_var, 0.3, 3)

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x).tanh()


@pytest.fixture(scope="module")
def folded(compared):
    model = named(sound=Folding(), wrong=Folding())
    return compared(model, torch.randn(2, 4, 9, 9), twin=with_weight(model, "wrong.conv", torch.Tensor.neg_))


def test_a_convolution_that_is_folded_with_its_norm_is_shown_and_found_as_both(folded, read):
    page, (finding,) = read(folded), folded.findings
    line = Folding.forward.__code__.co_firstlineno + 1
    page.click("#previous")
    page.click(".finding [data-layer]")
    facts = page.facts()
    assert (facts["Op"], facts["Source"]) == ("aten.convolution", f"test_reading.py:{line}")
    assert "batch_norm" in facts["Fused with"] and f"test_reading.py:{line + 1}" in facts["Fused with"]
    for text in ("convolution", "batch_norm", finding.source):
        page.fill("#filter", text)
        assert page.listed() == [finding.layer, row_of(folded, "sound.conv")]


@pytest.fixture(scope="module")
def tied(compared):
    """The file gives another class to the 12 samples whose first feature is the largest."""
    model = named(act=nn.Tanh(), head=nn.Linear(3, 3, bias=False))
    nn.init.eye_(model.head.weight)
    classes = [0 if number % 10 < 3 else 1 for number in range(40)]
    samples = [(torch.eye(3)[[wanted]] + torch.rand(1, 3) / 10,) for wanted in classes]
    twin = with_weight(model, "head", lambda weight: weight[0].neg_())
    return compared(model, samples, twin=twin, metric=["top1>=0.9"])


def test_the_samples_that_tie_for_worst_are_counted(tied, read):
    listed = read(tied).texts("#metrics [data-label='Worst samples'] div")
    assert listed == [*(f"sample {number} (0)" for number in (0, 1, 2, 10, 11)), "and 7 more at 0"]
    assert "and 7 more" in " ".join(terminal.as_text(tied).split())


def test_an_unmet_metric_marks_no_layer_that_costs_nothing(tied, read):
    assert all(text.startswith("head") for text in read(tied).texts("#layers .blamed td.name"))


@pytest.fixture(scope="module")
def lossy(compared):
    """The reports of an int8 file on 40 samples: with no metric, and with one that it does not meet."""
    model = nn.Sequential(*(named(fc=nn.Linear(32, 32), norm=nn.LayerNorm(32)) for _ in range(5)))
    samples = [(torch.randn(1, 32),) for _ in range(40)]

    def quantize(path):
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)

    return [compared(model, samples, edit=quantize, metric=metric) for metric in ([], ["snr>=80"])]


def test_the_outputs_with_the_largest_errors_come_first(lossy, read):
    report, _ = lossy
    errors = [float(text) for text in read(report).texts("#outputs [data-label=Error]")]
    assert errors == sorted(errors, reverse=True) and len(errors) == 40
    assert max(report.outputs, key=lambda output: output.error) is not report.outputs[0]


def test_each_layer_that_an_unmet_metric_names_is_marked_and_can_be_shown(lossy, read):
    _, report = lossy
    page, (finding,) = read(report), report.findings
    assert len(finding.modules) == 3 and page.chosen() == finding.layer
    assert page.texts("#layers .blamed td.name") == sorted(finding.modules)
    assert len(page.texts("#plot .flag")) == 3
    for place, module in enumerate(finding.modules, 1):
        page.click(f"#metrics [data-label='Cost most'] div:nth-child({place}) button")
        assert page.chosen() == row_of(report, module) and page.facts()["Finding 1"].startswith("snr")
    page.fill("#filter", page.text(".finding h2"))  # such as "module 2.fc (Linear)"
    page.enter("#filter")
    assert page.chosen() == finding.layer
    page.fill("#filter", " ")
    page.click("#only-over")
    assert page.listed() == sorted(row_of(report, module) for module in finding.modules)


@pytest.fixture
def index(tmp_path, look_alikes, spoilt, lossy):
    """A zoo's index. One of its models had the first of its two findings in the baseline already."""
    passing, unmet = lossy
    one_finding = dataclasses.replace(look_alikes, findings=look_alikes.findings[:1])
    results = {
        "broken": (passing, look_alikes),
        "further": (one_finding, look_alikes),
        "nan": (passing, spoilt["NaN"]),
        "unmet": (passing, unmet),
        "same": (passing, passing),
    }
    reports.write_zoo(tmp_path / "index.html", results)
    return tmp_path / "index.html"


def test_a_regressed_row_of_a_zoo_shows_the_error_of_the_finding_that_regressed(
    index, look_alikes, lossy, read
):
    page = read(index)
    names = [text.split()[0] for text in page.texts("td.lead")]
    errors = [" ".join(text.split()) for text in page.texts("[data-label=Error]")]
    first, second = look_alikes.findings
    passing, unmet = lossy
    assert dict(zip(names, errors, strict=True)) == {
        "broken": f"{first.error:.1e} in blocks.1.fc1",
        "further": f"{second.error:.1e} in {second.modules[0]}",
        "nan": "not finite in first",
        "unmet": f"snr {unmet.metrics[0].value:.4g} misses its bound",
        "same": f"{max(layer.error for layer in passing.layers):.1e} within its limit",
    }


def test_on_a_phone_no_number_is_broken(index, lossy, look_alikes, read):
    def with_numbers_at_each_place(report):
        """Whatever the font, some line of these ends inside a number."""
        text = " ".join(f"{'i' * length} 3.0e-01, -0.25" for length in range(40))
        findings = [dataclasses.replace(finding, hint=text) for finding in report.findings]
        return dataclasses.replace(report, findings=findings, notices=[text])

    of_a_job = next(index.with_name("index_models").glob("broken*"))
    for what in (index, of_a_job, lossy[1], with_numbers_at_each_place(look_alikes)):
        page = read(what, PHONE)
        assert page.run("() => [innerWidth, document.documentElement.scrollWidth <= innerWidth]") == [
            PHONE,
            True,
        ]
        assert page.run(_BROKEN_NUMBERS) == []

    if isinstance(page, Chromium):  # Firefox breaks no line before a digit
        page.run("() => document.querySelectorAll('.whole').forEach((number) => number.className = '')")
        assert "3.0e-01" in page.run(_BROKEN_NUMBERS)
