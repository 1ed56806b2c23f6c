"""The export cache hits when nothing changed, and misses on every kind of change."""

import concurrent.futures
import sys

import pytest
import torch
from onnx.reference import ReferenceEvaluator

from graphcheck.candidates.onnx.export import cache, export
from graphcheck.loading import guard, models
from graphcheck.options import Options

MODEL = """
import runpy, torch
import helper
EXPORT_OPTIONS = {"dynamo": False}
OFFSET = 1
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.settings = torch.nn.Linear(3, 3), {"gain": [1.0]}
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            import late
            x = x * late.GAIN * runpy.run_path(__file__.replace("model.py", "ran.py"))["GAIN"] + OFFSET
        return self.fc(x) * helper.GAIN * self.settings["gain"][0]
def get_inputs(): return torch.ones(2, 3)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model.py").write_text(MODEL)
    for name in ("helper", "late", "ran"):
        (tmp_path / f"{name}.py").write_text("GAIN = 1\n")

    def run(edit=lambda subject: None, trace="ops", **given):
        options = Options(**given)
        subject = models.load(str(tmp_path / "model.py"), options)
        edit(subject)
        return export(subject, options, tmp_path / "out", trace=trace)

    return run


def test_a_second_export_is_a_hit_with_the_same_graph(run):
    first = run()
    graph = first.path.read_bytes()
    first.path.unlink()
    second = run()
    assert (first.cached, second.cached) == (False, True)
    assert second.path.read_bytes() == graph and second.input_paths == first.input_paths
    assert second.captured()(torch.ones(2, 3))[0].equal(first.captured()(torch.ones(2, 3))[0])


CHANGES = {
    "weight": {"edit": lambda s: s.module.fc.bias.data.add_(1e-6)},
    "attribute": {"edit": lambda s: s.module.settings["gain"].append(2)},
    "global": {"edit": lambda s: s.module.forward.__globals__.update(OFFSET=2)},
    "global-of-a-helper": {"edit": lambda s: setattr(sys.modules["helper"], "GAIN", 2)},
    "hook": {"edit": lambda s: s.module.fc.register_forward_hook(lambda *_: None)},
    "input": {"edit": lambda s: s.samples[0].args[0].add_(1)},
    "export-option": {"edit": lambda s: s.export_options.update(do_constant_folding=False)},
    "opset": {"opset": 14},
    "trace": {"trace": "other ops"},
    "no-cache": {"cache": False},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_is_a_miss(run, change):
    run()
    assert not run(**CHANGES[change]).cached
    assert run().cached


@pytest.mark.parametrize("name", ["model.py", "helper.py", "late.py", "ran.py"])
def test_a_change_of_source_is_a_miss(run, tmp_path, name):
    run()
    with (tmp_path / name).open("a") as file:
        file.write("# edited\n")
    assert [run().cached, run().cached] == [False, True]


def test_a_new_package_version_is_a_miss(run, tmp_path):
    run()
    (tmp_path / "vendor_ops-2.0.dist-info").mkdir()
    assert not run().cached


def test_a_class_without_a_source_file_is_never_cached(run):
    exec("import torch\nclass Typed(torch.nn.Module):\n def forward(self, x): return x + 1", names := {})
    assert not any(run(lambda s: setattr(s.module, "fc", names["Typed"]())).cached for _ in range(2))


def test_a_recurrent_layer_is_cached(run):
    def add(subject):
        with guard.seeded(0):
            subject.module.spare = torch.nn.LSTM(2, 2)

    assert [run(add).cached, run(add).cached] == [False, True]


@pytest.mark.parametrize("pattern", ["*/*.onnx", "*/entry.json"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(run, pattern):
    run()
    (file,) = cache.folder().glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    assert [run().cached, run().cached] == [False, True]


def test_concurrent_runs_get_whole_entries_and_keep_the_bound(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHCHECK_CACHE_MB", "1")
    (foreign := cache.folder() / "notes").mkdir(parents=True)

    def work(number):
        (folder := tmp_path / f"job{number}").mkdir()
        key, content = f"{number % 6:064x}", bytes([number % 6]) * 300_000
        (file := folder / "graph").write_bytes(content)
        cache.store(key, [file], {"n": 1}, {})
        file.unlink()
        return cache.fetch(key, folder) and file.read_bytes() == content

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(48))) - {None} == {True}
    assert 0 < len(list(cache.folder().glob("*/graph"))) <= 3 and foreign.exists()


STEERED = """
import functools, json, os, pathlib, torch
from onnxscript import FLOAT, opset18 as op, script
from onnxscript.values import Opset
HERE = pathlib.Path(__file__).parent
EXPORT_OPTIONS = {{"dynamo": False}}
GAIN = 2.0
def scaled(g, x, gain): return g.op("Mul", x, g.op("Constant", value_t=torch.tensor(float(gain))))
def register(gain): torch.onnx.register_custom_op_symbolic("aten::selu", lambda g, x: scaled(g, x, gain()), 9)
act = torch.selu
{}
class Model(torch.nn.Module):
    def forward(self, x): return act(x)
