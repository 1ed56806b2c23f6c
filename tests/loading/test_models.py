"""Every form of MODEL and of inputs, and what bad ones say."""

import contextlib
import json
import operator
import random
import textwrap

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from graphcheck.errors import InputError
from graphcheck.loading import guard, models, trees
from graphcheck.options import Options

NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.fc = torch.nn.Linear(width, 2)

    def forward(self, x, y=None):
        return self.fc(x if y is None else x - y)
"""
PAIR = "def get_inputs(): return torch.zeros(1, 3), torch.zeros(1, 3)\n"
X, Y = np.full((2, 3), 1, np.float32), np.full((2, 3), 2, np.float32)


def write(folder, text, name="model.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def load(spec, **options):
    return models.load(str(spec), Options(**options))


def shapes(subject):
    return [{k: tuple(v.shape) for k, v in trees.named_inputs(subject, s)} for s in subject.samples]


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        pytest.param("def get_model(): return Net(5)", "", id="get_model"),
        pytest.param("Model = Net\ndef get_init_inputs(): return [5]", "", id="kernelbench"),
        pytest.param("def get_init_inputs(): return [5]", ":Net", id="class"),
        pytest.param("net = Net(5)", ":net", id="instance"),
        pytest.param("def make(): return Net(5)", ":make", id="factory"),
    ],
)
def test_forms_of_a_model_file(tmp_path, text, suffix):
    subject = load(write(tmp_path, NET + PAIR + text) + suffix)
    assert subject.module.fc.in_features == 5
    assert "training mode" in subject.notices[0]


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("t(1)", [{"x": (1,)}]),
        ("[t(1), t(2)]", [{"x": (1,), "y": (2,)}]),
        ("[(t(1),), (t(2),)]", [{"x": (1,)}, {"x": (2,)}]),
        ("{'y': t(2), 'x': t(1)}", [{"x": (1,), "y": (2,)}]),
        ("[{'x': t(1)}, (t(2),)]", [{"x": (1,)}, {"x": (2,)}]),
        ("({'a': t(1), 'b': [t(2), None]},)", [{"x.a": (1,), "x.b.0": (2,)}]),
        ("[[t(1), t(2), t(3)]]", [{"x.0": (1,), "x.1": (2,), "x.2": (3,)}]),
    ],
)
def test_forms_of_a_sample(tmp_path, returned, expected):
    file = write(tmp_path, f"{NET}t = torch.zeros\ndef get_inputs(): return {returned}")
    assert shapes(load(f"{file}:Net")) == expected


def test_seed_decides_the_weights_and_the_callers_generators_are_untouched(tmp_path):
    file = write(tmp_path, NET + PAIR) + ":Net"
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (load(file, seed=seed).module.fc.weight for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize("statement", ["from layers import WIDTH", "from .layers import WIDTH"])
def test_each_model_gets_its_own_siblings(tmp_path, statement):
    for width in (4, 6):
        (folder := tmp_path / str(width)).mkdir()
        write(folder, f"WIDTH = {width}", "layers.py")
        file = write(folder, f"{statement}\n{NET}{PAIR}def get_model(): return Net(WIDTH)")
        assert load(file).module.fc.in_features == width


def save_test_data(path):
    path.mkdir()
    for index, array in enumerate((X, Y)):
        (path / f"input_{index}.pb").write_bytes(onnx.numpy_helper.from_array(array).SerializeToString())


def save_polygraphy(path):
    import base64
    import io

    def encoded(array):
        np.save(stream := io.BytesIO(), array)
        return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}

    path.write_text(json.dumps([{"onnx::Sub_0": encoded(X), "onnx::Sub_1": encoded(Y)}]))


SAVERS = {
    "named.npz": lambda path: np.savez(path, y=Y, x=X),
    "numbered.npz": lambda path: np.savez(path, X, Y),
    "doubles.npz": lambda path: np.savez(path, x=X.astype(float), y=Y.astype(float)),
    "tuple.pt": lambda path: torch.save((torch.tensor(X), torch.tensor(Y)), path),
    "dict.PT": lambda path: torch.save({"y": torch.tensor(Y), "x": torch.tensor(X)}, path),
    "in.safetensors": lambda p: safetensors.torch.save_file({"x": torch.tensor(X), "y": torch.tensor(Y)}, p),
    "polygraphy.json": save_polygraphy,
    "test_data_set_0": save_test_data,
}


@pytest.mark.parametrize("own_inputs", ["", PAIR], ids=["alone", "beside-get_inputs"])
@pytest.mark.parametrize("name", SAVERS)
def test_input_files(tmp_path, name, own_inputs):
    SAVERS[name](tmp_path / name)
    (sample,) = load(write(tmp_path, NET + own_inputs) + ":Net", inputs=tmp_path / name).samples
    assert [(t.dtype, t.mean().item()) for t in sample.args] == [(torch.float32, 1), (torch.float32, 2)]


@pytest.mark.parametrize("name", ["plain.pt", "wrapped.pt", "plain.safetensors"])
def test_weights_are_loaded(tmp_path, name):
    state = {"fc.weight": torch.ones(2, 3), "fc.bias": torch.ones(2)}
    if name == "wrapped.pt":
        state = {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}
    (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(state, tmp_path / name)
    assert load(write(tmp_path, NET + PAIR) + ":Net", weights=tmp_path / name).module.fc.weight.eq(1).all()
    mine = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 2)})
    subject = models.from_objects(mine, torch.ones(3), Options(weights=tmp_path / name))
    assert subject.module.fc.weight.eq(1).all() and not mine.fc.weight.eq(1).any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x = (1,\n", r"SyntaxError(.|\n)*model.py:1"),
        (
            "import torch\ndef get_model():\n    return 1 / 0\n",
            r"ZeroDivisionError.*\n.*model.py:3: return 1 / 0",
        ),
        ("import no_such_package\n", "install the package that provides no_such_package"),
        ("import sys\nsys.exit(0)\n", "SystemExit"),
        (NET, r"no get_model(.|\n)*model.py:Net"),
        (NET + "get_model = Net", "no get_inputs"),
        (NET + PAIR + "def get_model(): pass", "NoneType, not a torch.nn.Module"),
        (NET + "get_model = Net\ndef get_inputs(): pass", "gave None"),
    ],
)
def test_a_bad_model_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, text))


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.pt", "m.txt"])
@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 cut short"])
def test_a_damaged_model_names_the_file(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load(tmp_path / name)


@pytest.mark.parametrize("name", [name for name in SAVERS if "." in name])
def test_a_truncated_input_file_names_the_file(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=name):
        load(write(tmp_path, NET) + ":Net", inputs=path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(("option", "name"), [("inputs", "a.pt"), ("weights", "a.pt"), ("inputs", "a.npy")])
def test_data_files_run_no_code(tmp_path, option, name):
    payload = Payload(str(tmp_path / "ran"))
    torch.save(payload, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([payload]))
    with pytest.raises(InputError, match="pickle"):
        load(write(tmp_path, NET + PAIR) + ":Net", **{option: tmp_path / name})
    assert not (tmp_path / "ran").exists()


def test_files_of_another_model_are_refused(tmp_path):
    file = write(tmp_path, NET + PAIR) + ":Net"
    np.savez(tmp_path / "in.npz", x=X, mask=Y)
    with pytest.raises(InputError, match="holds x, mask, but the model takes x, y"):
        load(file, inputs=tmp_path / "in.npz")
    torch.save({"fc.weight": torch.ones(2, 9)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"1 missing, such as fc.bias; 1 of another shape"):
        load(file, weights=tmp_path / "w.pt")


def test_a_saved_program_keeps_its_modules_inputs_and_takes_weights(tmp_path):
    net = load(write(tmp_path, NET + PAIR) + ":Net").module
    torch.export.save(torch.export.export(net, (torch.ones(4, 3),)), tmp_path / "net.pt2")
    torch.save({"fc.weight": torch.ones(2, 3), "fc.bias": torch.ones(2)}, tmp_path / "w.pt")
    subject = load(tmp_path / "net.pt2", weights=tmp_path / "w.pt")
    assert shapes(subject) == [{"x": (4, 3)}] and "fc" in dict(subject.module.named_modules())
    with guard.preserved(subject.module, 0):
        assert subject.module(*subject.samples[0].args).eq(4).all()


def test_a_program_that_stays_flat_says_so():
    program = torch.export.export(torch.nn.Sequential(torch.nn.Linear(2, 2)), (torch.ones(2),))
    for node in program.graph.nodes:
        node.meta["nn_module_stack"] = {"damaged": None}
    assert "cannot name" in models.from_objects(program, None, Options()).notices[0]


@pytest.mark.parametrize(("own", "noticed"), [("", False), ("def get_inputs(): 1 / 0", True)])
def test_a_failing_get_inputs_is_noticed_beside_given_inputs(tmp_path, own, noticed):
    subject = models.from_objects(write(tmp_path, NET + own) + ":Net", torch.ones(1, 3), Options())
    assert any("ZeroDivisionError" in notice for notice in subject.notices) == noticed


def test_made_up_inputs_fit_an_onnx_model(tmp_path):
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (int64[batch, seq] ids, float[batch, seq] attention_mask, float[batch, 1, h, w] image) => (float[] a, float[] b) {
            rows = Gather(table, ids)
            a = Mul(rows, attention_mask)
            flat = Flatten(image)
            b = MatMul(flat, weight)
        }""")  # noqa: E501
    for name, shape in (("table", (5,)), ("weight", (28 * 28, 2))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "m.onnx")
    subject = load(tmp_path / "m.onnx")
    feeds = {name: tensor.numpy() for name, tensor in subject.samples[0].kwargs.items()}
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)[0].all()
    assert feeds["ids"].max() > 1 and "made up" in subject.notices[0]
    np.savez(tmp_path / "in.npz", **{**feeds, "image": X})
    with pytest.raises(InputError, match=r"gives image as float32\[2, 3\]"):
        load(tmp_path / "m.onnx", inputs=tmp_path / "in.npz")


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SEQ2SEQ = {
    "d_model": 12,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "config", "inputs"),
    [
        ("BertModel", {**SMALL, "vocab_size": 50}, "input_ids attention_mask token_type_ids"),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 2}, "input_ids attention_mask"),
        ("BartForSequenceClassification", SEQ2SEQ, "input_ids attention_mask"),
        ("T5Model", {"d_model": 8, "num_layers": 1}, "input_ids attention_mask decoder_input_ids"),
        ("ViTModel", {**SMALL, "image_size": 32}, "pixel_values"),
        (
            "CLIPModel",
            {"text_config": SMALL, "vision_config": SMALL},
            "input_ids attention_mask pixel_values",
        ),
        ("WhisperModel", {**SEQ2SEQ, "max_source_positions": 20}, "input_features decoder_input_ids"),
        ("Wav2Vec2Model", {**SMALL, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}, "input_values"),
    ],
)
def test_a_transformers_model_gets_inputs_that_it_takes(tmp_path, kind, config, inputs):
    kind = getattr(pytest.importorskip("transformers"), kind)
    kind(kind.config_class(**config)).save_pretrained(tmp_path)
    subject = load(f"hf:{tmp_path}")
    assert list(subject.samples[0].kwargs) == inputs.split()
    assert any("tokens are random" in notice for notice in subject.notices) == ("input_ids" in inputs.split())
    assert trees.tensors(subject.module(**subject.samples[0].kwargs))[0].isfinite().all()


