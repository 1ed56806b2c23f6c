"""The export cache is never wrong about a model that lives in an installed package.

Every change here steers only the export: the eager model, and so its tape, stays as it is.
"""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import types

import pytest
import torch
from onnx.reference import ReferenceEvaluator

from graphcheck.candidates.onnx.export import contents, export, footprint
from graphcheck.loading import models, sources
from graphcheck.options import Options
from graphcheck.reference import record

NET = """
import functools, importlib, os, pathlib, subprocess, sys, torch
import vendor_tools
HERE = pathlib.Path(__file__).parent
GAIN = 2
TABLE = {{"gain": [2]}}
kept = functools.lru_cache(lambda: int((HERE / "gain.txt").read_text()))
def plain(gain=2): return gain
def lazily():
    from . import late
    return late.GAIN
def optional():
    try: import vendor_extra
    except ImportError: return 2
    return 3
class Helper:
    def __init__(self): self.gain = GAIN
class Base(torch.nn.Module):
    mode = "xx"
    def gain(self): return {}
class Net(Base):
    def forward(self, x): return x * self.gain() if torch.onnx.is_in_onnx_export() else x * 2
"""


def edit(file, old, new):
    """Change a file so that its size and the time of its last write stay as they are."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def install(site, gain):
    files = {
        "vendor/__init__.py": "",
        "vendor/net.py": NET.format(gain),
        "vendor/late.py": "GAIN = 2\n",
        "vendor/gain.txt": "2",
        "vendor/data/a": "",
        "vendor/data/b": "",
        "vendor_tools.py": "GAIN = 2\ndef gain(): return GAIN\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)


def forget():
    for name in [name for name in sys.modules if name.startswith("vendor")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("VENDOR_GAIN", "2")
    monkeypatch.setattr(sources, "_SITES", (*sources._SITES, os.path.join(folder, "")))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(folder)
    yield folder
    forget()


def exported_gain(site, *, afresh=True):
    """Export the model, imported `afresh` as by a new process. Return its gain, and if it was a hit."""
    if afresh:
        forget()
    net = importlib.import_module("vendor.net")
    assert sources.owner_of(net.__file__) is sources.Owner.LIBRARY
    subject = models.from_objects(net.Net().eval(), torch.ones(1), Options())
    exported = export(subject, Options(exporter="legacy"), site.parent / "out", trace="ops")
    feeds = dict.fromkeys(exported.input_paths, torch.ones(1).numpy())
    return ReferenceEvaluator(str(exported.path)).run(None, feeds)[0].item(), exported.cached


# How the model finds its gain, and what makes that 3 between two runs.
ON_DISK = {
    "source": ("2", lambda site: edit(site / "vendor/net.py", "(self): return 2", "(self): return 3")),
    "other-package": ("vendor_tools.gain()", lambda site: edit(site / "vendor_tools.py", "2", "3")),
    "late-import": ("lazily()", lambda site: edit(site / "vendor/late.py", "2", "3")),
    "computed-import": (
        "importlib.import_module('vendor.' + 'late'.lower()).GAIN",
        lambda site: edit(site / "vendor/late.py", "2", "3"),
    ),
    "new-module": ("optional()", lambda site: (site / "vendor_extra.py").touch()),
    "data": ("int((HERE / 'gain.txt').read_text())", lambda site: edit(site / "vendor/gain.txt", "2", "3")),
    "listing": ("len(os.listdir(HERE / 'data'))", lambda site: (site / "vendor/data/c").touch()),
    "tested-file": ("2 + (HERE / 'flag').exists()", lambda site: (site / "vendor/flag").touch()),
    "computed-variable": (
        "int(os.environ['vendor_gain'.upper()])",
        lambda site: os.environ.update(VENDOR_GAIN="3"),
    ),
}


@pytest.mark.parametrize("way", ON_DISK)
def test_a_change_between_two_runs_gives_the_new_graph(site, way):
    gain, change = ON_DISK[way]
    install(site, gain)
    assert [exported_gain(site), exported_gain(site)] == [(2, False), (2, True)]
    change(site)
    assert exported_gain(site) == (3, False)


# The same within one process, by a statement that runs among the globals of `vendor.net`.
IN_MEMORY = {
    "global": ("GAIN", "GAIN = 3"),
    "computed-global": ("globals()['gain'.upper()]", "GAIN = 3"),
    "item-of-a-global": ("TABLE['gain'][0]", "TABLE['gain'][0] = 3"),
    "class-attribute": ("len(self.mode)", "Base.mode = 'xxx'"),
    "global-of-a-constructor": ("Helper().gain", "GAIN = 3"),
    "global-of-another-package": ("vendor_tools.gain()", "vendor_tools.GAIN = 3"),
    "global-of-a-late-import": ("lazily()", "sys.modules['vendor.late'].GAIN = 3"),
    "patched-method": ("2", "Base.gain = lambda self: 3"),
    "patched-function": ("vendor_tools.gain()", "vendor_tools.gain = functools.partial(plain, 3)"),
    "default": ("plain()", "plain.__defaults__ = (3,)"),
    "memoized": (
        "kept()",
        "kept.cache_clear(); (HERE / 'gain.txt').write_text('3'); kept()",
    ),
}


@pytest.mark.parametrize("way", IN_MEMORY)
def test_a_change_within_a_process_gives_the_new_graph(site, way):
    gain, change = IN_MEMORY[way]
    install(site, gain)
    importlib.import_module("vendor.net").Net().gain()
    runs = [exported_gain(site, afresh=False) for _ in range(2)]
    assert runs == [(2, False), (2, True)]
    exec(change, vars(sys.modules["vendor.net"]))
    assert exported_gain(site, afresh=False) == (3, False)


def test_an_export_that_runs_a_program_is_never_kept(site):
    install(site, "int(subprocess.check_output([sys.executable, '-S', '-c', 'print(2)']))")
    assert [exported_gain(site), exported_gain(site)] == [(2, False), (2, False)]


def test_another_copy_of_a_package_is_a_miss(site, tmp_path, monkeypatch):
    install(site, "importlib.import_module('vendor_'.lower() + 'extra').GAIN")
    (site / "vendor_extra.py").write_text("GAIN = 2")
    assert exported_gain(site) == (2, False)
    (tmp_path / "first").mkdir()
    (tmp_path / "first/vendor_extra.py").write_text("GAIN = 3")
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert exported_gain(site) == (3, False)


def test_a_relative_path_belongs_to_its_folder(site, tmp_path, monkeypatch):
    install(site, "int(open('gain.txt').read())")
    monkeypatch.chdir(site / "vendor")
    assert exported_gain(site) == (2, False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gain.txt").write_text("3")
    assert exported_gain(site) == (3, False)


def test_what_the_export_never_used_is_no_miss(site, monkeypatch):
    install(site, "lazily()")
    exported_gain(site)
    monkeypatch.setenv("build_number".upper(), "7")  # a name that this file spelled would count
    (site / "vendor/unused.py").touch()
    shutil.rmtree(site / "vendor")
    install(site, "lazily()")  # the same files anew, as in each run of a CI
    assert exported_gain(site) == (2, True)


def test_code_that_was_edited_after_its_import_is_kept_from_other_processes(site, monkeypatch):
    install(site, "importlib.import_module('vendor.' + 'late'.lower()).GAIN")
    importlib.import_module("vendor.late")
    edit(site / "vendor/late.py", "2", "3")
    assert exported_gain(site, afresh=False) == (2, False)
    monkeypatch.setattr(footprint, "_RUN", "another")
    assert exported_gain(site) == (3, False)


def change_the_toolchain(way, stack):
    from torch.fx.experimental import _config
    from torch.onnx import _constants
    from torch.onnx._internal.torchscript_exporter import _globals, utils

    patch = stack.enter_context(pytest.MonkeyPatch.context())
    if way == "constant":
        patch.setattr(_constants, "ONNX_DEFAULT_OPSET", 17)
    elif way == "config":
        stack.enter_context(_config.patch(backed_size_oblivious=True))
    elif way == "variable":
        patch.setenv("TORCH_ONNX_SOMETHING", "1")
    elif way == "method":
        patch.setattr(type(_globals.GLOBALS), "extra", vendors("lambda self: 1"), raising=False)
    else:
        wrapper = vendors("lambda inner: lambda *args, **kwargs: inner(*args, **kwargs)")
        patch.setattr(utils, "_optimize_graph", wrapper(utils._optimize_graph))


def vendors(source):
    """Return a function that counts as the installed package's."""
    return eval(compile(source, sys.modules["vendor"].__file__, "eval"), {})


