"""A file that holds the model and more says so, and no correct layer is blamed for it."""

import copy

import pytest
import torch
import torchvision
from torch import nn

X = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(1))
MORE = "the file computes more than the model"


class Detector(nn.Module):
    def __init__(self, *, corners=False, joined=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.box, self.score = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1)
        self.corners, self.joined = corners, joined

    def forward(self, x):
        features = self.stem(x).relu()
        near, far = self.box(features).flatten(2).exp().chunk(2, 1)
        low, high = 1 - near, 1 + far
        boxes = torch.cat([low, high] if self.corners else [(low + high) / 2, high - low], 1)
        parts = boxes * 8, self.score(features).flatten(2).sigmoid()
        return torch.cat(parts, 1) if self.joined else parts


class Served(nn.Module):
    def __init__(self, model, after=None, before=None):
        super().__init__()
        self.model, self.after, self.before = model, after or nn.Identity(), before or nn.Identity()

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))


def suppress(result):
    boxes, scores = result if isinstance(result, tuple) else result.split([4, 3], 1)
    best, labels = scores[0].max(0)
    kept = torchvision.ops.nms(boxes[0].T, best, 0.5)
    return boxes[0].T[kept], best[kept], labels[kept]


def decode(result):
    return torch.cat([result[:, :2] - result[:, 2:4] / 2, result[:, 2:]], 1)


def says_more(finding):
    is_nowhere = (finding.modules, finding.op, finding.source) == ([""], None, None)
    return is_nowhere and finding.severity == "error" and finding.detail.startswith(MORE)


@pytest.mark.parametrize(
    ("model", "served", "op"),
    [
        pytest.param(classifier(), Served(classifier(), nn.Softmax(-1)), "Softmax", id="softmax"),
        pytest.param(classifier(), Served(classifier(), lambda y: y.argmax(-1)), "ArgMax", id="argmax"),
        pytest.param(classifier(), Served(classifier(), lambda y: y.topk(3)), "TopK", id="top-k"),
        pytest.param(classifier(), Served(classifier(), before=lambda x: (x - 1) / 3), "Sub", id="before"),
        pytest.param(Detector(), Served(Detector(), decode), "Slice", id="decoding"),
        pytest.param(Detector(), Served(Detector(), suppress), "NonMaxSuppression", id="nms"),
        pytest.param(Detector(), Served(Detector(joined=False), suppress), "NonMax", id="nms-of-the-parts"),
        pytest.param(
            Detector(), Served(Detector(corners=True), suppress), "another form", id="nms-of-corners"
        ),
        pytest.param(
            Detector(joined=False), Served(Detector(joined=False), suppress), "NonMax", id="two-outputs"
        ),
    ],
)
def test_what_a_file_adds_is_one_finding_at_no_layer(check, exported, model, served, op):
    result = check(model, X, exported(served, X))
    (finding,) = result.findings
    assert result.verdict == "mismatch"
    assert says_more(finding)
    assert op in finding.detail


def test_nodes_that_were_added_by_hand_are_recognized_too(check, exported):
    graph = exported(Served(classifier(), nn.Softmax(-1)), X)
    for number, node in enumerate(graph.graph.node):
        node.name = f"node{number}"
    (finding,) = check(classifier(), X, graph).findings
    assert says_more(finding)


@pytest.mark.parametrize("layer", ["stem", "box", "score"])
def test_a_fault_before_the_suppression_keeps_its_own_finding(check, exported, layer):
    wrong = Detector(corners=True)
    wrong.get_submodule(layer).weight.data *= 1.05
    fault, more = check(Detector(), X, exported(Served(wrong, suppress), X)).findings
    assert fault.modules[0] == layer
    assert says_more(more)


def test_corners_with_no_suppression_after_them_are_a_fault_with_that_hint(check, exported):
    (finding,) = check(Detector(), X, exported(Detector(corners=True), X)).findings
    assert finding.op == "aten.cat"
    assert "each box as two corners" in finding.hint


def test_a_wrong_join_is_still_blamed(check, exported):
    swapped = Served(Detector(joined=False), lambda parts: torch.cat(parts[::-1], 1))
    (finding,) = check(Detector(), X, exported(swapped, X)).findings
    assert finding.op == "aten.cat"
    assert MORE not in str(finding.detail)


def test_one_stray_product_leaves_the_last_layer_a_suspect(check, exported):
    (finding,) = check(classifier(), X, exported(Served(classifier(), lambda y: y * 1.05), X)).findings
    assert "3" in finding.modules
    assert "1.05 times" in finding.hint


def test_a_softmax_inside_one_of_the_models_modules_is_that_modules_fault(check, exported):
    model = nn.Sequential(Served(classifier()))
    other = copy.deepcopy(model)
    other[0].forward = lambda x: other[0].model(x).softmax(-1)
    (finding,) = check(model, X, exported(other, X)).findings
    assert finding.modules[0] == "0"
    assert MORE not in finding.detail