def get_inputs(): return torch.ones(2, 3)
"""
FUNCTION = """
class Selu(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.selu(x))
    symbolic = staticmethod(lambda g, x: scaled(g, x, GAIN))
act = Selu.apply
"""
TABLE = """
def selu(x): return op.Mul(x, GAIN)
EXPORT_OPTIONS = {"custom_translation_table": {torch.ops.aten.selu.default: selu}}
"""
COMPILED = """
def compiled(gain):
    @script(Opset("own", 1), default_opset=op)
    def selu(x: FLOAT) -> FLOAT: return op.Mul(x, op.Constant(value_float=gain))
    return {"custom_translation_table": {torch.ops.aten.selu.default: selu}}
EXPORT_OPTIONS = compiled(2.0)
"""
IMPLEMENTED = """
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl
onnx_impl(torch.ops.aten.selu.default, trace_only=True)(lambda x: op.Mul(x, GAIN))
EXPORT_OPTIONS = {}
"""
PATCHED = """
torch.nn.functional.selu = lambda x: x * GAIN if torch.onnx.is_in_onnx_export() else torch.selu(x)
def act(x): return torch.nn.functional.selu(x)
"""
MEMOIZED = """
gain = functools.cache(lambda: (HERE / "gain.txt").read_text())
register(gain)
gain()
"""
# The code, and what changes its gain from 2 to 3 while the model file stays as it is.
STEERING = {
    "symbolic": ("register(lambda: 2)", "register(lambda: 3)"),
    "global-of-a-symbolic": ("register(lambda: GAIN)", "GAIN = 3.0"),
    "autograd-function": (FUNCTION, "GAIN = 3.0"),
    "translation": (TABLE, "GAIN = 3.0"),
    "compiled-translation": (COMPILED, "EXPORT_OPTIONS = compiled(3.0)"),
    "registered-translation": (IMPLEMENTED, "GAIN = 3.0"),
    "patch": (PATCHED, "GAIN = 3.0"),
    "file": ("register(lambda: (HERE / 'gain.txt').read_text())", "(HERE / 'gain.txt').write_text('3')"),
    "folder": ("register(lambda: len(list(HERE.glob('data/*'))))", "(HERE / 'data' / 'c').touch()"),
    "variable": ("register(lambda: os.environ.get('SELU_GAIN', 2))", "os.environ['SELU_GAIN'] = '3'"),
    "memoized": (MEMOIZED, "(HERE / 'gain.txt').write_text('3'); gain.cache_clear(); gain()"),
}


@pytest.fixture
def _registries_restored(monkeypatch):
    from torch.onnx._internal.exporter._torchlib import _torchlib_registry

    monkeypatch.setattr(_torchlib_registry, "_registry", list(_torchlib_registry.get_torchlib_ops()))
    monkeypatch.setattr(torch.nn.functional, "selu", torch.nn.functional.selu)
    monkeypatch.setenv("SELU_GAIN", "2")
    yield
    torch.onnx.register_custom_op_symbolic("aten::selu", print, 9)
    torch.onnx.unregister_custom_op_symbolic("aten::selu", 9)


@pytest.mark.usefixtures("_registries_restored")
@pytest.mark.parametrize("way", STEERING)
def test_a_change_of_what_steers_the_export_gives_the_new_graph(way, tmp_path, monkeypatch):
    code, change = STEERING[way]
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()  # now, as the exporter's first imports may list the model's folder
    (tmp_path / "data").mkdir()
    for name, text in {"model.py": STEERED.format(code), "gain.txt": "2", "data/a": "", "data/b": ""}.items():
        (tmp_path / name).write_text(text)
    subject = models.load(str(tmp_path / "model.py"), Options())
    names = subject.module.forward.__globals__

    def gain():
        subject.export_options = names["EXPORT_OPTIONS"]
        exported = export(subject, Options(), tmp_path / "out", trace="ops")
        feeds = dict.fromkeys(exported.input_paths, torch.ones(2, 3).numpy())
        return ReferenceEvaluator(str(exported.path)).run(None, feeds)[0].max(), exported.cached

    assert [gain(), gain()] == [(2, False), (2, way != "memoized")]
    exec(compile(change, __file__, "exec"), names)
    assert gain() == (3, False)