@pytest.mark.parametrize("way", ["constant", "config", "variable", "method", "function"])
def test_a_change_of_the_toolchain_is_a_miss(site, way):
    install(site, "2")
    assert [exported_gain(site), exported_gain(site)] == [(2, False), (2, True)]
    with contextlib.ExitStack() as stack:
        change_the_toolchain(way, stack)
        assert not exported_gain(site)[1]


def test_the_toolchains_own_files_are_in_the_footprint():
    with footprint.watching() as watch:
        pass
    assert {torch.onnx.__file__, torch._C.__file__} <= watch.footprint([])["files"].keys()


def test_a_large_file_counts_by_its_installers_hash_until_it_is_touched(site, monkeypatch):
    monkeypatch.setattr(contents.reading, "HASHED_BYTES", 2)
    library, record_file = site / "big.so", site / "big-1.dist-info/RECORD"

    def install_it(text):
        library.write_text(text)
        record_file.parent.mkdir(exist_ok=True)
        record_file.write_text(f"big.so,sha256={text},4\n")
        contents._noted_hashes.cache_clear()

    install_it("aaaa")
    described = contents.describe([str(library)])
    install_it("aaaa")
    assert contents.unchanged(described)
    os.utime(record_file, (0, record_file.stat().st_mtime - 1))  # the edit comes a second later
    contents._noted_hashes.cache_clear()
    edit(library, "aaaa", "aaab")
    assert not contents.unchanged(described) or os.name == "nt"
    install_it("bbbb")
    assert not contents.unchanged(described)


