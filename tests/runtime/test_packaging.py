"""Installs the package outside the checkout, beside the dependencies that are here, and runs its main job."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
import torch

def get_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()

def get_inputs():
    return torch.randn(2, 8)
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "graphcheck", folder / "graphcheck", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the wheel is built from the sdist
    [path] = source.glob("dist/graphcheck_onnx-*.whl")
    return path


def git_url(source):
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=source
    )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs_the_main_job(package, source, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    # A folder named in a .pth file is only searched, so the editable install in it stays out of sight.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = (tmp_path / "env/bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    call(*pip, "--ignore-installed", "--no-index", package(source), cwd=tmp_path)
    assert files_of(site / "graphcheck") == files_of(source / "graphcheck")

    (tmp_path / "model.py").write_text(MODEL)
    command = (tmp_path / "env/bin/graphcheck", "compare", "model.py", "--no-cache", "--html", "report.html")
    report = json.loads(call(*command, "--json", "-", cwd=tmp_path))
    assert report["verdict"] == "pass" and report["coverage"]["aligned"] == 2
    assert "Error along the depth" in (tmp_path / "report.html").read_text()