@pytest.mark.parametrize(("hub", "name"), [("timm", "test_resnet"), ("torchvision", "squeezenet1_1")])
def test_a_vision_hub_model_takes_local_weights(tmp_path, hub, name):
    package = pytest.importorskip(hub)
    model = (package.create_model if hub == "timm" else package.models.get_model)(name).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    subject = load(f"{hub}:{name}", weights=tmp_path / "w.pt")
    assert subject.module(*subject.samples[0].args).equal(model(*subject.samples[0].args))
    with pytest.raises(InputError, match=f"try .*{name}"):
        load(f"{hub}:{name}x")


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 4, max_norm=0.1)
        self.register_buffer("count", torch.zeros(1))
        self.history, self.last = [], None

    def forward(self, ids):
        self.count += 1
        self.last = self.table(ids) + torch.rand(1) + self.count + len(self.history)
        self.history.append(ids)
        self.table.register_forward_hook(lambda _, __, output: output * 2)
        return self.last


def test_every_guarded_run_starts_alike_and_leaves_no_trace():
    model = Restless()
    table, state = model.table.weight.clone(), torch.get_rng_state()
    outputs = []
    for _ in range(2):
        with guard.preserved(model, 0):
            assert not model.training and not torch.backends.mha.get_fastpath_enabled()
            outputs.append(model(torch.tensor([1])))
    assert outputs[0].equal(outputs[1])
    assert (model.training, model.count.item(), model.history, model.last) == (True, 0, [], None)
    assert model.table.weight.equal(table) and torch.get_rng_state().equal(state)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("switch", "lossy"),
    [
        ("cuda.matmul", "tf32"),
        ("cudnn.conv", "tf32"),
        ("mkldnn.matmul", "bf16"),
        ("mkldnn.conv", "bf16"),
        ("mkldnn.rnn", "bf16"),
    ],
)
def test_a_newer_precision_switch_is_off_in_a_guarded_run_where_the_older_cannot_be_read(switch, lossy):
    owner = operator.attrgetter(switch)(torch.backends)
    with contextlib.ExitStack() as stack:
        for each, precision in ((torch.backends.cudnn.rnn, "ieee"), (owner, lossy)):
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = precision
        with pytest.raises(RuntimeError):
            torch._C._get_cudnn_allow_tf32()
        with guard.preserved(None, 0):
            assert owner.fp32_precision == "ieee"
        assert owner.fp32_precision == lossy


def test_tf32_is_off_in_a_guarded_run_in_a_way_that_torch_export_can_read():
    torch.set_float32_matmul_precision("high")
    try:
        with guard.preserved(None, 0):
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
