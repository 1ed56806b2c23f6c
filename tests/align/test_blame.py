"""Faults that show far from where they are made, and correct files that look like them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional


def changed(model, change):
    other = copy.deepcopy(model)
    with torch.no_grad():
        change(other)
    return other


def blamed(result):
    """Return the first module of each error of a mismatch."""
    assert result.verdict == "mismatch"
    return [finding.modules[0] for finding in result.findings if finding.severity == "error"]


class Speech(nn.Module):
    """Draws a duration for each token, and then a noise for each frame."""

    def __init__(self, spreading):
        super().__init__()
        self.encode, self.duration = nn.Linear(8, 8), nn.Linear(8, 1)
        self.decode, self.out = nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(8, 1, 1)
        self.spreading, self.spread = spreading, 0.6

    def forward(self, x):
        hidden = self.encode(x).tanh()
        log = self.duration(hidden)[:, 0]
        frames = torch.exp(1 + log + self.spread * torch.randn_like(log)).ceil().long()
        spread = self.spreading(hidden, frames).T[None]
        return self.out(self.decode(spread + 0.1 * torch.randn_like(spread)).relu()), frames.sum()


def by_repeating(hidden, frames):
    return hidden.repeat_interleave(frames, 0)


def by_a_path(hidden, frames):
    started = torch.arange(frames.sum())[:, None] < frames.cumsum(0)
    return (started.float() - functional.pad(started.float(), (1, 0))[:, :-1]) @ hidden


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr("graphcheck.outputs.draws._MOST_RUNS", 64)


@pytest.mark.parametrize("spreading", [by_repeating, by_a_path])
def test_random_durations_pass(check, exported, few_draws, spreading):
    model, x = Speech(spreading).eval(), torch.randn(20, 8)
    result = check(model, (x,), exported(model, x))
    assert (result.verdict, result.findings) == ("pass", [])


@pytest.mark.parametrize("spreading", [by_repeating, by_a_path])
@pytest.mark.parametrize("module", ["encode", "duration", "decode", "out"])
def test_random_durations_hide_no_wrong_weight(check, exported, few_draws, spreading, module):
    model, x = Speech(spreading).eval(), torch.randn(20, 8)
    wrong = changed(model, lambda other: other.get_submodule(module).weight.mul_(1.02))
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == [module]


def test_random_durations_hide_no_wrong_spread(check, exported, few_draws):
    model, x = Speech(by_a_path).eval(), torch.randn(20, 8)
    wrong = changed(model, lambda other: setattr(other, "spread", 0.65))
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == [""]


class Sized(nn.Module):
    """Scores say how much of a signal a later layer takes."""

    def __init__(self, taking):
        super().__init__()
        self.body, self.score, self.head = nn.Linear(8, 300), nn.Linear(8, 300), nn.Conv1d(4, 2, 3)
        self.taking = taking

    def forward(self, x):
        return self.head(self.taking(self.body(x).tanh(), self.score(x).abs().mean(0))[None])


TAKING = {
    "slice": lambda signal, scores: signal[:, : scores.sum().long()],
    "top-k": lambda signal, scores: signal.topk(scores.sum().long())[0],
    "mask": lambda signal, scores: signal[:, scores > 0.5],
    "range": lambda signal, scores: signal[:, torch.arange(scores.sum().long())],
    "pad": lambda signal, scores: functional.pad(signal, (0, scores.sum().long())),
    "zeros": lambda signal, scores: torch.cat([signal, signal.new_zeros(4, scores.sum().long())], 1),
}


@pytest.mark.parametrize("taking", TAKING)
def test_a_wrong_size_is_blamed_on_the_layer_that_computed_it(check, exported, taking):
    model, x = Sized(TAKING[taking]).eval(), torch.randn(4, 8)
    wrong = changed(model, lambda other: other.score.weight.mul_(1.03))
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == ["score"]


def test_a_wrong_size_hides_no_later_fault(check, exported):
    model, x = Sized(TAKING["slice"]).eval(), torch.randn(4, 8)
    wrong = changed(model, lambda other: (other.score.weight.mul_(1.03), other.head.weight.mul_(1.03)))
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == ["score", "head"]


class Normalized(nn.Module):
    def __init__(self, axes):
        super().__init__()
        self.box, self.axes = nn.Conv2d(3, 2, 1), axes

    def forward(self, x):
        sides = torch._shape_as_tensor(x)[self.axes].float()
        return self.box(x) / sides.view(1, 2, 1, 1)


@pytest.mark.parametrize(("axes", "verdict"), [([3, 2], "pass"), ([2, 3], "mismatch")])
def test_a_shape_as_a_tensor_is_checked_at_every_size(check, exported, axes, verdict):
    model, x = Normalized([3, 2]).eval(), torch.randn(1, 3, 8, 8)
    other = changed(model, lambda other: setattr(other, "axes", axes))
    graph = exported(other, x, input_names=["x"], dynamic_axes={"x": {2: "height", 3: "width"}})
    assert check(model, (x,), graph, strict=True).verdict == verdict


def test_an_old_opset_is_not_the_kernels_fault(check, exported):
    model, x = nn.Sequential(nn.Conv1d(3, 5, 1), nn.LogSoftmax(1)).eval(), torch.randn(2, 3, 7)
    graph = exported(model, x, opset_version=13)
    graph.opset_import[0].version = 12
    result = check(model, (x,), graph)
    assert (blamed(result), result.findings[0].stage) == (["1"], "export")


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.early = self.late = nn.LayerNorm(8)

    def forward(self, x):
        x = self.early(self.first(x))
        x = self.late(self.second(x))
        return self.head(x)


@pytest.mark.parametrize("name", ["early", "late"])
def test_a_shared_module_is_named_as_it_was_called(check, exported, name):
    model, x = Twice().eval(), torch.randn(4, 8)
    wrong = changed(model, lambda other: setattr(other, name, nn.LayerNorm(8, eps=0.01)))
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == [name]


class Anchored(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors, self.body, self.offsets = nn.Embedding(16, 4), nn.Linear(8, 16), nn.Linear(16, 4)
        nn.init.normal_(self.anchors.weight, std=0.02)
        self.folded = None

    def start(self):
        return self.anchors.weight.exp().log()

    def forward(self, x):
        start = self.start() if self.folded is None else self.folded
        return (self.offsets(self.body(x).relu()) + start).tanh()


@pytest.mark.parametrize("module", ["body", "offsets", "anchors"])
def test_a_folded_round_trip_is_blamed_only_if_it_is_wrong(check, exported, module):
    model, x = Anchored().eval(), torch.randn(2, 16, 8)
    wrong = changed(model, lambda other: other.get_submodule(module).weight.mul_(1.02))
    wrong.folded = wrong.start().detach()
    assert blamed(check(model, (x,), exported(wrong, x), depth="layers")) == [module]


HOOKED = """
import torch
from torch import nn

