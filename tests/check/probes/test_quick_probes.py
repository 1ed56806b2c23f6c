"""By default, other sizes and values find what an export froze, and fail no correct file."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import nms, roi_align

from graphcheck.check.probes import varying


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *others):
        return self.function(x, *others)


class Around(nn.Module):
    """One block under test, between two sound layers."""

    def __init__(self, block):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(6, 8), Block(block), nn.Linear(8, 4)

    def forward(self, x, *others):
        return self.last(self.block(self.first(x), *others).tanh())


class Positioned(nn.Module):
    """What `block` froze is first used by its parent."""

    def __init__(self, block):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(6, 8), Block(block), nn.Linear(8, 4)

    def forward(self, x):
        return self.last((self.first(x) + self.block(x)).tanh())


@pytest.fixture
def dynamic(exported):
    """Export with the first two axes of x dynamic, and the batch of the other inputs."""

    def dynamic(model, *inputs, axes=None):
        names = ["x", *(f"in{number}" for number in range(1, len(inputs)))]
        batched = {
            name: {0: "batch"} for name, each in zip(names, inputs, strict=True) if each.shape[:1] == (2,)
        }
        axes = batched | {"x": {0: "batch", 1: "time"}} | (axes or {})
        return exported(model, *inputs, input_names=names, dynamic_axes=axes, opset_version=18)

    return dynamic


def length(x):
    return int(x.shape[1])


def padded_to_four(x):
    return F.pad(x, (0, 0, 0, -length(x) % 4)).flip(1)[:, : x.shape[1]]


def smoothed(x):
    state = x[:, 0]
    for time in range(1, length(x)):
        state = state / 2 + x[:, time]
    return state


def in_chunks(x):
    return torch.cat([x[:, start : start + 100].cumsum(1) for start in range(0, length(x), 100)], 1)


FROZEN_SIZES = {
    "batch-in-a-view": lambda x: x.reshape(len(x), -1, 8),
    "length-in-a-view": lambda x: x.reshape(-1, length(x), 8),
    "length-in-a-slice": lambda x: x[:, : length(x)],
    "length-in-a-divisor": lambda x: x / length(x),
    "length-in-an-index": lambda x: x - x[:, length(x) - 1, None],
    "batch-in-a-loop": lambda x: torch.stack([x[row].cumsum(0) for row in range(len(x))]),
    "length-in-a-loop": lambda x: torch.stack([x[:, : t + 1].mean(1) for t in range(length(x))], 1),
    "length-in-a-mask": lambda x: torch.ones(length(x), length(x)).tril() @ x,
    "length-in-a-pad": padded_to_four,
    "length-in-a-branch": lambda x: x * 2 if length(x) > 9 else x + 1,
    "length-past-a-far-threshold": lambda x: x * 2 if length(x) > 128 else x + 1,
    "length-past-a-computed-threshold": lambda x: x * 2 if length(x) ** 0.5 > 17 else x + 1,
    "length-past-a-second-of-sound": lambda x: x * 2 if length(x) > 16000 else x + 1,
    "length-in-a-crop": lambda x: x[:, -20:] if length(x) > 20 else x,
    "length-in-a-recurrence": smoothed,
    "length-in-a-count-of-chunks": in_chunks,
}


@pytest.mark.parametrize("name", FROZEN_SIZES)
def test_a_frozen_size_is_one_finding_where_it_was_frozen(check, dynamic, name):
    model, x = Around(FROZEN_SIZES[name]), torch.randn(2, 8, 6)
    result = check(model, x, graph := dynamic(model, x))
    (finding,) = result.findings
    assert (result.verdict, finding.modules[0], finding.stage) == ("mismatch", "block", "export")
    assert finding.probe.startswith("size ")
    assert check(model, x, graph, probe=False).verdict == "pass"


def test_a_landscape_is_also_tried_as_a_portrait(check, dynamic):
    model = Block(lambda x: x.transpose(1, 2).flip(1) if x.shape[1] > x.shape[2] else x.flip(1))
    x = torch.randn(2, 4, 64)
    result = check(model, x, dynamic(model, x, axes={"x": {1: "height", 2: "width"}}))
    assert result.verdict == "mismatch"


def test_a_squeeze_that_keeps_a_batch_of_one_is_a_finding_and_no_crash(check, dynamic):
    model, x = Around(lambda x: x.mean(1, keepdim=True).squeeze().softmax(0)), torch.randn(2, 8, 6)
    twin = copy.deepcopy(model)
    twin.block.function = lambda x: x.mean(1).softmax(0)
    result = check(model, x, dynamic(twin, x))
    assert (result.verdict, result.findings[0].modules[0]) == ("mismatch", "block")


def test_a_frozen_pad_is_blamed_on_its_window_and_not_on_the_layer_before(check, dynamic):
    def windows(x):
        padded = F.pad(x, (0, 0, 0, rest)) if (rest := -length(x) % 4) else x
        return padded.reshape(x.shape[0], -1, 4, 8).softmax(2).flatten(1, 2)

    model, x = Around(windows), torch.randn(2, 8, 6)
    (finding,) = check(model, x, dynamic(model, x)).findings
    assert finding.modules[0] == "block"


FROZEN_TABLES = {
    "positions": lambda x: torch.arange(length(x))[:, None].sin(),
    "from-numpy": lambda x: torch.tensor(np.sin(np.arange(length(x)))[:, None], dtype=x.dtype),
    "zeros": lambda x: torch.zeros(len(x), 1, 8) + 0.5,
    "expanded": lambda x: x[:1, :1, :1].expand(len(x), length(x), 8).sin(),
}


@pytest.mark.parametrize("name", FROZEN_TABLES)
def test_a_size_that_another_module_trips_over_is_blamed_on_its_maker(check, dynamic, name):
    model, x = Positioned(FROZEN_TABLES[name]), torch.randn(2, 8, 6)
    (finding,) = check(model, x, dynamic(model, x)).findings
    assert finding.modules[0] == "block"


class Attends(nn.Module):
    """Several nodes refuse a mask of the old length, and the runtime meets a later one first."""

    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Linear(6, 8), nn.Linear(8, 24)
        self.block = Block(lambda x: torch.from_numpy(np.triu(np.full((length(x),) * 2, -1e4, "float32"), 1)))

    def forward(self, x):
        x = self.first(x)
        mask, (query, key, value) = self.block(x), self.inner(x).chunk(3, -1)
        return x + (query @ key.transpose(1, 2) + mask).softmax(-1) @ value


def test_the_layers_before_the_first_refusal_are_compared(check, dynamic):
    model, x = Attends(), torch.randn(2, 8, 6)
    (finding,) = check(model, x, dynamic(model, x)).findings
    assert finding.modules[0] == "block"


def test_an_input_that_went_through_a_list_is_blamed_where_it_came_back(check, exported):
    model = Around(lambda x, speaker: x + torch.tensor(speaker.tolist()))
    inputs = torch.randn(2, 8, 6), torch.randn(8)
    (finding,) = check(model, inputs, exported(model, *inputs)).findings
    assert (finding.kind, finding.modules[0]) == ("interface", "block")


def test_a_sum_that_overflows_fp16_on_a_long_input_is_found(check, dynamic):
    model, x = Around(lambda x: (100 + x) / (100 + x).sum(1, keepdim=True) * 100), torch.randn(2, 8, 6)
    result = check(model, x, dynamic(copy.deepcopy(model).half(), x.half()))
    assert (result.verdict, result.findings[0].modules[0]) == ("mismatch", "block")


class Trimming(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(lambda x, lengths: x[:, : int(lengths.max())])

    def forward(self, x, lengths):
        return by_lengths(self.block(x, lengths), lengths)


def test_a_size_that_was_read_from_a_tensor_is_blamed_on_its_reader(check, dynamic):
    model, inputs = Trimming(), (torch.randn(2, 8, 6), torch.tensor([8, 5]))
    (finding,) = check(model, inputs, dynamic(model, *inputs)).findings
    assert finding.modules[0] == "block"


def by_lengths(x, lengths):
    return x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]


FROZEN_VALUES = {
    "peak": (lambda x: x / x.abs().max().item(), ()),
    "sign-of-a-sum": (lambda x: x.relu() if x.sum() > 0 else x.sin(), ()),
    "order-of-two-rows": (lambda x: x.relu() if x[0].std() > x[1].std() else x.sin(), ()),
    "best-row": (lambda x: x * x.flatten()[int(x.argmax())], ()),
    "scalar-on-one-path": (lambda x, s: x * float(s) + s, (torch.tensor(0.3),)),
    "whole-scalar-on-one-path": (lambda x, s: x * int(s) + s, (torch.tensor(3),)),
    "zero-offset-on-one-path": (lambda x, s: x.roll(int(s), 1) + s, (torch.tensor(0),)),
    "lengths-as-a-list": (
        lambda x, n: by_lengths(x, torch.tensor(n.tolist())) + n[0] / 16,
        (torch.tensor([8, 5]),),
    ),
    "longest": (lambda x, n: by_lengths(x, n) / int(n.max()), (torch.tensor([7, 5]),)),
    "mask-of-ones": (
        lambda x, m: x + m[:, :1, None] if m.all() else x * m[..., None],
        (torch.ones(2, 8).long(),),
    ),
    "state-of-zeros": (lambda x, h: x + (h if h.any() else h * 0), (torch.zeros(2, 1, 8),)),
    "limiter": (lambda x: x / x.abs().max() if x.abs().max() > 20 else x + 0, ()),
    "silence": (lambda x, y: x + (y if y.abs().max() > 0 else y + 1), (torch.randn(2, 8, 8),)),
    "end-of-text": (
        lambda x, ids: x * ids[..., None] if (ids == 2).any() else x + ids[..., None],
        (torch.randint(5, 50, (2, 8)),),
    ),
    "flag": (lambda x, f: (x.sin() if f else x.cos()) + f, (torch.tensor(True),)),
}


@pytest.mark.parametrize("name", FROZEN_VALUES)
def test_a_frozen_value_is_one_finding(check, exported, name):
    block, others = FROZEN_VALUES[name]
    model, inputs = Around(block), (torch.randn(2, 8, 6), *others)
    model.first.bias.data.zero_()
    result = check(model, inputs, exported(model, *inputs, opset_version=18))
    (finding,) = result.findings
    assert (result.verdict, finding.modules[0], bool(finding.probe)) == ("mismatch", "block", True)


@pytest.mark.parametrize(("threshold", "verdict"), [(0.0, "pass"), (0.05, "mismatch"), (-0.05, "mismatch")])
def test_a_decision_is_tried_on_both_sides_of_its_edge(check, exported, threshold, verdict):
    def deciding_at(edge):
        return Block(lambda x: torch.where(x[0, 0] - x[1, 1] > edge, x.sin(), x.cos()))

    x = torch.randn(4, 6)
    result = check(deciding_at(0.0), x, exported(deciding_at(threshold), x), strict=True)
    assert result.verdict == verdict


class Labels(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh()).argmax(-1)


@pytest.mark.parametrize(("layer", "verdict"), [("body", "mismatch"), ("head", "pass")])
def test_a_wrong_layer_behind_a_label_fails_if_any_label_can_change(check, exported, layer, verdict):
    twin, x = copy.deepcopy(model := Labels()), torch.tensor([[0.4, -1.1, 0.9, 0.2, -0.6, 1.5]])
    for parameter in twin.get_submodule(layer).parameters():
        parameter.data *= 1.02  # which leaves the order of the head's scores alone
    graph = exported(twin, x)
    assert check(model, x, graph, probe=False).verdict == "pass"
    result = check(model, x, graph)
    assert (result.verdict, [finding.modules[0] for finding in result.findings]) == (verdict, [layer])


def attend(x, mask, **options):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask, **options)[:, 0]


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x, lengths):
        sequence = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[0]
        return nn.utils.rnn.pad_packed_sequence(sequence, batch_first=True, total_length=x.shape[1])[0]


TABLE = torch.randn(12, 8)
RIGHT = torch.arange(8) < torch.tensor([[8], [5]])
TIME, SQUARE = {"in1": {0: "batch", 1: "time"}}, {"in1": {0: "time", 1: "time"}}
CORRECT = {
    "lengths": (by_lengths, torch.tensor([8, 5]), None),
    "packed": (Packed(), torch.tensor([8, 5]), None),
    "padding": (lambda x, m: attend(x, m[:, None, None]), RIGHT, TIME),
    "padding-in-front": (lambda x, m: attend(x, m[:, None, None]), RIGHT.flip(1), TIME),
    "much-padding-in-front": (
        lambda x, m: attend(x, m[:, None, None]),
        torch.arange(8) >= torch.tensor([[0], [6]]),
        TIME,
    ),
    "pad-token": (
        lambda x, ids: attend(x + TABLE[ids], ids[:, None, None] > 0),
        RIGHT * torch.randint(1, 12, (2, 8)),
        TIME,
    ),
    "causal": (attend, torch.zeros(8, 8).masked_fill(torch.ones(8, 8).triu(1) > 0, -torch.inf), SQUARE),
    "positions": (lambda x, p: x + F.embedding(p, TABLE), torch.arange(8).expand(2, 8), TIME),
    "other-names": (lambda x, y: x + y, torch.randn(2, 8, 8), {"in1": {0: "rows", 1: "columns"}}),
    "probabilities": (
        lambda x, p: x * p.log()[..., None] * (1 - p).sqrt()[..., None],
        torch.rand(2, 8),
        TIME,
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_file_passes_at_other_sizes_and_values(check, dynamic, name):
    block, other, axes = CORRECT[name]
    model, inputs = Around(block), (torch.randn(2, 8, 6), other)
    result = check(model, inputs, dynamic(model, *inputs, axes=axes), strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    tried = {(each.input, each.axis): each.tried for each in result.sizes}
    assert min(tried["x", 1]) < 8 < max(tried["x", 1])
    assert max(tried["x", 0]) > 2


class Decoding(nn.Module):
    """It pads a short mask, as transformers does, and the tracer keeps the branch that it took."""

    def __init__(self, length_of):
        super().__init__()
        self.block = Block(lambda x, keys, mask: self.attend(x, keys, mask, length_of))

    @staticmethod
    def attend(x, keys, mask, length_of):
        keys = torch.cat([keys, x[:, None]], 2)
        if mask.shape[1] < keys.shape[2]:
            mask = F.pad(mask, (0, keys.shape[2] - mask.shape[1]))
        scores = x[:, None] @ keys.transpose(2, 3) + (mask[:, None, None, : keys.shape[2]] - 1) * 1e4
        return scores.softmax(-1) @ keys / length_of(keys)

    def forward(self, x, keys, mask):
        return self.block(x, keys, mask)


@pytest.mark.parametrize(
    ("length_of", "verdict"),
    [(lambda keys: keys.shape[2], "pass"), (lambda keys: int(keys.shape[2]), "mismatch")],
)
def test_a_mask_stays_as_long_as_the_cache_and_the_new_tokens(check, dynamic, length_of, verdict):
    inputs = torch.randn(2, 3, 8), torch.randn(2, 1, 6, 8), torch.ones(2, 9)
    axes = {"in1": {0: "batch", 2: "past"}, "in2": {0: "batch", 1: "total"}}
    model = Decoding(length_of)
    result = check(model, inputs, dynamic(model, *inputs, axes=axes))
    assert result.verdict == verdict
    assert len(result.sizes[-1].tried) > 1


class Boxes(nn.Module):
    def forward(self, image, boxes, scores):
        kept = boxes[nms(boxes, scores, 0.4)]
        return roi_align(image, F.pad(kept, (1, 0)), 2, 1.0, 2, aligned=True)


def test_boxes_stay_boxes(check, exported):
    corners = torch.rand(9, 2) * 12
    inputs = (
        torch.randn(1, 2, 24, 24),
        torch.cat([corners, corners + 2 + torch.rand(9, 2) * 8], 1),
        torch.rand(9),
    )
    axes = {"image": {2: "height", 3: "width"}, "boxes": {0: "count"}, "scores": {0: "count"}}
    graph = exported(Boxes(), *inputs, input_names=list(axes), dynamic_axes=axes, opset_version=18)
    result = check(Boxes(), inputs, graph, strict=True)
    assert (result.verdict, result.probes > 4) == ("pass", True)


def test_a_pass_says_which_sizes_were_tried_and_skips_those_that_the_model_refuses(check, dynamic):
    model, x = (
        Around(lambda x: x.unflatten(1, (-1, 4)).sum(2) + TABLE[: x.shape[1] // 4]),
        torch.randn(2, 8, 6),
    )
    result = check(model, x, dynamic(model, x))
    batch, time = result.sizes
    assert result.verdict == "pass"
    assert {1, 2, 3} <= set(batch.tried)
    assert {4, 8, 16} <= set(time.tried) <= set(range(4, 49, 4))


@pytest.mark.parametrize(("most", "verdict"), [(9, "pass"), (64, "mismatch")])
def test_sizes_that_dynamic_shapes_rules_out_are_skipped(check, dynamic, most, verdict):
    model, x = Around(FROZEN_SIZES["length-in-a-branch"]), torch.randn(2, 8, 6)
    shapes = {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("time", min=7, max=most)}}
    result = check(model, x, dynamic(model, x), export_options={"dynamic_shapes": shapes})
    assert result.verdict == verdict
    assert all(7 <= size <= most for size in result.sizes[1].tried)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        pytest.param([1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], id="no-padding"),
        pytest.param([0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], id="other-polarity"),
        pytest.param([1, 1, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0], id="behind"),
        pytest.param([0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1], id="in-front"),
    ],
)
def test_another_mask_keeps_its_padding_at_one_end(mask, expected):
    (other,) = varying.other_values(torch.tensor([mask]), torch.Generator())
    assert other.tolist() == [expected]


class SkipsAFullMask(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x, mask):
        return x * self.gain if mask.all() else x * mask


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "pass"), (2.0, "mismatch")])
def test_a_shortcut_for_a_mask_without_padding_is_taken_and_so_is_no_gap(check, exported, gain, verdict):
    model, inputs = SkipsAFullMask(gain), (torch.randn(2, 12), (torch.arange(24).view(2, 12) % 12 < 4).long())
    report = check(model, inputs, exported(model, *inputs))
    assert (report.verdict, report.gaps) == (verdict, [])
