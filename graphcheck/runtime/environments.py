"""Virtual environments of graphcheck's own, in its cache, so that the user's is never changed.

One is made beside its place and renamed into it, so whatever lies there is whole.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from graphcheck import progress
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import RunError, first_line

_REQUIREMENTS = "requirements.txt"  # in each environment: what was asked for
_PIP_STEPS = ("Downloading", "Installing")  # the lines of pip that show how far it has come
_RETRIES = 2  # with pip's own five, a machine without a network would wait a quarter of a minute


class InstallError(RunError):
    """pip or venv could not make an environment."""


def home() -> Path:
    """Return the folder that holds them all."""
    return cache_dir("environments").absolute()


@dataclass(frozen=True)
class Environment:
    """One that is installed, or could be."""

    name: str
    # It sees the user's packages behind its own. A converter needs their torch, and need not fetch another.
    extends_the_users: bool = False

    @property
    def folder(self) -> Path:
        """Its place. One that stands alone serves every environment of this version of Python."""
        name = f"{self.name}-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
        if self.extends_the_users:
            name += "-" + hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
        return home() / name

    @property
    def python(self) -> str | None:
        """Its interpreter; None unless it is installed, and the Python that it links to is still there."""
        python = _python_in(self.folder)
        return str(python) if python.exists() else None

    @property
    def packages(self) -> Path:
        """Its `site-packages`."""
        return _packages_in(self.folder)

    def holds(self, requirements: tuple[str, ...]) -> bool:
        """Say whether it was installed with just these."""
        listing = self.folder / _REQUIREMENTS
        if self.python is None or not listing.exists():
            return False
        return tuple(listing.read_text(encoding="utf-8").splitlines()) == requirements

    def install(self, requirements: tuple[str, ...]) -> None:
        """Make it, unless it holds these already. After a failure, what was there before still is."""
        import filelock

        partial = self.folder.with_name(f"{self.folder.name}.partial")
        try:
            home().mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.folder}.lock"):
                if self.holds(requirements):  # perhaps by another run, while this one waited
                    return
                try:
                    self._fill(partial, requirements)
                    shutil.rmtree(self.folder, ignore_errors=True)
                    partial.rename(self.folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise InstallError(
                f"Cannot make an environment in {home()}: {first_line(error)}.",
                "name a folder that may be written in GRAPHCHECK_CACHE_DIR.",
            ) from error

    def _fill(self, folder: Path, requirements: tuple[str, ...]) -> None:
        has_pip = importlib.util.find_spec("pip") is not None  # uv's environments have none
        venv.create(folder, clear=True, symlinks=os.name != "nt", with_pip=not has_pip)
        python = str(_python_in(folder))

        # The user's pip settings name their index, and may also name a place in their own environment.
        arguments = ["install", "--no-user", "--target=", f"--prefix={folder}", "--no-warn-script-location"]
        arguments += ["--no-input", "--no-compile", "--progress-bar=off", f"--retries={_RETRIES}"]
        if self.extends_the_users:
            lines = [f"import site; site.addsitedir({path!a})\n" for path in _users_packages()]
            (_packages_in(folder) / "users.pth").write_text("".join(lines), encoding="ascii")
        else:
            arguments.append("--ignore-installed")  # such as what PYTHONPATH shows today
        pip = [sys.executable if has_pip else python, "-P", "-m", "pip", "--disable-pip-version-check"]
        _run_pip([*pip, "--python", python, *arguments, *requirements])
        (folder / _REQUIREMENTS).write_text("\n".join(requirements) + "\n", encoding="utf-8")


def _run_pip(command: list[str]) -> None:
    """Pass on pip's progress, and raise its last error if it fails."""
    last_error = last_line = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        assert pip.stdout
        try:
            for line in filter(None, map(str.strip, pip.stdout)):
                last_line = line
                if line.startswith("ERROR: "):
                    last_error = line.removeprefix("ERROR: ")
                elif line.startswith(_PIP_STEPS):
                    progress.update(line)
        except BaseException:
            pip.kill()
            raise
    if pip.returncode != 0:
        raise InstallError(
            f"pip says: {(last_error or last_line).rstrip('.')}.",
            "check that pip reaches its index, and that the package is built for this system.",
        )


def _users_packages() -> list[str]:
    folders = site.getsitepackages()
    return [site.getusersitepackages(), *folders] if site.ENABLE_USER_SITE else folders


def _python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _packages_in(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
