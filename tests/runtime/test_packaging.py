"""Installs the package into fresh environments, with real pip and real builds of onnxruntime, and uses it.

torch and the other requirements are links to those that are here, since they take gigabytes.
"""

import configparser
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from runtime.vendors import environment

from graphcheck import backend_registry
from graphcheck.runtime import default_build

ROOT = Path(__file__).parents[2]
MODEL = """
import torch

def get_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()

def get_inputs():
    return torch.randn(2, 8)
"""
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": os.devnull, "PIP_CONFIG_FILE": os.devnull}
PROVIDERS_OF_THE_USER = "import onnxruntime; print(onnxruntime.get_available_providers())"


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)


def call(*command, cwd, **variables):
    done = run(*command, cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_of(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


class User:
    """An environment with every requirement but onnxruntime, and a cache of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "env/bin/python"
        self.cache = folder / "cache"
        call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
        [self.site] = folder.glob("env/lib/python*/site-packages")
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not path.name.startswith(("onnxruntime", "graphcheck", "__editable__", "__pycache__")):
                (self.site / path.name).symlink_to(path)
        (folder / "model.py").write_text(MODEL)

    def install(self, package):
        """pip resolves the requirements, and would fetch any that is missing."""
        call(
            self.python,
            "-m",
            "pip",
            "install",
            "--no-build-isolation",
            "--no-compile",
            package,
            cwd=self.folder,
        )

    def graphcheck(self, *words, **variables):
        command = self.folder / "env/bin/graphcheck"
        return run(command, *words, cwd=self.folder, GRAPHCHECK_CACHE_DIR=str(self.cache), **variables)

    def report(self, *words, **variables):
        done = self.graphcheck(*words, "--json", "-", **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def packages(self):
        return sorted(path.name for path in self.site.iterdir() if path.name != "__pycache__")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "graphcheck", folder / "graphcheck", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@pytest.fixture(scope="module")
def bare(source, tmp_path_factory):
    """Installed from a git URL, where there is no build at all."""
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    call("git", *author, "commit", "-m", "All", cwd=source)
    user = User(tmp_path_factory.mktemp("bare"))
    user.install(f"git+{source.as_uri()}")
    assert files_of(user.site / "graphcheck") == files_of(source / "graphcheck")
    return user


def test_the_wheel_leaves_a_gpu_build_alone_and_uses_it(source, tmp_path):
    user = User(tmp_path)
    [gpu] = environment("gpu").parents[1].glob("lib/python*/site-packages")
    for path in gpu.glob("onnxruntime*"):  # a copy, as pip would write through a link
        shutil.copytree(path, user.site / path.name)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the wheel is built from the sdist
    [wheel] = source.glob("dist/graphcheck_onnx-*.whl")
    before = user.packages()

    user.install(f"{wheel}[all]")

    assert files_of(user.site / "graphcheck") == files_of(source / "graphcheck")
    assert [name for name in user.packages() if not name.startswith("graphcheck")] == before
    assert "CUDAExecutionProvider" in call(user.python, "-c", PROVIDERS_OF_THE_USER, cwd=tmp_path).stdout
    cpu, cuda = user.report("providers", **OFFLINE)["providers"][:2]
    assert cpu["available"] and cpu["folder"] is None and not cuda["missing"]
    assert not (user.cache / "environments").exists()


def test_offline_and_with_no_build_one_line_says_what_to_install(bare):
    shutil.rmtree(bare.cache, ignore_errors=True)
    done = bare.graphcheck("compare", "model.py", **OFFLINE)
    announcement, error = done.stderr.splitlines()
    assert done.returncode == 3 and "fetches" in announcement and "`pip install onnxruntime`" in error
    assert not [path for path in (bare.cache / "environments").iterdir() if path.is_dir()]


def test_with_no_build_the_cpu_build_is_fetched_once_into_a_folder_of_its_own(bare):
    shutil.rmtree(bare.cache, ignore_errors=True)
    before = bare.packages()
    target = bare.folder / "target"  # which the user's settings send all of pip's installs to

    first = bare.graphcheck(
        "compare", "model.py", "--html", "a.html", "--save", "a.onnx", PIP_TARGET=str(target)
    )
    assert first.returncode == 0 and first.stdout.startswith("PASS"), first.stderr
    assert "fetches the CPU build" in first.stderr and str(bare.cache) in first.stderr
    assert "<html" in (bare.folder / "a.html").read_text()

    # An ONNX file as the reference, and `fix`, need onnxruntime in graphcheck's own process too.
    second = bare.graphcheck("fix", "a.onnx", "--out", "b.onnx", "--no-probe", **OFFLINE)
    assert second.returncode == 0 and "fetch" not in second.stderr, second.stderr
    assert bare.packages() == before and not target.exists()
    assert run(bare.python, "-c", "import onnxruntime", cwd=bare.folder).returncode != 0


def test_what_providers_install_made_is_found_with_no_other_option(bare):
    environment("openvino")  # which skips where that build does not exist
    before = bare.packages()
    installed = bare.report("providers", "install", "OpenVINO")
    assert [row["available"] for row in installed["providers"] + installed["runtimes"]] == [True, True]
    assert str(bare.cache) in installed["providers"][0]["folder"]
    assert bare.packages() == before

    report = bare.report("compare", "model.py", "--ep", "openvino", "--no-probe", **OFFLINE)
    assert list(report["providers"]) == ["OpenVINOExecutionProvider"]
    assert bare.graphcheck("providers", "--runtime", "openvino", **OFFLINE).returncode == 0


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["install", "cudaa"], 2, "choose one of cpu, cuda"),
        (["install"], 2, "providers install cuda"),
        (["cuda"], 2, "providers install cuda"),
        (["install", "coreml"], 3, "macOS"),
        (["install", "qnn"], 3, "qnn was not installed. pip says: No matching distribution"),
    ],
)
def test_an_install_that_cannot_be_made_says_why(bare, words, status, said):
    done = bare.graphcheck("providers", *words, **OFFLINE)
    assert done.returncode == status and said in done.stderr


def test_what_graphcheck_installs_is_what_the_extras_name():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = {name: tuple(text.split()) for name, text in setup["options.extras_require"].items()}
    assert extras["cpu"] == default_build.REQUIREMENTS
    for name in backend_registry.BUILT_IN:
        assert extras[name] == backend_registry.find(name).requirements