def test_a_tensor_that_is_no_weight_is_in_the_digest_of_a_tape():
    held = types.SimpleNamespace(table=torch.ones(2))
    subject = models.from_objects(lambda x: x * held.table, torch.ones(2), Options())
    digests = []
    for value in (1.0, 1.0, 2.0):
        held.table = torch.full((2,), value)
        digests.append(record.record(subject, subject.samples[0], 0).digest())
    assert digests[0] == digests[1] != digests[2]


def test_the_command_finds_a_fault_that_an_edit_of_an_installed_package_brings(tmp_path):
    base = tmp_path / "user"
    scheme = sysconfig.get_preferred_scheme("user")
    folder = type(tmp_path)(sysconfig.get_path("purelib", scheme, {"userbase": str(base)}))
    install(folder, "lazily()")
    (tmp_path / "model.py").write_text(
        "import torch._dynamo\n"  # as torchvision does; it puts the temporary folder in the environment
        "from vendor.net import Net as get_model\ndef get_inputs(): return torch.ones(3)\n"
    )
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"PYTHONUSERBASE": str(base), "PYTHONPATH": path, "GRAPHCHECK_CACHE_DIR": str(tmp_path / "c")}

    def run():
        command = [sys.executable, "-m", "graphcheck", "compare", "model.py", "--exporter", "legacy"]
        command += ["--json", "report.json"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCH")}
        status = subprocess.run(command, cwd=tmp_path, env=inherited | variables, capture_output=True)
        return status.returncode, json.loads((tmp_path / "report.json").read_text())["cached"]

    assert [run(), run()] == [(0, False), (0, True)]
    (folder / "vendor/late.py").write_text("GAIN = 2.5\n")
    assert run() == (1, False)