class Prepare(nn.Module):
    def forward(self, image):
        return (image / 255 - 0.45) / 0.22

def get_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("prepare", Prepare())
    model.add_module("net", nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)))
    return model.eval()

def get_inputs():
    return (torch.rand(1, 3, 8, 8) * 255,)

def to_onnx_inputs(image):
    return ({},)
"""


@pytest.mark.parametrize(
    ("hook", "gain", "expected"),
    [
        pytest.param("(image / 255 - 0.45) / 0.22", 1.0, [], id="both-right"),
        pytest.param("(image / 255 - 0.5) / 0.22", 1.0, [("prepare", "inputs")], id="other-mean"),
        pytest.param("(image.flip(1) / 255 - 0.45) / 0.22", 1.0, [("prepare", "inputs")], id="bgr"),
        pytest.param("image / 255", 1.0, [("prepare", "inputs")], id="not-normalized"),
        pytest.param("(image / 255 - 0.45) / 0.22", 1.02, [("net.0", "export")], id="wrong-file"),
    ],
)
def test_a_fault_of_the_hook_is_not_the_files(check, exported, tmp_path, hook, gain, expected):
    (script := tmp_path / "hooked.py").write_text(HOOKED.format(hook))
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    net = changed(net, lambda other: other[0].weight.mul_(gain))
    result = check(script, None, exported(net, torch.randn(1, 3, 8, 8)))
    assert [(finding.modules[0], finding.stage) for finding in result.findings] == expected
